//! The histograms. Each of their series has a lock, so those on the request path have a series for each thread.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::metrics::{BoundHistogram, Histogram, MeterProvider};
use opentelemetry_sdk::metrics::SdkMeterProvider;

use super::instruments::{SCOPE, tier_name};
use crate::limiter::LeaseTier;
use crate::store::ScriptObserver;

pub const DECISION_DURATION: &str = "tidegate_decision_duration_seconds";
pub const THREAD_LABEL: &str = "thread";

/// Envoy gives up at 20 ms by default, and `STORE_TIMEOUT` at 100.
const CALL_SECONDS: &[f64] = &[0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.002_5, 0.005, 0.01, 0.02, 0.05, 0.1, 1.0];
/// A region's renewal may cross an ocean.
const RENEWAL_SECONDS: &[f64] = &[0.000_25, 0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0];
const BATCH_SIZES: &[f64] = &[1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 128.0];

/// One histogram, registered once with each meter provider.
type Instances = Vec<Histogram<f64>>;

/// The histograms that all threads share.
pub struct Histograms {
    decision: Instances,
    script: Instances,
    batch: Instances,
    renewal: Instances,
}

impl Histograms {
    pub fn new(providers: &[&SdkMeterProvider]) -> Histograms {
        let define = |name: &'static str, unit: &'static str, bounds: &[f64], help: &'static str| -> Instances {
            let build = |provider: &SdkMeterProvider| {
                let meter = provider.meter(SCOPE);
                meter.f64_histogram(name).with_unit(unit).with_description(help).with_boundaries(bounds.into()).build()
            };
            providers.iter().copied().map(build).collect()
        };
        Histograms {
            decision: define(DECISION_DURATION, "s", CALL_SECONDS, "Time from a call's arrival to its answer"),
            script: define("tidegate_script_duration_seconds", "s", CALL_SECONDS, "Round trip of a script to Redis"),
            batch: define("tidegate_script_batch_size", "{decision}", BATCH_SIZES, "Decisions in one script"),
            renewal: define("tidegate_lease_renewal_duration_seconds", "s", RENEWAL_SECONDS, "Time to renew a lease"),
        }
    }

    pub fn for_thread(&self, thread: usize) -> ThreadHistograms {
        ThreadHistograms { decision: ThreadSeries::new(&self.decision, thread), renewal: self.renewal.clone() }
    }

    pub fn script_observer(&self, thread: usize) -> ScriptObserver {
        let (script, batch) = (ThreadSeries::new(&self.script, thread), ThreadSeries::new(&self.batch, thread));
        Rc::new(move |elapsed, decisions| {
            script.record(elapsed.as_secs_f64());
            batch.record(decisions as f64);
        })
    }
}

/// One thread's handles for recording decision and lease renewal times.
pub struct ThreadHistograms {
    decision: ThreadSeries,
    renewal: Instances,
}

impl ThreadHistograms {
    #[inline]
    pub fn decided(&self, elapsed: Duration) {
        self.decision.record(elapsed.as_secs_f64());
    }

    pub fn lease_renewed(&self, tier: LeaseTier, elapsed: Duration) {
        for histogram in &self.renewal {
            histogram.record(elapsed.as_secs_f64(), &[KeyValue::new("tier", tier_name(tier))]);
        }
    }
}

/// One thread's series of a histogram. It is bound at first use, because a bound series is exported even when empty.
struct ThreadSeries {
    instances: Instances,
    thread: [KeyValue; 1],
    bound: OnceCell<Vec<BoundHistogram<f64>>>,
}

impl ThreadSeries {
    fn new(instances: &Instances, thread: usize) -> ThreadSeries {
        let thread = [KeyValue::new(THREAD_LABEL, thread as i64)];
        ThreadSeries { instances: instances.clone(), thread, bound: OnceCell::new() }
    }

    #[inline]
    fn record(&self, value: f64) {
        for bound in self.bound.get_or_init(|| self.instances.iter().map(|it| it.bind(&self.thread)).collect()) {
            bound.record(value);
        }
    }
}
