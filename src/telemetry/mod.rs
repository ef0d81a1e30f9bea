//! Metrics and traces, through OpenTelemetry.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::fleet::Fleet;
use crate::limiter::{Engine, Observer};
use crate::store::redis::ScriptObserver;

#[derive(Clone, clap::Args)]
pub struct TelemetrySettings {}

/// Cheap to clone, `Send` and `Sync`.
#[derive(Clone)]
pub struct Telemetry {}

impl Telemetry {
    /// Call it outside any runtime; exporters run on threads of their own.
    pub fn start(_settings: &TelemetrySettings, _engine: Arc<Engine>, _fleet: Fleet) -> anyhow::Result<Telemetry> {
        Ok(Telemetry {})
    }

    /// One core's observers of decisions, and of script runs. Call it on that core.
    pub fn observers(&self) -> (Vec<Box<dyn Observer>>, Option<ScriptObserver>) {
        (Vec::new(), None)
    }

    /// The Prometheus text for `/metrics`. It can take long with many rules, so call it off the serving threads.
    pub fn scrape(&self) -> String {
        String::new()
    }

    /// Where `USE_PROMETHEUS` asks for one more listener, and the path on it that serves [`Telemetry::scrape`].
    pub fn prometheus_endpoint(&self) -> Option<(SocketAddr, String)> {
        None
    }

    /// Sends what is left, within two seconds. Call it outside any runtime.
    pub fn shutdown(&self) {}
}
