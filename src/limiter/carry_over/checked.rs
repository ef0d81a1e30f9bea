//! Remembers the windows whose counter has been read. Forgetting one costs only another read.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::bucket::Key;

const SETS: usize = 1 << 17;
const WAYS: usize = 8;

/// A set-associative cache of a million hashes. It takes its 8 MiB at the first insertion.
#[derive(Default)]
pub struct CheckedBuckets {
    sets: OnceLock<Box<[[AtomicU64; WAYS]]>>,
    hasher: foldhash::quality::RandomState,
}

impl CheckedBuckets {
    /// Identifies one window of a bucket. It is never 0, which marks a free place.
    pub fn id(&self, key: &Key, window_start: i64) -> u64 {
        self.hasher.hash_one((key, window_start)).max(1)
    }

    pub fn contains(&self, id: u64) -> bool {
        self.sets.get().is_some_and(|sets| sets[id as usize % SETS].iter().any(|way| way.load(Relaxed) == id))
    }

    pub fn insert(&self, id: u64) {
        let set = &self.sets.get_or_init(|| (0..SETS).map(|_| Default::default()).collect())[id as usize % SETS];
        let free = set.iter().find(|way| [0, id].contains(&way.load(Relaxed)));
        free.unwrap_or_else(|| &set[rand::random_range(0..WAYS)]).store(id, Relaxed);
    }
}
