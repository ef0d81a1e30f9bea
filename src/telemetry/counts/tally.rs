//! Counters that each thread writes without a locked instruction, and that any thread can add up.

use std::array;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// One thread's part of `N` counters. The alignment keeps it off other threads' cache lines.
#[repr(align(64))]
pub struct Shard<const N: usize>([AtomicU64; N]);

impl<const N: usize> Shard<N> {
    /// Only the shard's own thread may call it: a second writer would lose counts.
    #[inline]
    pub fn add(&self, slot: usize, amount: u64) {
        let counter = &self.0[slot];
        counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

#[derive(Default)]
pub struct Tally<const N: usize> {
    shards: Mutex<Vec<(usize, Arc<Shard<N>>)>>,
}

impl<const N: usize> Tally<N> {
    pub fn shard(&self, thread: usize) -> Arc<Shard<N>> {
        let mut shards = self.shards.lock();
        if let Some((_, shard)) = shards.iter().find(|(owner, _)| *owner == thread) {
            return shard.clone();
        }
        let shard = Arc::new(Shard(array::from_fn(|_| AtomicU64::new(0))));
        shards.push((thread, shard.clone()));
        shard
    }

    pub fn totals(&self) -> [u64; N] {
        let shards = self.shards.lock();
        array::from_fn(|slot| {
            shards.iter().fold(0, |sum: u64, (_, shard)| sum.wrapping_add(shard.0[slot].load(Relaxed)))
        })
    }
}
