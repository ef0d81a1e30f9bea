//! Derives envoyproxy/ratelimit's stats from our counters, so that its dashboards and alerts keep working.

mod mapper_file;
mod mogrifier;
mod prometheus;
mod statsd;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use ::prometheus::proto::{Histogram, Metric, MetricFamily};
use regex::{Captures, Regex};

pub use self::prometheus::PrometheusMapper;
pub use self::statsd::Statsd;
use super::counts::{Counts, RowKey};
use super::histograms::DECISION_DURATION;
use super::hits;
use crate::limiter::BucketOutcome;

const RULE_PREFIX: &str = "ratelimit.service.rate_limit.";
const ERROR_PREFIX: &str = "ratelimit.service.call.should_rate_limit.";
const TOTAL_REQUESTS: &str = "ratelimit_server.ShouldRateLimit.total_requests";
const RESPONSE_TIME: &str = "ratelimit_server.ShouldRateLimit.response_time";

/// Where a total is counted: the name of a field of [`Counts`], and the row if it is a table.
type Origin = (&'static str, Option<Arc<RowKey>>);

/// Turns running totals into increases. Several rows can feed one stat, and their sum would fall when one is removed.
struct StatDeltas {
    counts: Arc<Counts>,
    previous: HashMap<(String, Origin), u64>,
}

impl StatDeltas {
    fn new(counts: &Arc<Counts>) -> StatDeltas {
        StatDeltas { counts: counts.clone(), previous: HashMap::new() }
    }

    /// Returns each stat that is above zero, with its increase since the last call.
    fn advance(&mut self) -> BTreeMap<String, u64> {
        let previous = std::mem::take(&mut self.previous);
        let mut increases = BTreeMap::new();
        each_total(&self.counts, |stat, origin, total| {
            if total > 0 {
                let key = (stat.to_owned(), origin.clone());
                let increase = previous.get(&key).and_then(|previous| total.checked_sub(*previous)).unwrap_or(total);
                *increases.entry(stat.to_owned()).or_default() += increase;
                self.previous.insert(key, total);
            }
        });
        increases
    }
}

/// Reports each running total, with the name of the stat that it counts towards.
fn each_total(counts: &Counts, mut report: impl FnMut(&str, &Origin, u64)) {
    counts.prune(Instant::now());
    for (name, table) in [("rules", &counts.rules), ("values", &counts.values)] {
        for row in table.rows_and_overflow() {
            let path = sanitize(&format!("{}.{}", row.key.domain, row.key.path));
            let origin = (name, Some(row.key.clone()));
            for (index, kind) in hits::KINDS.into_iter().enumerate() {
                report(&format!("{RULE_PREFIX}{path}.{kind}"), &origin, row.counters.sum(|it| &it.hits[index]));
            }
        }
    }
    for row in counts.domains.rows_and_overflow() {
        let origin = ("domains", Some(row.key.clone()));
        let errors = row.counters.sum(|it| &it.requests[BucketOutcome::Error as usize]);
        report(TOTAL_REQUESTS, &origin, row.counters.sum_all(|it| &it.requests));
        report(&format!("{ERROR_PREFIX}redis_error"), &origin, errors);
        report("ratelimit.service.global_shadow_mode", &origin, row.counters.sum(|it| &it.shadow_mode));
    }
    let origin = ("replica", None);
    let (rejected, unknown) = (counts.replica.sum_all(|it| &it.rejected), counts.replica.sum(|it| &it.unknown_domain));
    report(TOTAL_REQUESTS, &origin, rejected + unknown);
    report(&format!("{ERROR_PREFIX}service_error"), &origin, rejected);
    report(&format!("{RULE_PREFIX}unknown.domain_not_found"), &origin, unknown);
    let reloads = counts.live.report();
    report("ratelimit.service.config_load_success", &origin, reloads.successes);
    report("ratelimit.service.config_load_error", &origin, reloads.failures);
}

fn response_times(families: &[MetricFamily]) -> Option<&Histogram> {
    let family = families.iter().find(|family| family.name() == DECISION_DURATION)?;
    family.get_metric().first().map(Metric::get_histogram)
}

/// Replaces what would end a statsd name or line, and the dots of IPv4 addresses, which would split a level.
fn sanitize(text: &str) -> String {
    static UNSAFE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[:|[:cntrl:]]|[0-9]{1,3}(\.[0-9]{1,3}){3}").expect("the pattern is valid"));
    UNSAFE.replace_all(text, |found: &Captures| found[0].replace(|c: char| !c.is_ascii_digit(), "_")).into_owned()
}
