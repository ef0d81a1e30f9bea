//! A replica's open leases of one tier, and which buckets are hot enough to deserve one.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashTable;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::ledger::Ledger;
use super::{LeaseStats, LeaseTier};
use crate::bucket::{Algorithm, Charge, Key, Limit, Period};

const SHARDS: usize = 64;
/// 131,072 leases in all. Past that, further buckets are decided where they live.
const LEASES_A_SHARD: usize = 2048;
const HEAT_SLOTS: usize = 256;
/// A bucket is hot once a replica gets this many calls for it within a second.
const HOT_CALLS: u32 = 32;
const HEAT_WINDOW: i64 = 1_000_000;

pub struct Leases {
    tier: LeaseTier,
    shards: Box<[Mutex<Shard>]>,
    hasher: foldhash::fast::RandomState,
    epoch: Instant,
}

/// An open lease, shared by the cores.
pub struct Holding {
    pub(super) key: Key,
    pub(super) limit: Limit,
    pub(super) ledger: Mutex<Ledger>,
    /// Wakes the keeper.
    pub(super) needed: Notify,
    /// Wakes the calls that wait for a renewal.
    pub(super) renewed: Notify,
    hash: u64,
    pool: (Key, Limit),
}

#[derive(Default)]
struct Shard {
    open: HashTable<Arc<Holding>>,
    heat: Vec<Heat>,
    closed: LeaseStats,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Heat {
    hash: u64,
    since: i64,
    calls: u32,
}

impl Leases {
    pub fn new(tier: LeaseTier) -> Leases {
        let shards = (0..SHARDS).map(|_| Mutex::default()).collect();
        Leases { tier, shards, hasher: Default::default(), epoch: Instant::now() }
    }

    /// The ledgers' clock.
    pub(super) fn time(&self, instant: Instant) -> i64 {
        instant.saturating_duration_since(self.epoch).as_micros() as i64
    }

    pub(super) fn instant(&self, time: i64) -> Instant {
        self.epoch + std::time::Duration::from_micros(time as u64)
    }

    pub(super) fn find(&self, charge: &Charge) -> Option<Arc<Holding>> {
        let hash = self.hash(charge);
        self.shard(hash).lock().open.find(hash, |holding| holding.serves(charge)).cloned()
    }

    /// Counts a call on a bucket that has no lease, and opens one if it deserves it. The caller starts its keeper.
    pub(super) fn open(&self, charge: &Charge, holders: u32, now: i64) -> Option<Arc<Holding>> {
        let hash = self.hash(charge);
        let mut shard = self.shard(hash).lock();
        let calls = match self.tier {
            LeaseTier::Replica if charge.need > self.tier.most(&charge.limit, holders) => return None,
            LeaseTier::Replica => {
                shard.heat.resize(HEAT_SLOTS, Heat::default());
                shard.heat[hash as usize % HEAT_SLOTS].count(hash, now)?
            }
            LeaseTier::Region => 0.0,
        };
        if shard.open.len() >= LEASES_A_SHARD || shard.open.find(hash, |holding| holding.serves(charge)).is_some() {
            return None;
        }
        // The pool outlives the lease by a little, so that its tokens are still there to be given back.
        let pool_limit = Limit::new(Algorithm::Pool, 0, Period::Micros(self.tier.lifetime() as u64 + 2_000_000), None);
        let ledger = Ledger::new(self.tier, charge.limit, holders, calls * charge.need as f64, now, rand::random());
        let holding = Arc::new(Holding {
            key: charge.key.detached(),
            limit: charge.limit,
            ledger: Mutex::new(ledger),
            needed: Notify::new(),
            renewed: Notify::new(),
            hash,
            pool: (charge.key.with_suffix("#pool"), pool_limit),
        });
        shard.open.insert_unique(hash, holding.clone(), |holding| holding.hash);
        Some(holding)
    }

    /// Takes a closed lease off the table, and keeps its totals.
    pub(super) fn remove(&self, holding: &Arc<Holding>) {
        let mut shard = self.shard(holding.hash).lock();
        if let Ok(entry) = shard.open.find_entry(holding.hash, |other| Arc::ptr_eq(other, holding)) {
            entry.remove();
        }
        shard.closed = shard.closed + holding.ledger.lock().stats;
    }

    /// Books what became of a closed lease's tokens.
    pub(super) fn settle(&self, holding: &Holding, stats: LeaseStats) {
        let mut shard = self.shard(holding.hash).lock();
        shard.closed = shard.closed + stats;
    }

    pub fn stats(&self) -> LeaseStats {
        self.shards.iter().fold(LeaseStats::default(), |sum, shard| {
            let shard = shard.lock();
            shard.open.iter().fold(sum + shard.closed, |sum, holding| sum + holding.ledger.lock().stats)
        })
    }

    /// An edited limit gets a new lease, and the old one runs out.
    fn hash(&self, charge: &Charge) -> u64 {
        self.hasher.hash_one((&charge.key, charge.limit.stamp()))
    }

    fn shard(&self, hash: u64) -> &Mutex<Shard> {
        &self.shards[(hash >> 32) as usize % SHARDS]
    }
}

impl Heat {
    /// Counts a call on the bucket with this hash, and returns its calls a second once it is hot.
    pub fn count(&mut self, hash: u64, now: i64) -> Option<f64> {
        if self.calls == 0 || now - self.since > HEAT_WINDOW {
            *self = Heat { hash, since: now, calls: 0 };
        }
        // Another key wears the count down rather than taking the slot, so that cold keys cannot hide a hot one.
        self.calls = if self.hash == hash { self.calls + 1 } else { self.calls - 1 };
        let seconds = (now - self.since).max(10_000) as f64 / 1e6;
        (self.calls >= HOT_CALLS).then(|| f64::from(std::mem::take(&mut self.calls)) / seconds)
    }
}

impl Holding {
    /// A charge on the region's pool of this bucket's tokens.
    pub fn pool_charge(&self, tokens: i64) -> Charge {
        Charge::new(self.pool.0.clone(), self.pool.1, tokens)
    }

    pub fn unspend(&self, tokens: i64) {
        self.ledger.lock().unspend(tokens);
    }

    pub fn owe(&self, tokens: i64) {
        self.ledger.lock().owe(tokens);
    }

    fn serves(&self, charge: &Charge) -> bool {
        self.key == charge.key && self.limit == charge.limit
    }
}
