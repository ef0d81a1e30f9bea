//! Serves the Prometheus scrape from a blocking thread, so that it never delays calls.

use std::sync::Arc;

use http::StatusCode;
use tokio::sync::Mutex;

use super::{Response, respond, text};
use crate::telemetry::Telemetry;

/// Runs one scrape at a time, so that concurrent scrapes use only one thread.
#[derive(Clone)]
pub struct MetricsEndpoint(Arc<Mutex<Telemetry>>);

impl MetricsEndpoint {
    pub fn new(telemetry: Telemetry) -> MetricsEndpoint {
        MetricsEndpoint(Arc::new(Mutex::new(telemetry)))
    }

    pub async fn respond(&self) -> Response {
        let telemetry = self.0.clone().lock_owned().await;
        match tokio::task::spawn_blocking(move || telemetry.scrape()).await {
            Ok(scrape) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", scrape),
            Err(_) => text(StatusCode::INTERNAL_SERVER_ERROR, "the scrape failed\n"),
        }
    }
}
