//! Estimates Redis's clock from ours, so that the script can be given deadlines.

use std::time::{Duration, Instant};

/// The offset between Redis's clock and ours. Each sample gives a lower and an upper bound for it. The highest lower
/// bound is kept, so a deadline never passes later on Redis than it does here.
#[derive(Clone, Copy)]
pub struct RedisClock {
    origin: Instant,
    /// A lower bound for Redis's time at `origin`.
    offset: i64,
    /// When a reply last agreed with the offset.
    confirmed: Instant,
    lower_after: Duration,
}

/// A reading of Redis's clock, `now`, which was taken between `sent` and `received`.
#[derive(Clone, Copy)]
pub struct ClockSample {
    pub sent: Instant,
    pub now: i64,
    pub received: Instant,
}

impl RedisClock {
    /// The offset is lowered once samples have been behind it for `lower_after`, which is zero for one server. Behind a
    /// proxy the delay tracks the shard that is furthest ahead, where a slower shard's deadlines would all be past.
    pub fn new(first: ClockSample, lower_after: Duration) -> RedisClock {
        RedisClock { origin: first.received, offset: first.now, confirmed: first.received, lower_after }
    }

    pub fn observe(&mut self, sample: ClockSample) {
        let lowest = sample.now - self.micros(sample.received);
        let highest = sample.now - self.micros(sample.sent);
        if highest >= self.offset {
            self.offset = self.offset.max(lowest);
        } else if sample.received.duration_since(self.confirmed) >= self.lower_after {
            self.offset = lowest;
        } else {
            return;
        }
        self.confirmed = sample.received;
    }

    /// Microseconds since the epoch on Redis's clock.
    pub fn at(&self, instant: Instant) -> i64 {
        self.offset + self.micros(instant)
    }

    fn micros(&self, instant: Instant) -> i64 {
        let elapsed = instant.duration_since(self.origin);
        elapsed.as_secs() as i64 * 1_000_000 + i64::from(elapsed.subsec_micros())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EPOCH: i64 = 1_800_000_000_000_000;

    /// Times are milliseconds from a start at which Redis's clock read `EPOCH`.
    struct Timeline(Instant);

    impl Timeline {
        fn at(&self, millis: i64) -> Instant {
            self.0 + Duration::from_millis(millis as u64)
        }

        fn sample(&self, [sent, ran, received]: [i64; 3], step: i64) -> ClockSample {
            ClockSample { sent: self.at(sent), now: EPOCH + (ran + step) * 1000, received: self.at(received) }
        }

        fn error(&self, clock: &RedisClock, step: i64) -> i64 {
            (clock.at(self.at(100_000)) - EPOCH) / 1000 - 100_000 - step
        }
    }

    #[test]
    fn it_is_behind_by_the_quickest_way_back() {
        let time = Timeline(Instant::now());
        let mut clock = RedisClock::new(time.sample([0, 1, 50], 0), Duration::ZERO);
        assert_eq!(time.error(&clock, 0), -49);
        clock.observe(time.sample([60, 90, 92], 0));
        clock.observe(time.sample([100, 101, 900], 0));
        assert_eq!(time.error(&clock, 0), -2);
    }

    #[test]
    fn one_reply_teaches_it_a_step_either_way() {
        for step in [5000, -5000] {
            let time = Timeline(Instant::now());
            let mut clock = RedisClock::new(time.sample([0, 1, 2], 0), Duration::ZERO);
            clock.observe(time.sample([10, 11, 12], step));
            assert_eq!(time.error(&clock, step), -1);
        }
    }

    #[test]
    fn behind_a_proxy_it_follows_the_shard_that_is_ahead_until_that_is_gone() {
        let time = Timeline(Instant::now());
        let mut clock = RedisClock::new(time.sample([0, 1, 2], 0), Duration::from_secs(10));
        clock.observe(time.sample([9000, 9001, 9002], -300));
        assert_eq!(time.error(&clock, 0), -1);
        clock.observe(time.sample([11_000, 11_001, 11_002], -300));
        assert_eq!(time.error(&clock, -300), -1);
    }
}
