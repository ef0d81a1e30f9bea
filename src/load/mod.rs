//! A load generator for any RateLimitService, cheap enough to share a core with what it measures.
//!
//! It speaks HTTP/2 and HTTP/1.1 itself, on one thread with no runtime, since a general client costs more for each
//! call than the service does.

mod connection;
mod driver;
mod hpack;
mod http1;
mod http2;
mod report;
mod traffic;

use std::time::Duration;

pub use driver::run;
pub use report::{Failure, Report, Summary};
pub use traffic::{Api, DescriptorPattern, Distribution, Traffic};

/// How long past its timeout a call is still waited for, so that a late answer shows its true latency. One that
/// finds no room for as long is never sent.
const GRACE: Duration = Duration::from_secs(2);

/// One run.
#[derive(Clone, Debug)]
pub struct Plan {
    /// `host:port`, or `unix:PATH`.
    pub address: String,
    pub traffic: Traffic,
    /// Calls a second, whatever the service does. Without it, each answer lets the next call go.
    pub rate: Option<u64>,
    /// The most calls that await an answer.
    pub in_flight: usize,
    pub connections: usize,
    pub duration: Duration,
    /// Ends the run early, after this many calls.
    pub calls: Option<u64>,
    /// Sent as `grpc-timeout`. An answer that takes longer is late.
    pub timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("cannot connect to {address}")]
    Unreachable { address: String, source: std::io::Error },
    #[error("{address} does not answer as a plaintext gRPC server; is it the HTTP port, or does it need TLS?")]
    NotGrpc { address: String },
    #[error("a request would take over {} bytes", traffic::MAX_REQUEST_BYTES)]
    TooLarge,
    #[error("cannot wait for the connections")]
    Poll(#[source] std::io::Error),
}
