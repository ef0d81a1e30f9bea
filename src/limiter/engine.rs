//! What the cores of one replica share.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::empties::AllEmpties;
use super::lease::{LeaseStats, LeaseTier, Leases};
use super::{Controls, LimiterSettings};
use crate::rules::{Capabilities, Domain, LiveRules, Mode, RuleSettings};
use crate::store::memory::{MemoryStore, system_clock};
use crate::store::redis::Redis;

const EMBEDDED_BUCKETS: usize = 12_000_000;
/// Lower, so that an outage does not take a replica past a memory limit that was sized for normal days.
const FALLBACK_BUCKETS: usize = 1_000_000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Lets a worker that shares the sweeper's core run between shards.
const SWEEP_PAUSE: Duration = Duration::from_millis(2);

pub struct Engine {
    pub settings: LimiterSettings,
    pub rules: LiveRules,
    pub controls: Controls,
    pub memory: MemoryStore,
    pub redis: Option<Redis>,
    pub global_redis: Option<Redis>,
    pub(super) empties: AllEmpties,
    pub(super) fallback_took_slots: AtomicBool,
    replica_leases: Leases,
    region_leases: Leases,
}

impl Engine {
    /// Loads and watches the rules, and starts sweeping the embedded store.
    pub fn start(settings: LimiterSettings, rules: &RuleSettings, redis: Option<Redis>) -> anyhow::Result<Arc<Engine>> {
        let global_redis =
            settings.global_redis_url.as_deref().map(Redis::from_url).transpose().context("GLOBAL_REDIS_URL")?;
        if global_redis.is_some() {
            ensure!(
                redis.is_some(),
                "GLOBAL_REDIS_URL needs REDIS_URL: a region spends its tokens in a Redis of its own"
            );
            ensure!(
                settings.region.is_some(),
                "GLOBAL_REDIS_URL needs REGION, a name that this region's replicas share"
            );
        }
        let rules = LiveRules::watch(rules, Capabilities { global_redis: global_redis.is_some() })?;
        let default_buckets = if redis.is_some() { FALLBACK_BUCKETS } else { EMBEDDED_BUCKETS };
        let engine = Arc::new(Engine {
            memory: MemoryStore::new(settings.memory_max_buckets.unwrap_or(default_buckets)),
            settings,
            rules,
            controls: Controls::default(),
            redis,
            global_redis,
            empties: AllEmpties::default(),
            fallback_took_slots: AtomicBool::new(false),
            replica_leases: Leases::new(LeaseTier::Replica),
            region_leases: Leases::new(LeaseTier::Region),
        });
        let weak = Arc::downgrade(&engine);
        std::thread::Builder::new().name("sweeper".into()).spawn(move || sweep(&weak))?;
        Ok(engine)
    }

    /// A domain's mode, given its kill switch. The switch takes the file's place, and `--shadow` enforces nothing.
    pub fn mode(&self, domain: &Domain, switch: Option<Mode>) -> Mode {
        match switch.unwrap_or(domain.mode) {
            Mode::Enforce if self.settings.shadow => Mode::Shadow,
            mode => mode,
        }
    }

    pub fn lease_stats(&self, tier: LeaseTier) -> LeaseStats {
        self.leases(tier).stats()
    }

    pub(super) fn leases(&self, tier: LeaseTier) -> &Leases {
        match tier {
            LeaseTier::Replica => &self.replica_leases,
            LeaseTier::Region => &self.region_leases,
        }
    }
}

fn sweep(engine: &Weak<Engine>) {
    loop {
        std::thread::sleep(SWEEP_INTERVAL);
        let Some(engine) = engine.upgrade() else { return };
        engine.memory.sweep(system_clock(), || std::thread::sleep(SWEEP_PAUSE));
    }
}
