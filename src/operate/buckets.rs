//! The `inspect` and `reset` actions, which read and refill the buckets of one descriptor.

use serde::{Deserialize, Serialize};

use super::{Action, ActionError, Operator, RuleSummary, choose_domain};
use crate::limiter::{BucketOutcome, BucketReport, InvalidRequest, MAX_ENTRIES, ceil_millis};
use crate::rules::{Domain, Entry, Mismatch, RuleSet};
use crate::store::StoreError;

/// Reads a descriptor's buckets without spending from them.
#[derive(Serialize, Deserialize)]
pub struct Inspect(pub Target);

/// Refills a descriptor's buckets, and reports their new state.
#[derive(Serialize, Deserialize)]
pub struct Reset(pub Target);

/// The descriptor that an action applies to.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub domain: Option<String>,
    pub entries: Vec<TargetEntry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TargetEntry {
    pub key: String,
    pub value: String,
}

/// A descriptor's buckets, and the version of the rules that matched them.
#[derive(Serialize, Deserialize)]
pub struct BucketsReport {
    pub domain: String,
    pub version: u64,
    pub digest: String,
    pub buckets: Vec<BucketStatus>,
    /// Why no limit applies, if none does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<Mismatch>,
    /// The replicas that have not confirmed a reset. Until they hear of it, an outage brings the old usage back there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub silent_replicas: Vec<String>,
}

/// How full one bucket is.
#[derive(Serialize, Deserialize)]
pub struct BucketStatus {
    pub rule: RuleSummary,
    pub key: String,
    pub capacity: u64,
    /// It exceeds the capacity while the bucket is in debt.
    pub used: u64,
    pub remaining: u64,
    pub full_in_ms: u64,
    /// The tokens that one request takes.
    #[serde(default)]
    pub cost: u64,
    /// The time until it has room for a request, or none if it never will.
    #[serde(default)]
    pub retry_after_ms: Option<u64>,
    /// Whether it would refuse the next request.
    pub refusing: bool,
    /// Whether it would refuse the next request if its rule were enforced.
    pub shadow_refusing: bool,
}

impl Action for Inspect {
    type Report = BucketsReport;

    async fn run(self, operator: &Operator, rules: &RuleSet) -> Result<BucketsReport, ActionError> {
        let (domain, entries) = self.0.resolve(rules)?;
        Ok(BucketsReport::new(
            domain,
            &entries,
            &operator.limiter.inspect(domain, &entries).await.map_err(unavailable)?,
        ))
    }

    fn target(&self) -> Option<&Target> {
        Some(&self.0)
    }
}

impl Action for Reset {
    type Report = BucketsReport;

    async fn run(self, operator: &Operator, rules: &RuleSet) -> Result<BucketsReport, ActionError> {
        let (domain, entries) = self.0.resolve(rules)?;
        let buckets = operator.limiter.reset(domain, &entries).await.map_err(unavailable)?;
        tracing::info!(domain = domain.name, buckets = buckets.len(), "an operator has refilled buckets");
        let silent_replicas = operator.fleet.announce_reset(&buckets).await.map_err(|error| {
            ActionError::StoreUnavailable(format!(
                "the buckets are refilled, but no other replica has confirmed it: {error}"
            ))
        })?;
        Ok(BucketsReport { silent_replicas, ..BucketsReport::new(domain, &entries, &buckets) })
    }

    fn target(&self) -> Option<&Target> {
        Some(&self.0)
    }
}

impl Target {
    fn resolve<'a>(&'a self, rules: &'a RuleSet) -> Result<(&'a Domain, Vec<Entry<'a>>), ActionError> {
        let domain = choose_domain(rules, &self.domain)?;
        if self.entries.len() > MAX_ENTRIES {
            return Err(ActionError::InvalidDescriptor(InvalidRequest::TooManyEntries));
        }
        let entry = |entry: &'a TargetEntry| Entry { key: entry.key.as_bytes(), value: entry.value.as_bytes() };
        Ok((domain, self.entries.iter().map(entry).collect()))
    }
}

fn unavailable(error: StoreError) -> ActionError {
    ActionError::StoreUnavailable(error.to_string())
}

impl BucketsReport {
    fn new(domain: &Domain, entries: &[Entry<'_>], buckets: &[BucketReport<'_>]) -> BucketsReport {
        let matches = domain.lookup(entries, None);
        let is_unmatched = matches.rate_limit.is_none() && matches.reached().next().is_none();
        let state = |bucket: &BucketReport<'_>| BucketStatus {
            rule: RuleSummary::new(bucket.rule),
            key: bucket.key.to_string(),
            capacity: bucket.limit.capacity(),
            used: bucket.used,
            remaining: bucket.limit.capacity().saturating_sub(bucket.used),
            full_in_ms: ceil_millis(bucket.until_full),
            cost: matches.reached().find(|(rule, ..)| rule.index == bucket.rule.index).map_or(1, |(.., cost)| cost),
            retry_after_ms: bucket.wait.map(ceil_millis),
            refusing: bucket.outcome == BucketOutcome::Denied,
            shadow_refusing: bucket.outcome == BucketOutcome::ShadowDenied,
        };
        BucketsReport {
            domain: domain.name.clone(),
            version: domain.version,
            digest: domain.digest.clone(),
            buckets: buckets.iter().map(state).collect(),
            mismatch: is_unmatched.then(|| domain.mismatch(entries)),
            silent_replicas: Vec::new(),
        }
    }
}
