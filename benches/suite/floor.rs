//! Runs the floor, which is the baseline of the speed tables: a tonic server that answers OK and does nothing else.

use std::net::Ipv4Addr;

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::{Code, DescriptorStatus};
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server as server;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use tonic::{Request, Response, Status};

/// A RateLimitService that allows every call.
struct AlwaysOk;

#[tonic::async_trait]
impl server::RateLimitService for AlwaysOk {
    async fn should_rate_limit(&self, call: Request<RateLimitRequest>) -> Result<Response<RateLimitResponse>, Status> {
        let mut answer = RateLimitResponse { overall_code: Code::Ok.into(), ..Default::default() };
        let status = || DescriptorStatus { code: Code::Ok.into(), ..Default::default() };
        answer.statuses.resize_with(call.get_ref().descriptors.len(), status);
        Ok(Response::new(answer))
    }
}

pub fn serve(port: u16) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let router = tonic::transport::Server::builder().add_service(server::RateLimitServiceServer::new(AlwaysOk));
    Ok(runtime.block_on(router.serve((Ipv4Addr::LOCALHOST, port).into()))?)
}
