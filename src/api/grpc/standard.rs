//! The services that gRPC tools expect of any server: health and reflection.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tower_service::Service;

use super::descriptors;

/// The whole server, envoyproxy/ratelimit's name for the service, and its full name.
const HEALTH_NAMES: [&str; 3] = ["", "ratelimit", "envoy.service.ratelimit.v3.RateLimitService"];

/// A request to these services holds one name.
const MAX_REQUEST_BYTES: usize = 4 << 10;

/// Whether this replica wants calls, for gRPC health and `/healthcheck` alike.
#[derive(Clone, Default)]
pub struct Health {
    serving: Arc<AtomicBool>,
    reporter: HealthReporter,
}

impl Health {
    pub fn is_serving(&self) -> bool {
        self.serving.load(Ordering::Relaxed)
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

type Answering = BoxFuture<'static, Result<http::Response<Body>, Infallible>>;
type Route = (&'static str, Box<dyn Fn(http::Request<Incoming>) -> Answering + Send + Sync>);

#[derive(Clone)]
pub struct StandardServices(Arc<[Route]>);

impl StandardServices {
    pub fn new(health: &Health) -> Result<StandardServices, tonic_reflection::server::Error> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_file_descriptor_set(descriptors::rate_limit_service())
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let health = HealthServer::new(HealthService::from_health_reporter(health.reporter.clone()));
        Ok(StandardServices(Arc::new([
            route(health.max_decoding_message_size(MAX_REQUEST_BYTES)),
            route(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST_BYTES)),
            route(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST_BYTES)),
        ])))
    }

    pub(super) async fn handle(&self, request: http::Request<Incoming>) -> http::Response<Body> {
        let service = request.uri().path().split('/').nth(1);
        let Some((_, call)) = self.0.iter().find(|(name, _)| Some(*name) == service) else {
            return Status::unimplemented(format!("the rate limit method is {}", super::SHOULD_RATE_LIMIT)).into_http();
        };
        let Ok(response) = call(request).await;
        response
    }
}

/// tonic's generated servers are always ready, so they can be called without asking.
fn route<S>(service: S) -> Route
where
    S: Service<http::Request<Incoming>, Future = Answering> + NamedService + Clone + Send + Sync + 'static,
{
    (S::NAME, Box::new(move |request| service.clone().call(request)))
}
