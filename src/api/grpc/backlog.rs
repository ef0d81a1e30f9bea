//! The calls that have arrived on one thread and wait to be decided.
//!
//! They are taken in order while the thread keeps up. Once it falls behind, taking the oldest would make every answer
//! late, so the newest are taken, and the oldest expire.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long a call with no `grpc-timeout` may wait.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// When a call arrived, and how long its caller will wait.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub at: Instant,
    pub timeout: Option<Duration>,
}

impl Arrival {
    /// Whether the call has waited for one part in `parts` of its timeout.
    fn has_waited(&self, parts: u32, now: Instant) -> bool {
        now - self.at >= self.timeout.unwrap_or(DEFAULT_TIMEOUT) / parts
    }
}

/// It is bounded by the thread's limit on the memory of calls in flight.
pub struct Backlog<T>(VecDeque<(Arrival, T)>);

impl<T> Backlog<T> {
    pub fn new() -> Self {
        Backlog(VecDeque::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, arrival: Arrival, call: T) {
        self.0.push_back((arrival, call));
    }

    /// The call to decide next. The thread counts as behind once the oldest has waited a quarter of its timeout.
    pub fn pop(&mut self, now: Instant) -> Option<(Arrival, T)> {
        let (oldest, _) = self.0.front()?;
        if oldest.has_waited(4, now) { self.0.pop_back() } else { self.0.pop_front() }
    }

    /// The oldest call, if its caller has stopped waiting.
    pub fn pop_expired(&mut self, now: Instant) -> Option<(Arrival, T)> {
        let (oldest, _) = self.0.front()?;
        if oldest.has_waited(1, now) { self.0.pop_front() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_taken_in_order_until_the_oldest_has_waited_and_then_newest_first() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut backlog = Backlog::new();
        for call in 0..5 {
            backlog.push(Arrival { at: at(call), timeout: Some(Duration::from_millis(20)) }, call);
        }
        let call = |popped: Option<(Arrival, u64)>| popped.map(|(_, call)| call);
        assert_eq!(call(backlog.pop(at(4))), Some(0));
        assert_eq!(call(backlog.pop(at(6))), Some(4));
        assert_eq!(call(backlog.pop_expired(at(20))), None);
        assert_eq!(call(backlog.pop_expired(at(21))), Some(1));
        assert_eq!(call(backlog.pop_expired(at(21))), None);
        assert_eq!(call(backlog.pop(at(21))), Some(3));
    }

    #[test]
    fn a_call_without_a_timeout_does_not_wait_for_ever() {
        let (at, mut backlog) = (Instant::now(), Backlog::new());
        backlog.push(Arrival { at, timeout: None }, ());
        assert!(backlog.pop_expired(at + DEFAULT_TIMEOUT / 2).is_none());
        assert!(backlog.pop_expired(at + DEFAULT_TIMEOUT).is_some());
    }
}
