//! Estimates the last minute's traffic by rule and by bucket, from samples and in bounded memory.

mod counts;
mod sampler;
#[cfg(test)]
mod tests;
mod tracker;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use self::tracker::ActivityTracker;

/// Traffic is counted in steps of this length. The window holds `STEPS` finished steps and the current one.
pub const STEP: Duration = Duration::from_secs(2);
pub const STEPS: usize = 30;
/// The most buckets, and the most rules, that one replica reports in each ranking.
pub const MAX_ROWS: usize = 200;

/// How many buckets each of a domain's replicas publishes, so that the sum stays small however many they are.
pub(super) fn rows_per_replica(replicas: u32) -> usize {
    (10 * MAX_ROWS / replicas.max(1) as usize).clamp(10, MAX_ROWS)
}

/// How many requests reached a bucket or a rule, and how many of them it refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestCounts {
    pub requests: u64,
    pub refused: u64,
    /// Requests that passed only because the rule, or the domain, is in shadow.
    pub shadow_refused: u64,
}

impl std::ops::AddAssign for RequestCounts {
    fn add_assign(&mut self, other: RequestCounts) {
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
    pub counts: RequestCounts,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RuleActivity {
    #[serde(flatten)]
    pub counts: RequestCounts,
    /// The requests, refusals and shadow refusals of each finished step, oldest first.
    pub steps: [[u64; 3]; STEPS],
}

/// One domain's traffic over the window, by rule id and by bucket key. Replicas publish it to Redis as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub rules: BTreeMap<String, RuleActivity>,
    pub buckets: BTreeMap<String, BucketActivity>,
}

impl Activity {
    pub(super) fn merge(&mut self, other: Activity) {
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

    /// The buckets for which `measure` is above zero, highest first.
    pub fn ranked(&self, measure: fn(&RequestCounts) -> u64) -> Vec<(&String, &BucketActivity)> {
        let mut rows: Vec<_> = self.buckets.iter().filter(|(_, bucket)| measure(&bucket.counts) > 0).collect();
        rows.sort_by_key(|(_, bucket)| std::cmp::Reverse(measure(&bucket.counts)));
        rows
    }
}
