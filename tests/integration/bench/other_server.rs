//! A RateLimitService that is not tidegate: it answers as it is told, and keeps what it was asked.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::{
    RateLimitService, RateLimitServiceServer,
};
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

pub enum Reply {
    Allow,
    AllowAfter(Duration),
    RefuseWithBody(usize),
    Fail(tonic::Code),
}

#[derive(Default)]
struct Seen {
    requests: Vec<RateLimitRequest>,
    callers: HashSet<SocketAddr>,
    now: usize,
    most_at_once: usize,
}

struct Scripted {
    reply: fn(usize) -> Reply,
    seen: Arc<Mutex<Seen>>,
}

#[tonic::async_trait]
impl RateLimitService for Scripted {
    async fn should_rate_limit(&self, call: Request<RateLimitRequest>) -> Result<Response<RateLimitResponse>, Status> {
        let reply = {
            let mut seen = self.seen.lock();
            seen.callers.extend(call.remote_addr());
            seen.requests.push(call.into_inner());
            seen.now += 1;
            seen.most_at_once = seen.most_at_once.max(seen.now);
            (self.reply)(seen.requests.len())
        };
        if let Reply::AllowAfter(delay) = reply {
            tokio::time::sleep(delay).await;
        }
        self.seen.lock().now -= 1;
        let (code, raw_body) = match reply {
            Reply::Allow | Reply::AllowAfter(_) => (Code::Ok, Vec::new()),
            Reply::RefuseWithBody(bytes) => (Code::OverLimit, vec![b'x'; bytes]),
            Reply::Fail(code) => return Err(Status::new(code, "as scripted")),
        };
        Ok(Response::new(RateLimitResponse { overall_code: code.into(), raw_body, ..Default::default() }))
    }
}

pub struct OtherServer {
    pub address: SocketAddr,
    seen: Arc<Mutex<Seen>>,
    _runtime: Runtime,
}

impl OtherServer {
    /// `reply` is given each call's number, from 1.
    pub fn start(mut server: Server, reply: fn(usize) -> Reply) -> OtherServer {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let incoming = runtime.block_on(async { TcpIncoming::bind(([127, 0, 0, 1], 0).into()) }).unwrap();
        let (address, seen) = (incoming.local_addr().unwrap(), Arc::<Mutex<Seen>>::default());
        let service = RateLimitServiceServer::new(Scripted { reply, seen: seen.clone() });
        runtime.spawn(server.add_service(service).serve_with_incoming(incoming.with_nodelay(Some(true))));
        OtherServer { address, seen, _runtime: runtime }
    }

    pub fn requests(&self) -> Vec<RateLimitRequest> {
        self.seen.lock().requests.clone()
    }

    pub fn connections(&self) -> usize {
        self.seen.lock().callers.len()
    }

    pub fn most_at_once(&self) -> usize {
        self.seen.lock().most_at_once
    }
}
