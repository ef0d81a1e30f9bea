//! Counters that each thread increments without a locked instruction, and that any thread can sum.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// A counter with one writer. A second writing thread would lose counts.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.0.load(Relaxed).wrapping_add(amount), Relaxed);
    }
}

/// One thread's copy of a struct of counters. The alignment keeps it off other threads' cache lines.
#[repr(align(64))]
pub struct ThreadCopy<C>(C);

impl<C> Deref for ThreadCopy<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.0
    }
}

/// A struct of counters, with a copy for each thread that has asked for one.
#[derive(Default)]
pub struct PerThread<C>(Mutex<Vec<(usize, Arc<ThreadCopy<C>>)>>);

impl<C: Default> PerThread<C> {
    pub fn for_thread(&self, thread: usize) -> Arc<ThreadCopy<C>> {
        let mut copies = self.0.lock();
        if let Some((_, copy)) = copies.iter().find(|(owner, _)| *owner == thread) {
            return copy.clone();
        }
        let copy = Arc::new(ThreadCopy(C::default()));
        copies.push((thread, copy.clone()));
        copy
    }

    /// Sums one counter over all threads.
    pub fn sum(&self, counter: impl Fn(&C) -> &Counter) -> u64 {
        self.sum_all(|counters| std::slice::from_ref(counter(counters)))
    }

    /// Sums several counters together, over all threads.
    pub fn sum_all(&self, counters: impl Fn(&C) -> &[Counter]) -> u64 {
        let copies = self.0.lock();
        copies.iter().flat_map(|(_, copy)| counters(copy)).map(|it| it.0.load(Relaxed)).fold(0, u64::wrapping_add)
    }
}
