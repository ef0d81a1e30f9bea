//! A replica's open leases of one tier.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashTable;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::LeaseStats;
use super::account::LeaseState;
use crate::bucket::{Charge, Key, Limit};

const SHARDS: usize = 64;
/// That makes 131,072 leases in all. Further buckets are decided in their store. Unit tests get a table that they can fill.
const LEASES_A_SHARD: usize = if cfg!(test) { 4 } else { 2048 };

/// An open lease on one bucket, which all threads spend from.
pub struct Lease<S> {
    pub state: Mutex<S>,
    pub(super) key: Key,
    pub(super) limit: Limit,
    /// Wakes the renewal task.
    pub(super) needed: Notify,
    /// Wakes the calls that wait for a renewal.
    pub(super) renewed: Notify,
    hash: u64,
}

impl<S> Lease<S> {
    /// An ordinary charge on the leased bucket.
    pub(super) fn charge(&self, tokens: i64) -> Charge {
        Charge::new(self.key.clone(), self.limit, tokens)
    }

    fn serves(&self, charge: &Charge) -> bool {
        self.key == charge.key && self.limit == charge.limit
    }
}

pub struct LeaseTable<S> {
    shards: Box<[Mutex<LeaseShard<S>>]>,
    hasher: foldhash::fast::SeedableRandomState,
    epoch: Instant,
}

struct LeaseShard<S> {
    open: HashTable<Arc<Lease<S>>>,
    /// The totals of the leases that have closed.
    closed: LeaseStats,
}

impl<S: LeaseState> LeaseTable<S> {
    pub fn new(seed: u64) -> LeaseTable<S> {
        let shard = |_| Mutex::new(LeaseShard { open: HashTable::new(), closed: LeaseStats::default() });
        let hasher = foldhash::fast::SeedableRandomState::with_seed(seed, foldhash::SharedSeed::global_fixed());
        LeaseTable { shards: (0..SHARDS).map(shard).collect(), hasher, epoch: Instant::now() }
    }

    /// An instant on the leases' clock.
    pub fn time(&self, instant: Instant) -> i64 {
        instant.saturating_duration_since(self.epoch).as_micros() as i64
    }

    pub fn now(&self) -> i64 {
        self.time(Instant::now())
    }

    pub fn instant(&self, time: i64) -> Instant {
        self.epoch + Duration::from_micros(time as u64)
    }

    /// The limit is hashed too, so that an edited limit gets a new lease while the old one runs out.
    pub fn hash(&self, charge: &Charge) -> u64 {
        self.hasher.hash_one((&charge.key, charge.limit.stamp()))
    }

    pub fn find(&self, charge: &Charge) -> Option<Arc<Lease<S>>> {
        let hash = self.hash(charge);
        self.shard(hash).lock().open.find(hash, |lease| lease.serves(charge)).cloned()
    }

    /// Adds a lease, unless the bucket has one or the table is full. `state` is given a seed for its jitter.
    pub fn insert(&self, charge: &Charge, state: impl FnOnce(u64) -> S) -> Option<Arc<Lease<S>>> {
        let hash = self.hash(charge);
        let mut shard = self.shard(hash).lock();
        if shard.open.len() >= LEASES_A_SHARD || shard.open.find(hash, |lease| lease.serves(charge)).is_some() {
            return None;
        }
        let lease = Arc::new(Lease {
            state: Mutex::new(state(hash ^ self.now() as u64)),
            key: charge.key.detached(),
            limit: charge.limit,
            needed: Notify::new(),
            renewed: Notify::new(),
            hash,
        });
        shard.open.insert_unique(hash, lease.clone(), |lease| lease.hash);
        Some(lease)
    }

    /// Takes a closed lease out of the table, and keeps its totals.
    pub fn remove(&self, lease: &Arc<Lease<S>>) {
        let mut shard = self.shard(lease.hash).lock();
        if let Ok(entry) = shard.open.find_entry(lease.hash, |other| Arc::ptr_eq(other, lease)) {
            entry.remove();
        }
        shard.closed = shard.closed + lease.state.lock().account().stats;
    }

    /// Counts tokens that are in no lease's account.
    pub fn count(&self, lease: &Lease<S>, stats: LeaseStats) {
        let mut shard = self.shard(lease.hash).lock();
        shard.closed = shard.closed + stats;
    }

    pub fn stats(&self) -> LeaseStats {
        self.shards.iter().fold(LeaseStats::default(), |sum, shard| {
            let shard = shard.lock();
            shard.open.iter().fold(sum + shard.closed, |sum, lease| sum + lease.state.lock().account().stats)
        })
    }

    #[cfg(test)]
    pub fn balance(&self) -> i64 {
        let of_shard =
            |shard: &LeaseShard<S>| shard.open.iter().map(|it| it.state.lock().account().balance).sum::<i64>();
        self.shards.iter().map(|shard| of_shard(&shard.lock())).sum()
    }

    fn shard(&self, hash: u64) -> &Mutex<LeaseShard<S>> {
        &self.shards[(hash >> 32) as usize % SHARDS]
    }
}
