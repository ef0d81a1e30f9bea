use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::RuleSummary;
use crate::fleet::{BucketActivity, Counts, FleetActivity, RuleActivity, STEP, STEPS, Spread};
use crate::rules::Domain;

/// Counts are of the last `window_seconds`, over the replicas that were reached.
#[derive(Serialize, Deserialize)]
pub struct TopReport {
    pub domain: String,
    pub window_seconds: u64,
    pub step_seconds: u64,
    pub replicas: Spread,
    pub hottest: Vec<TopBucket>,
    /// Shadow refusals included.
    pub most_refused: Vec<TopBucket>,
    /// In file order.
    pub rules: Vec<RuleTraffic>,
}

#[derive(Serialize, Deserialize)]
pub struct TopBucket {
    pub key: String,
    #[serde(flatten)]
    pub activity: BucketActivity,
}

#[derive(Serialize, Deserialize)]
pub struct RuleTraffic {
    #[serde(flatten)]
    pub rule: RuleSummary,
    #[serde(flatten)]
    pub counts: Counts,
    /// Requests, refusals and shadow refusals of each step, oldest first; empty if the rule was idle.
    pub steps: Vec<[u64; 3]>,
    pub would_refuse: Vec<TopBucket>,
}

impl TopReport {
    pub fn new(domain: &Domain, FleetActivity { mut activity, spread }: FleetActivity, limit: usize) -> TopReport {
        let mut active = std::mem::take(&mut activity.rules);
        let row = |(key, bucket): (&String, &BucketActivity)| TopBucket { key: key.clone(), activity: bucket.clone() };
        let first = |measure| activity.ranked(measure).into_iter().take(limit).map(row).collect();

        let mut would_refuse = HashMap::<&str, Vec<TopBucket>>::new();
        for (key, bucket) in activity.ranked(|counts| counts.shadow_refused) {
            let rows = would_refuse.entry(&bucket.rule).or_default();
            if rows.len() < limit {
                rows.push(row((key, bucket)));
            }
        }
        let mut traffic = |rule: RuleSummary, seen: Option<RuleActivity>| RuleTraffic {
            would_refuse: would_refuse.remove(rule.id.as_str()).unwrap_or_default(),
            counts: seen.as_ref().map(|seen| seen.counts).unwrap_or_default(),
            steps: seen.map(|seen| seen.steps.to_vec()).unwrap_or_default(),
            rule,
        };
        let mut rules: Vec<_> =
            domain.rules().map(|rule| traffic(RuleSummary::new(rule), active.remove(&rule.id))).collect();
        // Descriptors' own limits, and rules that were just removed or that only other replicas have.
        rules
            .extend(active.into_iter().map(|(id, seen)| traffic(RuleSummary { id, ..Default::default() }, Some(seen))));

        TopReport {
            domain: domain.name.clone(),
            window_seconds: STEP.as_secs() * STEPS as u64,
            step_seconds: STEP.as_secs(),
            replicas: spread,
            hottest: first(|counts| counts.requests),
            most_refused: first(|counts| counts.refused + counts.shadow_refused),
            rules,
        }
    }
}
