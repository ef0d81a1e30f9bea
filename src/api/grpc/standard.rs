//! The services that gRPC tools expect of any server: health and reflection.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tonic::Status;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic_health::pb::health_server::HealthServer;
use tower_service::Service;

use super::body::RequestBody;
use crate::api::health::HealthStatus;
use crate::process::protocol_errors::ProtocolError;

/// Envoy's `rls.proto` and its imports. `tests/integration/server/reflection.rs` generates it.
const RLS_DESCRIPTOR_SET: &[u8] = include_bytes!("rls.binpb");

/// A request to these services holds one name.
const MAX_REQUEST_BYTES: usize = 4 << 10;

type ResponseFuture = BoxFuture<'static, Result<http::Response<Body>, Infallible>>;
/// A service's name, and the function that calls it.
type Route = (&'static str, Box<dyn Fn(http::Request<RequestBody>) -> ResponseFuture + Send + Sync>);

/// Routes a request to the health or reflection service, by the service name in its path.
#[derive(Clone)]
pub struct StandardServices(Arc<[Route]>);

impl StandardServices {
    pub fn new(health: &HealthStatus) -> Result<StandardServices, tonic_reflection::server::Error> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(RLS_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let health = HealthServer::new(health.grpc_service());
        Ok(StandardServices(Arc::new([
            route(health.max_decoding_message_size(MAX_REQUEST_BYTES)),
            route(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST_BYTES)),
            route(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST_BYTES)),
        ])))
    }

    pub(super) async fn handle(&self, request: http::Request<RequestBody>) -> http::Response<Body> {
        let service = request.uri().path().split('/').nth(1);
        let Some((_, call)) = self.0.iter().find(|(name, _)| Some(*name) == service) else {
            ProtocolError::UnknownMethod.report(format_args!("{:.200}", request.uri().path()));
            return Status::unimplemented(format!("the rate limit method is {}", super::SHOULD_RATE_LIMIT)).into_http();
        };
        let Ok(response) = call(request).await;
        response
    }
}

/// tonic's generated servers are always ready, so `poll_ready` is not called.
fn route<S>(service: S) -> Route
where
    S: Service<http::Request<RequestBody>, Future = ResponseFuture> + NamedService + Clone + Send + Sync + 'static,
{
    (S::NAME, Box::new(move |request| service.clone().call(request)))
}
