use serde::{Deserialize, Serialize};

use super::RuleSummary;
use crate::limiter::{BucketOutcome, BucketReport, ceil_millis};
use crate::rules::Domain;

#[derive(Serialize, Deserialize)]
pub struct BucketsReport {
    pub domain: String,
    pub version: u64,
    pub digest: String,
    pub buckets: Vec<BucketState>,
}

#[derive(Serialize, Deserialize)]
pub struct BucketState {
    pub rule: RuleSummary,
    pub key: String,
    pub capacity: u64,
    /// Above the capacity in debt.
    pub used: u64,
    pub remaining: u64,
    pub full_in_ms: u64,
    /// Whether it would refuse the next request.
    pub refusing: bool,
    /// Whether it would, were it not in shadow.
    pub shadow_refusing: bool,
}

impl BucketsReport {
    pub fn new(domain: &Domain, buckets: &[BucketReport<'_>]) -> BucketsReport {
        let state = |bucket: &BucketReport<'_>| BucketState {
            rule: RuleSummary::new(bucket.rule),
            key: bucket.key.to_string(),
            capacity: bucket.limit.capacity(),
            used: bucket.used,
            remaining: bucket.limit.capacity().saturating_sub(bucket.used),
            full_in_ms: ceil_millis(bucket.until_full),
            refusing: bucket.outcome == BucketOutcome::Denied,
            shadow_refusing: bucket.outcome == BucketOutcome::ShadowDenied,
        };
        BucketsReport {
            domain: domain.name.clone(),
            version: domain.version,
            digest: domain.digest.clone(),
            buckets: buckets.iter().map(state).collect(),
        }
    }
}
