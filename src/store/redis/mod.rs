//! Buckets in Redis: standalone, Sentinel, Cluster, or behind a sharding proxy.
//!
//! Each core has a `router`, which puts a decision in the `queue` of the `node` that owns its keys. The node's
//! `flight`s take whatever has gathered there to Redis over its `link`, and answer the `waiters`. Beside them,
//! `supervisor` keeps each node connected and works its breaker, and `discovery` keeps the router's map current.

mod address;
mod clock;
mod deployment;
mod discovery;
mod failure;
mod flight;
mod handshake;
mod health;
mod link;
mod node;
mod queue;
mod reaper;
mod router;
mod routes;
pub mod script;
mod settings;
mod supervisor;
mod tls;
mod waiters;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use self::deployment::Deployment;
pub use self::health::NodeReport;
use self::health::Registry;
pub use self::link::Value;
use self::router::Router;
pub use self::settings::RedisSettings;
use super::{ApplyBy, Deadline, ScriptObserver, StoreError};
use crate::bucket::{Decision, Key, Outcome};

/// A Redis deployment, and what all cores have seen of it. Cheap to clone, `Send` and `Sync`.
#[derive(Clone)]
pub struct Redis {
    deployment: Arc<Deployment>,
    registry: Arc<Registry>,
}

impl Redis {
    /// `None` if no Redis is configured. Does no I/O beyond reading credential and certificate files.
    pub fn from_settings(settings: &RedisSettings) -> anyhow::Result<Option<Redis>> {
        Ok(settings.deployment()?.map(Redis::new))
    }

    /// A deployment that a URL describes in full.
    pub fn from_url(url: &str) -> anyhow::Result<Redis> {
        Ok(Redis::new(RedisSettings::default().deployment_at(url)?))
    }

    fn new(deployment: Deployment) -> Redis {
        Redis { deployment: Arc::new(deployment), registry: Arc::default() }
    }

    /// This core's connections, made in the background. Call it inside a local runtime.
    pub fn connect(&self, observer: Option<ScriptObserver>) -> RedisStore {
        RedisStore { router: Router::start(self.clone(), observer) }
    }

    pub fn nodes(&self) -> Vec<NodeReport> {
        self.registry.reports()
    }
}

/// One core's connections. Cheap to clone; stays on its thread.
#[derive(Clone)]
pub struct RedisStore {
    router: Rc<Router>,
}

impl RedisStore {
    /// Resolves once the first attempt to connect has succeeded or failed.
    pub async fn settled(&self) {
        self.router.wait_for(|| self.router.is_settled().then_some(())).await;
    }

    /// Keys with the same partition may share a decision.
    pub fn partition(&self, key: &Key) -> u64 {
        self.router.partition(key)
    }

    /// Queues the decision at once, before the future is polled. All its keys have one partition.
    pub fn decide(
        &self,
        decision: Rc<Decision>,
        deadline: Deadline,
    ) -> impl Future<Output = Result<Outcome, StoreError>> + use<> {
        self.router.decide(decision, deadline)
    }

    /// Runs a command (name first) on the node that owns `key`, off the request path.
    pub async fn command(&self, key: &Key, command: Vec<Bytes>, timeout: Duration) -> Result<Value, StoreError> {
        tokio::time::timeout(timeout, self.router.command(key, &command)).await.unwrap_or(Err(StoreError::Timeout))
    }
}
