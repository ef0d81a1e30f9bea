//! Holds the status that gRPC health checks and `/healthcheck` report.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, HealthService};

/// The names that a probe may ask for: the whole server, envoyproxy/ratelimit's name, and the gRPC service's.
const HEALTH_NAMES: [&str; 3] = ["", "ratelimit", "envoy.service.ratelimit.v3.RateLimitService"];

/// Whether this replica should be sent calls. Clones share the status.
#[derive(Clone, Default)]
pub struct HealthStatus {
    serving: Arc<AtomicBool>,
    reporter: HealthReporter,
}

impl HealthStatus {
    pub fn is_serving(&self) -> bool {
        self.serving.load(Ordering::Relaxed)
    }

    pub fn grpc_service(&self) -> HealthService {
        HealthService::from_health_reporter(self.reporter.clone())
    }

    pub async fn set_serving(&self, serving: bool) {
        self.serving.store(serving, Ordering::Relaxed);
        let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        for name in HEALTH_NAMES {
            self.reporter.set_service_status(name, status).await;
        }
    }

    /// Ends the open `Watch` streams, which would keep their connections from closing.
    pub async fn end_watches(&self) {
        for name in HEALTH_NAMES {
            self.reporter.clone().clear_service_status(name).await;
        }
        self.set_serving(false).await;
    }
}
