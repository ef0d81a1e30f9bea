//! From a request to its answer: what to charge, where, and what to say when the store fails.

mod answer;
mod controls;
mod request;
mod settings;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use answer::{Answer, BucketOutcome, BucketReport, Reason, Refusal, Status, Verdict, ceil_millis, ceil_seconds};
pub use controls::Controls;
pub use request::{Descriptor, InvalidRequest, MAX_DESCRIPTORS, MAX_ENTRIES, Override, Request};
pub use settings::LimiterSettings;

use crate::rules::{Domain, Entry, LiveRules, RuleSet, RuleSettings};
use crate::store::Fault;
use crate::store::memory::MemoryStore;
use crate::store::redis::{Redis, ScriptObserver};

/// What the cores of one replica share.
pub struct Engine {
    pub settings: LimiterSettings,
    pub rules: LiveRules,
    pub controls: Controls,
    pub memory: MemoryStore,
    pub redis: Option<Redis>,
    pub global_redis: Option<Redis>,
}

/// Running totals of one tier of leases.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeaseStats {
    pub leased: u64,
    pub spent: u64,
    pub returned: u64,
    pub lost: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaseTier {
    /// From Redis into a replica's memory: `lease: true`.
    Replica,
    /// From the global Redis into a region's: `scope: global`.
    Region,
}

impl Engine {
    /// Loads and watches the rules, and starts sweeping the embedded store.
    pub fn start(
        _settings: LimiterSettings,
        _rules: &RuleSettings,
        _redis: Option<Redis>,
    ) -> anyhow::Result<Arc<Engine>> {
        todo!()
    }

    pub fn lease_stats(&self, _tier: LeaseTier) -> LeaseStats {
        todo!()
    }
}

/// Watches one core's decisions. It runs on the request path, so it must be quick.
pub trait Observer {
    fn decided(&self, rules: &Arc<RuleSet>, request: &Request<'_>, answer: &Answer<'_>, elapsed: Duration);

    fn rejected(&self, _error: InvalidRequest) {}

    fn lease_renewed(&self, _tier: LeaseTier, _elapsed: Duration) {}
}

/// One core's limiter. It stays on its thread.
pub struct Limiter {}

impl Limiter {
    /// Call it inside a local runtime.
    pub fn new(
        _engine: Arc<Engine>,
        _observers: Vec<Box<dyn Observer>>,
        _scripts: Option<ScriptObserver>,
    ) -> Rc<Limiter> {
        todo!()
    }

    /// Resolves once the first attempt to reach Redis has succeeded or failed.
    pub async fn settled(&self) {
        todo!()
    }

    /// The rules in force. The `Rc` keeps the count of references off the other cores.
    pub fn rules(&self) -> Rc<Arc<RuleSet>> {
        todo!()
    }

    pub async fn decide<'r>(
        &self,
        _rules: &'r Arc<RuleSet>,
        _request: &Request<'_>,
    ) -> Result<Answer<'r>, InvalidRequest> {
        todo!()
    }

    /// A descriptor's buckets, shadow ones included, read without spending.
    pub async fn inspect<'r>(
        &self,
        _domain: &'r Domain,
        _entries: &[Entry<'_>],
    ) -> Result<Vec<BucketReport<'r>>, Fault> {
        todo!()
    }

    /// Refills a descriptor's buckets, and reports them as they then are.
    pub async fn reset<'r>(&self, _domain: &'r Domain, _entries: &[Entry<'_>]) -> Result<Vec<BucketReport<'r>>, Fault> {
        todo!()
    }

    /// Gives unspent leases back and waits for refunds in flight. Call it after the last decision.
    pub async fn close(&self) {
        todo!()
    }
}
