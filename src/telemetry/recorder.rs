//! Counts one core's answers. It runs for every call.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use super::TelemetrySettings;
use super::counts::{Shard, ThreadCounts, slot};
use super::histograms::ThreadHistograms;
use super::hits::{self, Usage};
use crate::limiter::{Answer, BucketOutcome, BucketReport, LeaseTier, Observer, Reason, Rejection, Request, Verdict};
use crate::rules::{Domain, Mode, RuleSet};

pub struct Recorder {
    counts: RefCell<ThreadCounts>,
    histograms: ThreadHistograms,
    near_limit_ratio: f32,
    counts_hits: bool,
}

impl Observer for Recorder {
    fn decided(&self, rules: &Arc<RuleSet>, request: &Request<'_>, answer: &Answer<'_>, elapsed: Duration) {
        self.histograms.decided(elapsed);
        let counts = &mut *self.counts.borrow_mut();
        let Some(domain) = answer.domain else { return counts.replica.add(slot::UNKNOWN_DOMAIN, 1) };
        counts.follow(rules);
        count_request(counts.domain(domain), domain, request, answer);
        if answer.repeated {
            return;
        }
        let mut failures_counted = 0_u64;
        for bucket in &answer.buckets {
            self.count_bucket(counts, domain, request, bucket, answer.mode);
            if let Some((fault, policy)) = bucket.failure {
                let slot = slot::failure(fault, policy);
                counts.replica.add(slot, u64::from(failures_counted & (1 << slot) == 0));
                failures_counted |= 1 << slot;
            }
        }
    }

    fn rejected(&self, cause: Rejection) {
        self.counts.borrow().replica.add(slot::REJECTED + cause as usize, 1);
    }

    fn lease_renewed(&self, tier: LeaseTier, elapsed: Duration) {
        self.histograms.lease_renewed(tier, elapsed);
    }
}

impl Recorder {
    pub fn new(settings: &TelemetrySettings, counts: ThreadCounts, histograms: ThreadHistograms) -> Recorder {
        Recorder {
            counts: RefCell::new(counts),
            histograms,
            near_limit_ratio: settings.near_limit_ratio as f32,
            counts_hits: settings.counts_hits(),
        }
    }

    #[inline]
    fn count_bucket(
        &self,
        counts: &mut ThreadCounts,
        domain: &Domain,
        request: &Request<'_>,
        bucket: &BucketReport<'_>,
        mode: Mode,
    ) {
        let (rule, outcome, capacity) = (bucket.rule, bucket.outcome, bucket.limit.capacity());
        let threshold = hits::near_threshold(capacity, self.near_limit_ratio);
        let usage = Usage { cost: bucket.cost.max(0) as u64, used: bucket.used, capacity, threshold };

        let mut value_row = None;
        if let Some(levels) = rule.detailed_stat_path(&request.descriptors[bucket.descriptor].entries) {
            match counts.value(domain, rule, &levels) {
                Ok(row) => value_row.insert(row).add(outcome as usize, 1),
                Err(overflow) => overflow.add(outcome as usize, 1),
            }
        }

        let rule_row = counts.rule(domain, rule);
        rule_row.add(outcome as usize, 1);
        if usage.used > threshold && usage.cost > 0 && outcome == BucketOutcome::Allowed {
            rule_row.add(slot::NEAR_LIMIT, 1);
        }
        if self.counts_hits {
            let shadow_rule = outcome == BucketOutcome::ShadowDenied && (rule.shadow || mode != Mode::Shadow);
            let row = value_row.as_deref().unwrap_or(rule_row);
            for (kind, count) in hits::split(&usage, outcome, shadow_rule).into_iter().enumerate() {
                row.add(slot::HITS + kind, count);
            }
        }
    }
}

#[inline]
fn count_request(row: &Shard, domain: &Domain, request: &Request<'_>, answer: &Answer<'_>) {
    row.add(request_outcome(answer) as usize, 1);
    if answer.repeated {
        row.add(slot::REPEATED, 1);
    }
    if answer.buckets.is_empty() && answer.mode != Mode::Off && !answer.statuses.iter().any(|status| status.matched) {
        row.add(slot::UNMATCHED, 1);
    }
    if request.rule_version.is_some_and(|version| version > domain.version) {
        row.add(slot::LAGGING, 1);
    }
    if answer.mode == Mode::Shadow && answer.refusal.is_some_and(|refusal| !refusal.rule.shadow) {
        row.add(slot::SHADOW_MODE, 1);
    }
}

/// What became of a whole call, in the words that are used for one bucket.
#[inline]
pub fn request_outcome(answer: &Answer<'_>) -> BucketOutcome {
    let any = |outcome| answer.buckets.iter().any(|bucket| bucket.outcome == outcome);
    match (answer.verdict, &answer.refusal) {
        (Verdict::Unavailable(_), _) => BucketOutcome::Error,
        (Verdict::Refused, Some(refusal)) if refusal.reason == Reason::StoreUnavailable => BucketOutcome::FailureDenied,
        (Verdict::Refused, _) if any(BucketOutcome::FailureDenied) && !any(BucketOutcome::Denied) => {
            BucketOutcome::FailureDenied
        }
        (Verdict::Refused, _) => BucketOutcome::Denied,
        (Verdict::Allowed, Some(_)) => BucketOutcome::ShadowDenied,
        (Verdict::Allowed, None) if any(BucketOutcome::FailureAllowed) => BucketOutcome::FailureAllowed,
        (Verdict::Allowed, None) => BucketOutcome::Allowed,
    }
}
