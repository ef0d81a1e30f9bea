//! Remembers which buckets a store last showed empty, so that an outage does not hand them a fresh limit.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use tokio::time::Instant;

use crate::bucket::{Charge, Outcome};

/// Each thread remembers this many buckets, four to a set.
const SETS: usize = 16_384;

pub struct ExhaustedCache {
    sets: Box<[[Slot; 4]]>,
    hasher: foldhash::fast::RandomState,
    epoch: Instant,
    /// When the last remembered wait is over, on the store's clock. Until a bucket runs empty, no key is hashed.
    horizon: AtomicI64,
}

/// `check` is the key's hash xor `until`, so that a torn read matches no key.
#[derive(Default)]
struct Slot {
    check: AtomicU64,
    /// In microseconds from the epoch.
    until: AtomicU64,
}

impl ExhaustedCache {
    pub fn new() -> ExhaustedCache {
        let sets = (0..SETS).map(|_| Default::default()).collect();
        ExhaustedCache { sets, hasher: Default::default(), epoch: Instant::now(), horizon: AtomicI64::new(0) }
    }

    pub fn record(&self, charges: &[Charge], outcome: &Outcome) {
        for (charge, reading) in charges.iter().zip(&outcome.readings).filter(|_| !outcome.repeated) {
            if let Some(wait) = reading.until_not_empty(charge, outcome.now) {
                let micros = wait.as_micros() as u64;
                self.set(charge, self.now() + micros);
                self.horizon.fetch_max(outcome.now + micros as i64, Relaxed);
            } else if outcome.now < self.horizon.load(Relaxed) {
                self.set(charge, 0);
            }
        }
    }

    fn set(&self, charge: &Charge, until: u64) {
        let (hash, set) = self.locate(charge);
        let soonest_over = || set.iter().min_by_key(|slot| slot.until.load(Relaxed)).filter(|_| until > 0);
        if let Some(slot) = set.iter().find(|slot| slot.until(hash).is_some()).or_else(soonest_over) {
            slot.until.store(until, Relaxed);
            slot.check.store(hash ^ until, Relaxed);
        }
    }

    /// How much longer the charge's bucket stays empty.
    pub fn wait(&self, charge: &Charge) -> Option<Duration> {
        let (hash, set) = self.locate(charge);
        let until = set.iter().find_map(|slot| slot.until(hash))?;
        until.checked_sub(self.now()).map(Duration::from_micros)
    }

    /// The stamp is hashed in, so that an edited limit is not held to the old one's wait.
    fn locate(&self, charge: &Charge) -> (u64, &[Slot; 4]) {
        let hash = self.hasher.hash_one((&charge.key, charge.limit.stamp()));
        (hash, &self.sets[hash as usize % SETS])
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_micros() as u64
    }
}

impl Slot {
    fn until(&self, hash: u64) -> Option<u64> {
        Some(self.until.load(Relaxed)).filter(|until| self.check.load(Relaxed) ^ until == hash)
    }
}
