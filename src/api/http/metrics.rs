//! The Prometheus scrape, kept off the serving threads.

use std::sync::Arc;

use http::StatusCode;
use tokio::sync::Mutex;

use super::{Response, respond, text};
use crate::telemetry::Telemetry;

/// Scrapes take turns, so that any number of them occupy one thread.
#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Telemetry>>);

impl Metrics {
    pub fn new(telemetry: Telemetry) -> Metrics {
        Metrics(Arc::new(Mutex::new(telemetry)))
    }

    pub async fn respond(&self) -> Response {
        let telemetry = self.0.clone().lock_owned().await;
        match tokio::task::spawn_blocking(move || telemetry.scrape()).await {
            Ok(scrape) => respond(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", scrape),
            Err(_) => text(StatusCode::INTERNAL_SERVER_ERROR, "the scrape failed\n"),
        }
    }
}
