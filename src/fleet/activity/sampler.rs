//! One core's samples. A call that is not sampled costs one random number.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use rand::Rng;
use rand::rngs::SmallRng;

use super::tally::Tally;
use super::{BucketActivity, Counts};
use crate::fleet::shortened;
use crate::limiter::{Answer, BucketOutcome, BucketReport, Observer, Request};
use crate::rules::{Domain, RuleSet};

/// Up to this many buckets a second in a lane, every call is counted.
pub(super) const EXACT: u64 = 8192;
/// Above that, a lane samples between half of this and this many buckets a second.
const SAMPLED: u64 = 2048;
/// In a surge, the odds halve each time that this many more buckets have been sampled.
const SURGE: u64 = 512;
const MAX_WEIGHT: u64 = 1 << 24;
const MAX_VALUE_CHARS: usize = 80;
const MAX_DESCRIPTOR_CHARS: usize = 240;

/// Refusals have a lane of their own, so that a few among many admissions are still counted exactly.
const LANES: usize = 2;

#[derive(Default)]
pub(super) struct Core {
    /// A call is sampled if a random number has none of these bits, and then stands for `mask + 1` calls.
    masks: [AtomicU32; LANES],
    /// Taken by this core for a sample, and by the control thread about once a second.
    samples: Mutex<Samples>,
}

#[derive(Default)]
struct Samples {
    domains: HashMap<String, Tally>,
    lanes: [Load; LANES],
}

/// The buckets of this second.
#[derive(Clone, Copy, Default)]
struct Load {
    sampled: u64,
    estimated: u64,
}

impl Core {
    pub fn take(&self) -> HashMap<String, Tally> {
        std::mem::take(&mut self.samples.lock().domains)
    }

    /// Sets the odds for the next second from the traffic of the last.
    pub fn adapt(&self) {
        let lanes = std::mem::take(&mut self.samples.lock().lanes);
        for (lane, load) in lanes.into_iter().enumerate() {
            let weight = if load.estimated <= EXACT { 1 } else { load.estimated.div_ceil(SAMPLED).next_power_of_two() };
            self.set_weight(lane, weight);
        }
    }

    fn set_weight(&self, lane: usize, weight: u64) {
        self.masks[lane].store(weight.min(MAX_WEIGHT) as u32 - 1, Relaxed);
    }

    #[cold]
    fn record(&self, lane: usize, weight: u64, request: &Request<'_>, answer: &Answer<'_>) {
        let Some(domain) = answer.domain.filter(|_| !answer.repeated) else { return };
        let mut samples = self.samples.lock();
        let tally = samples.domains.entry_ref(domain.name.as_str()).or_default();
        for bucket in answer.buckets.iter().filter(|bucket| bucket.cost >= 0) {
            let counts = counts(bucket.outcome, weight);
            *tally.rules.entry_ref(bucket.rule.id.as_str()).or_default() += counts;
            if let Some(seen) = tally.buckets.get_mut(&bucket.key) {
                seen.counts += counts;
            } else {
                let descriptor = describe(domain, request, bucket);
                tally
                    .buckets
                    .insert(bucket.key.detached(), BucketActivity { rule: bucket.rule.id.clone(), descriptor, counts });
            }
        }

        // This also bounds the tally: the odds fall until nothing more is sampled.
        let (load, buckets) = (&mut samples.lanes[lane], answer.buckets.len().max(1) as u64);
        let surges = |sampled: u64| sampled.saturating_sub(EXACT).div_ceil(SURGE);
        let halvings = surges(load.sampled + buckets) - surges(load.sampled);
        load.sampled += buckets;
        load.estimated += buckets * weight;
        if halvings > 0 {
            self.set_weight(lane, weight << halvings.min(8));
        }
    }
}

pub(super) struct Sampler {
    pub core: Arc<Core>,
    pub random: RefCell<SmallRng>,
}

impl Observer for Sampler {
    fn decided(&self, _rules: &Arc<RuleSet>, request: &Request<'_>, answer: &Answer<'_>, _elapsed: Duration) {
        let lane = usize::from(answer.refusal.is_some());
        let mask = self.core.masks[lane].load(Relaxed);
        if self.random.borrow_mut().next_u32() & mask == 0 {
            self.core.record(lane, u64::from(mask) + 1, request, answer);
        }
    }
}

fn counts(outcome: BucketOutcome, weight: u64) -> Counts {
    let passed = Counts { requests: weight, ..Counts::default() };
    match outcome {
        BucketOutcome::Allowed | BucketOutcome::FailureAllowed | BucketOutcome::Error => passed,
        BucketOutcome::Denied | BucketOutcome::FailureDenied => Counts { refused: weight, ..passed },
        BucketOutcome::ShadowDenied => Counts { shadow_refused: weight, ..passed },
    }
}

/// The entries that lead to the bucket, as `inspect` takes them.
fn describe(domain: &Domain, request: &Request<'_>, bucket: &BucketReport<'_>) -> String {
    let Some(descriptor) = request.descriptors.get(bucket.descriptor) else { return String::new() };
    let depth = if std::ptr::eq(bucket.rule, &domain.override_rule) { usize::MAX } else { bucket.rule.depth() };
    let mut text = String::with_capacity(48);
    for &entry in descriptor.entries.iter().take(depth) {
        if text.len() > MAX_DESCRIPTOR_CHARS {
            text.push_str(" …");
            break;
        }
        if !text.is_empty() {
            text.push(' ');
        }
        text.push_str(&shortened(&String::from_utf8_lossy(entry.key), MAX_VALUE_CHARS));
        text.push('=');
        text.push_str(&shortened(&domain.shown(entry), MAX_VALUE_CHARS));
    }
    text
}
