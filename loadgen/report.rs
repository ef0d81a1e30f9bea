//! Counts the results and latencies of a run.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;

/// Says why a call got no decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum CallError {
    #[error("gRPC status {:?}", tonic::Code::from(i32::from(*.0)))]
    Grpc(u8),
    #[error("HTTP status {0}")]
    Http(u16),
    #[error("unreadable answer")]
    Unreadable,
    #[error("reset by the server")]
    Reset,
    #[error("connection lost")]
    ConnectionLost,
    #[error("no answer")]
    NoAnswer,
    #[error("no room to send")]
    NotSent,
}

/// The totals of a run, or of a run so far.
#[derive(Clone, Debug)]
pub struct Report {
    pub elapsed: Duration,
    pub allowed: u64,
    pub refused: u64,
    /// How many of the allowed and refused calls took longer than the timeout.
    pub late: u64,
    pub failures: BTreeMap<CallError, u64>,
    /// Whether the first gRPC answer named no limit, as when the domain or the descriptors match no rule.
    pub unlimited: bool,
    /// The latencies of the allowed and refused calls, in microseconds.
    latency: Histogram<u64>,
}

/// A [`Report`] as `--json` prints it.
#[derive(serde::Serialize)]
pub struct Summary {
    pub seconds: f64,
    pub calls: u64,
    pub calls_per_second: f64,
    pub allowed: u64,
    pub refused: u64,
    pub late: u64,
    pub errors: u64,
    pub errors_by_cause: BTreeMap<String, u64>,
    pub latency_us: BTreeMap<&'static str, u128>,
}

impl Default for Report {
    fn default() -> Report {
        Report {
            elapsed: Duration::ZERO,
            allowed: 0,
            refused: 0,
            late: 0,
            failures: BTreeMap::new(),
            unlimited: false,
            latency: Histogram::new_with_max(1 << 40, 3).expect("the bounds are valid"),
        }
    }
}

impl Report {
    pub const PERCENTILES: [(&str, f64); 5] =
        [("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("p99.9", 99.9), ("max", 100.0)];

    pub(super) fn record_latency(&mut self, latency: Duration, timeout: Duration) {
        self.late += u64::from(latency > timeout);
        self.latency.saturating_record(latency.as_micros() as u64);
    }

    pub(super) fn record_failures(&mut self, failure: CallError, count: u64) {
        *self.failures.entry(failure).or_default() += count;
    }

    pub fn answered(&self) -> u64 {
        self.allowed + self.refused
    }

    pub fn errors(&self) -> u64 {
        self.failures.values().sum()
    }

    pub fn calls(&self) -> u64 {
        self.answered() + self.errors()
    }

    /// Returns decisions a second. Calls that failed do not count.
    pub fn throughput(&self) -> f64 {
        self.answered() as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    pub fn latency(&self, percentile: f64) -> Duration {
        Duration::from_micros(self.latency.value_at_percentile(percentile))
    }

    pub fn summary(&self) -> Summary {
        Summary {
            seconds: self.elapsed.as_secs_f64(),
            calls: self.calls(),
            calls_per_second: self.throughput().round(),
            allowed: self.allowed,
            refused: self.refused,
            late: self.late,
            errors: self.errors(),
            errors_by_cause: self.failures.iter().map(|(failure, count)| (failure.to_string(), *count)).collect(),
            latency_us: Self::PERCENTILES.map(|(name, percentile)| (name, self.latency(percentile).as_micros())).into(),
        }
    }
}
