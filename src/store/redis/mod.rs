//! Buckets in Redis: standalone, Sentinel, Cluster, or behind a sharding proxy.

pub mod script;

use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Fault;
use crate::bucket::{Decision, Key, Outcome};

#[derive(Clone, clap::Args)]
pub struct RedisSettings {}

/// A Redis deployment, and what all cores have seen of it. Cheap to clone, `Send` and `Sync`.
#[derive(Clone)]
pub struct Redis {}

/// One node's health and load, summed over the cores.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct NodeReport {
    /// Never holds credentials.
    pub address: String,
    pub breaker_open: bool,
    pub last_error: Option<String>,
    pub scripts: u64,
    pub decisions: u64,
    pub queued: u64,
    pub damaged_keys: u64,
    pub evicting_policy: bool,
    pub evicted_keys: u64,
}

/// Told of each script run, on the core that sent it: the round trip, and the number of decisions.
pub type ScriptObserver = Rc<dyn Fn(Duration, usize)>;

impl Redis {
    /// `None` if no Redis is configured. Does no I/O beyond reading credential and certificate files.
    pub fn from_settings(_settings: &RedisSettings) -> anyhow::Result<Option<Redis>> {
        todo!()
    }

    /// A deployment that a URL describes in full.
    pub fn from_url(_url: &str) -> anyhow::Result<Redis> {
        todo!()
    }

    /// This core's connections, made in the background. Call it inside a local runtime.
    pub fn connect(&self, _observer: Option<ScriptObserver>) -> RedisStore {
        todo!()
    }

    pub fn nodes(&self) -> Vec<NodeReport> {
        todo!()
    }
}

/// One core's connections. Cheap to clone; stays on its thread.
#[derive(Clone)]
pub struct RedisStore {}

/// When a decision stops being worth making.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    /// The caller gets `Fault::Timeout` at this instant.
    pub wait_until: Instant,
    pub lapse: Lapse,
}

/// When the script must do nothing for a decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lapse {
    /// Once the caller has stopped waiting.
    WithWait,
    /// Never: it is sent even if the caller has gone, as refunds and usage reports are.
    Never,
    /// As `Never`, up to this time on Redis's clock.
    At(i64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Nil,
    Integer(i64),
    Bytes(Bytes),
    Array(Vec<Value>),
}

impl RedisStore {
    /// Resolves once the first attempt to connect has succeeded or failed.
    pub async fn settled(&self) {
        todo!()
    }

    /// Keys with the same partition may share a decision.
    pub fn partition(&self, _key: &Key) -> u64 {
        todo!()
    }

    /// Queues the decision at once, before the future is polled. All its keys have one partition.
    pub fn decide(
        &self,
        _decision: Rc<Decision>,
        _deadline: Deadline,
    ) -> impl Future<Output = Result<Outcome, Fault>> + use<> {
        async { todo!() }
    }

    /// Runs a command (name first) on the node that owns `key`, off the request path.
    pub async fn command(&self, _key: &Key, _command: Vec<Bytes>, _timeout: Duration) -> Result<Value, Fault> {
        todo!()
    }
}
