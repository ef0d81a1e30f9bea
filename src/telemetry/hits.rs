//! Converts a bucket's decision to envoyproxy/ratelimit's stats, which count hits rather than decisions.

use crate::limiter::BucketOutcome;

pub const KINDS: [&str; 6] =
    ["total_hits", "within_limit", "near_limit", "over_limit", "shadow_mode", "total_negative_hits"];
/// The position in [`KINDS`] of the hits that refunds give back.
pub const REFUNDED: usize = 5;

/// The cost of a call, and how full it left a bucket.
pub struct Usage {
    pub cost: u64,
    /// Tokens in use afterwards.
    pub used: u64,
    pub capacity: u64,
    /// Usage above this is near the limit.
    pub threshold: u64,
}

/// In single precision, as envoyproxy/ratelimit has it, so that the counts agree.
#[inline]
pub fn near_threshold(capacity: u64, ratio: f32) -> u64 {
    (capacity as f32 * ratio) as u64
}

/// One count for each of the [`KINDS`] before [`REFUNDED`].
pub fn split(usage: &Usage, outcome: BucketOutcome, shadow_rule: bool) -> [u64; REFUNDED] {
    let Usage { cost, used, capacity, threshold } = *usage;
    match outcome {
        BucketOutcome::Allowed | BucketOutcome::FailureAllowed => {
            [cost, cost, used.saturating_sub(threshold).min(cost), 0, 0]
        }
        BucketOutcome::Denied | BucketOutcome::ShadowDenied | BucketOutcome::FailureDenied => {
            // A refused cost that was charged all the same is over the limit only for the part that did not fit.
            let over = if used > capacity { (used - capacity).min(cost) } else { cost };
            let near = (cost - over).min(capacity.saturating_sub(threshold));
            [cost, 0, near, over, if shadow_rule { over } else { 0 }]
        }
        BucketOutcome::Error => [cost, 0, 0, 0, 0],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use BucketOutcome::{Allowed, Denied, Error, ShadowDenied};

    fn of_ten(cost: u64, used: u64, outcome: BucketOutcome) -> [u64; 5] {
        split(&Usage { cost, used, capacity: 10, threshold: near_threshold(10, 0.8) }, outcome, outcome == ShadowDenied)
    }

    #[test]
    fn only_the_part_above_the_threshold_is_near() {
        assert_eq!(of_ten(3, 8, Allowed), [3, 3, 0, 0, 0]);
        assert_eq!(of_ten(3, 9, Allowed), [3, 3, 1, 0, 0]);
        assert_eq!(of_ten(1, 10, Allowed), [1, 1, 1, 0, 0]);
    }

    #[test]
    fn a_charged_refusal_is_split_at_the_limit() {
        assert_eq!(of_ten(7, 12, Denied), [7, 0, 2, 2, 0]);
        assert_eq!(of_ten(3, 12, ShadowDenied), [3, 0, 1, 2, 2]);
        assert_eq!(of_ten(3, 20, Denied), [3, 0, 0, 3, 0]);
    }

    #[test]
    fn an_uncharged_refusal_is_over_the_limit_in_full() {
        assert_eq!(of_ten(1, 10, Denied), [1, 0, 0, 1, 0]);
        assert_eq!(of_ten(5, 7, Denied), [5, 0, 0, 5, 0]);
        assert_eq!(of_ten(5, 0, Error), [5, 0, 0, 0, 0]);
    }
}
