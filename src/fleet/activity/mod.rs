//! The last minute's traffic by rule and by bucket, from samples, in bounded memory.

mod recorder;
mod sampler;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::recorder::Recorder;

/// The window is `STEPS` of `STEP`, and the step under way.
pub const STEP: Duration = Duration::from_secs(2);
pub const STEPS: usize = 30;
/// The most buckets, and the most rules, that one replica names in each ranking.
pub const MAX_ROWS: usize = 200;

/// How many buckets each of a domain's replicas publishes, so that the sum stays small however many they are.
pub(super) fn rows_for_each(replicas: u32) -> usize {
    (10 * MAX_ROWS / replicas.max(1) as usize).clamp(10, MAX_ROWS)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub requests: u64,
    pub refused: u64,
    /// Requests that passed only because the rule, or the domain, is in shadow.
    pub shadow_refused: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Counts) {
        self.requests += other.requests;
        self.refused += other.refused;
        self.shadow_refused += other.shadow_refused;
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BucketActivity {
    pub rule: String,
    /// The entries of one request that reached the bucket.
    pub descriptor: String,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RuleActivity {
    #[serde(flatten)]
    pub counts: Counts,
    /// The requests, refusals and shadow refusals of each finished step, oldest first.
    pub steps: [[u64; 3]; STEPS],
}

/// One domain's traffic.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    /// By rule id.
    pub rules: BTreeMap<String, RuleActivity>,
    /// By key.
    pub buckets: BTreeMap<String, BucketActivity>,
}

impl Activity {
    pub(super) fn absorb(&mut self, other: Activity) {
        for (id, rule) in other.rules {
            let sum = self.rules.entry(id).or_default();
            sum.counts += rule.counts;
            for (sum, count) in sum.steps.as_flattened_mut().iter_mut().zip(rule.steps.as_flattened()) {
                *sum += count;
            }
        }
        for (key, bucket) in other.buckets {
            self.buckets.entry(key).and_modify(|sum| sum.counts += bucket.counts).or_insert(bucket);
        }
    }

    /// The buckets with the most of something, most first.
    pub fn ranked(&self, measure: fn(&Counts) -> u64) -> Vec<(&String, &BucketActivity)> {
        let mut rows: Vec<_> = self.buckets.iter().filter(|(_, bucket)| measure(&bucket.counts) > 0).collect();
        rows.sort_by_key(|(_, bucket)| std::cmp::Reverse(measure(&bucket.counts)));
        rows
    }
}
