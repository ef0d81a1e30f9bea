//! What one bucket is owed, and how that shrinks with time.

use crate::bucket::{Limit, MAX_TOKENS, Shape};

/// The tokens that one bucket is owed. Times are microseconds on the store's clock.
#[derive(Default)]
pub struct Debt {
    /// The tokens that wait to be sent. They are a refund if negative.
    pub tokens: i64,
    /// The tokens that have been sent, or may yet turn out to have been charged.
    pub in_flight: i64,
    /// The number of charges that `in_flight` sums. A charge and a refund in flight may sum to 0.
    flights: u32,
    /// When the oldest of `tokens` was admitted.
    pub since: i64,
    /// A token bucket's refill up to this time has been subtracted from `tokens`.
    refilled_until: i64,
}

impl Debt {
    pub fn is_paid(&self) -> bool {
        self.tokens == 0 && self.flights == 0
    }

    pub fn begin_flight(&mut self, tokens: i64) {
        (self.in_flight, self.flights) = (self.in_flight.wrapping_add(tokens), self.flights + 1);
    }

    pub fn end_flight(&mut self, tokens: i64) {
        if self.flights > 0 {
            (self.in_flight, self.flights) = (self.in_flight.wrapping_sub(tokens), self.flights - 1);
        }
    }

    /// Adds tokens that were admitted `at` that time. Returns those that no longer count, the old and the new ones.
    pub fn add(&mut self, limit: &Limit, tokens: i64, at: i64, now: i64) -> [i64; 2] {
        let expired = self.expire(limit, now);
        if tokens == 0 || limit.counts_until(at).is_some_and(|end| end <= now) {
            return [expired, tokens];
        }
        if self.tokens == 0 {
            (self.since, self.refilled_until) = (at, at);
        }
        self.since = self.since.min(at);
        self.tokens = (self.tokens + tokens).clamp(-MAX_TOKENS, MAX_TOKENS);
        [expired, 0]
    }

    /// Removes and returns the tokens whose window has ended, or that a token bucket has refilled since.
    pub fn expire(&mut self, limit: &Limit, now: i64) -> i64 {
        let expired = match limit.shape() {
            Shape::Refill { tokens, micros } => {
                let refilled = i128::from((now - self.refilled_until).max(0)) * i128::from(tokens) / i128::from(micros);
                let refilled = refilled.min(self.tokens.max(0).into());
                // The clock moves by whole tokens, so that the refill of a slow bucket is not rounded away.
                let spent_time = (refilled * i128::from(micros) / i128::from(tokens)) as i64;
                self.refilled_until = if self.tokens > 0 { self.refilled_until + spent_time } else { now };
                refilled as i64
            }
            _ if self.tokens != 0 && limit.counts_until(self.since).is_some_and(|end| end <= now) => self.tokens,
            _ => 0,
        };
        self.tokens -= expired;
        expired
    }
}
