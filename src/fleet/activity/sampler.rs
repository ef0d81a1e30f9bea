//! Samples one worker thread's calls, at a rate that falls as traffic rises. A skipped call costs one random number.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use rand::Rng;
use rand::rngs::SmallRng;

use super::counts::DomainCounts;
use super::{BucketActivity, RequestCounts};
use crate::fleet::truncate;
use crate::limiter::{Answer, BucketOutcome, BucketReport, Observer, Request};
use crate::rules::{Domain, RuleSet};

/// Up to this many bucket checks a second in a class, every call is counted.
pub(super) const MAX_UNSAMPLED: u64 = 8192;
/// Above that, the rate is set so that a class samples at most this many checks a second, and at least half as many.
const TARGET_SAMPLES: u64 = 2048;
/// In a sudden surge, the sampling rate halves each time that this many more checks have been sampled.
const HALVING_INTERVAL: u64 = 512;
const MAX_WEIGHT: u64 = 1 << 24;
const MAX_VALUE_CHARS: usize = 80;
const MAX_DESCRIPTOR_CHARS: usize = 240;

/// Allowed and refused calls are sampled as separate classes, so that rare refusals are still counted exactly.
const CLASSES: usize = 2;

/// One worker thread's samples and sampling rates, which it shares with the control thread.
#[derive(Default)]
pub(super) struct WorkerSamples {
    /// A call is sampled if a random number has none of these bits, and then stands for `mask + 1` calls.
    masks: [AtomicU32; CLASSES],
    /// Locked by the worker for each sample, and by the control thread about once a second.
    samples: Mutex<Samples>,
}

#[derive(Default)]
struct Samples {
    domains: HashMap<String, DomainCounts>,
    volumes: [SampleVolume; CLASSES],
}

/// The bucket checks of one class in the current second.
#[derive(Clone, Copy, Default)]
struct SampleVolume {
    sampled: u64,
    estimated: u64,
}

impl WorkerSamples {
    pub fn take(&self) -> HashMap<String, DomainCounts> {
        std::mem::take(&mut self.samples.lock().domains)
    }

    /// Sets the sampling rates for the next second from the traffic of the last.
    pub fn adjust_rates(&self) {
        let volumes = std::mem::take(&mut self.samples.lock().volumes);
        for (class, volume) in volumes.into_iter().enumerate() {
            let weight = if volume.estimated <= MAX_UNSAMPLED {
                1
            } else {
                volume.estimated.div_ceil(TARGET_SAMPLES).next_power_of_two()
            };
            self.set_weight(class, weight);
        }
    }

    fn set_weight(&self, class: usize, weight: u64) {
        self.masks[class].store(weight.min(MAX_WEIGHT) as u32 - 1, Relaxed);
    }

    #[cold]
    fn record(&self, class: usize, weight: u64, request: &Request<'_>, answer: &Answer<'_>) {
        let Some(domain) = answer.domain.filter(|_| !answer.repeated) else { return };
        let mut samples = self.samples.lock();
        let totals = samples.domains.entry_ref(domain.name.as_str()).or_default();
        for bucket in answer.buckets.iter().filter(|bucket| bucket.cost >= 0) {
            let counts = counts(bucket.outcome, weight);
            *totals.rules.entry_ref(bucket.rule.id.as_str()).or_default() += counts;
            if let Some(seen) = totals.buckets.get_mut(&bucket.key) {
                seen.counts += counts;
            } else {
                let descriptor = describe(domain, request, bucket);
                totals
                    .buckets
                    .insert(bucket.key.detached(), BucketActivity { rule: bucket.rule.id.clone(), descriptor, counts });
            }
        }

        // Halving the rate in a surge also bounds the memory that one second of samples can take.
        let (volume, buckets) = (&mut samples.volumes[class], answer.buckets.len().max(1) as u64);
        let surges = |sampled: u64| sampled.saturating_sub(MAX_UNSAMPLED).div_ceil(HALVING_INTERVAL);
        let halvings = surges(volume.sampled + buckets) - surges(volume.sampled);
        volume.sampled += buckets;
        volume.estimated += buckets * weight;
        if halvings > 0 {
            self.set_weight(class, weight << halvings.min(8));
        }
    }
}

/// The observer that picks which calls to record.
pub(super) struct Sampler {
    pub worker: Arc<WorkerSamples>,
    pub random: RefCell<SmallRng>,
}

impl Observer for Sampler {
    fn decided(&self, _rules: &Arc<RuleSet>, request: &Request<'_>, answer: &Answer<'_>, _elapsed: Duration) {
        let class = usize::from(answer.refusal.is_some());
        let mask = self.worker.masks[class].load(Relaxed);
        if self.random.borrow_mut().next_u32() & mask == 0 {
            self.worker.record(class, u64::from(mask) + 1, request, answer);
        }
    }
}

fn counts(outcome: BucketOutcome, weight: u64) -> RequestCounts {
    let passed = RequestCounts { requests: weight, ..RequestCounts::default() };
    match outcome {
        BucketOutcome::Allowed | BucketOutcome::FailureAllowed | BucketOutcome::Error => passed,
        BucketOutcome::Denied | BucketOutcome::FailureDenied => RequestCounts { refused: weight, ..passed },
        BucketOutcome::ShadowDenied => RequestCounts { shadow_refused: weight, ..passed },
    }
}

/// Formats the entries that lead to the bucket as `key=value` pairs, the form that `inspect` takes.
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
        text.push_str(&truncate(&String::from_utf8_lossy(entry.key), MAX_VALUE_CHARS));
        text.push('=');
        text.push_str(&truncate(&domain.shown(entry), MAX_VALUE_CHARS));
    }
    text
}
