//! Finds the buckets that get enough calls to deserve a lease, in a fixed amount of memory.

use parking_lot::Mutex;

use crate::limiter::lease::SECOND;

const COUNTERS: usize = 16_384;
/// A bucket is hot once a replica gets this many calls for it within a second.
const HOT_CALLS: u32 = 32;

/// Counters that buckets share by the hash of their keys.
pub struct HotKeys(Box<[Mutex<Counter>]>);

#[derive(Default)]
struct Counter {
    hash: u64,
    since: i64,
    calls: u32,
}

impl HotKeys {
    pub fn new() -> HotKeys {
        HotKeys((0..COUNTERS).map(|_| Mutex::default()).collect())
    }

    /// Counts a call on the bucket with this hash, and returns its calls a second once it is hot.
    pub fn count(&self, hash: u64, now: i64) -> Option<f64> {
        let mut counter = self.0[hash as usize % COUNTERS].lock();
        if counter.calls == 0 || now - counter.since > SECOND {
            *counter = Counter { hash, since: now, calls: 0 };
        }
        // Another key lowers the count rather than taking the counter, so that cold keys cannot hide a hot one.
        counter.calls = if counter.hash == hash { counter.calls + 1 } else { counter.calls - 1 };
        let seconds = (now - counter.since).max(10_000) as f64 / 1e6;
        (counter.calls >= HOT_CALLS).then(|| f64::from(std::mem::take(&mut counter.calls)) / seconds)
    }
}
