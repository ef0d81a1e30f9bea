//! envoyproxy/ratelimit's stats, derived from our own metrics so that its dashboards and alerts live on.

mod mogrifier;
mod prometheus;
mod statsd;

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use ::prometheus::proto::{Histogram, Metric, MetricFamily};
use regex::{Captures, Regex};

pub use self::prometheus::PrometheusNames;
pub use self::statsd::Statsd;
use super::histograms::DECISION_DURATION;
use super::registry::label;

const RULE_PREFIX: &str = "ratelimit.service.rate_limit.";
const ERROR_PREFIX: &str = "ratelimit.service.call.should_rate_limit.";
const TOTAL_REQUESTS: &str = "ratelimit_server.ShouldRateLimit.total_requests";
const RESPONSE_TIME: &str = "ratelimit_server.ShouldRateLimit.response_time";

/// Turns running totals into increases. Several series can feed one stat, and their sum would fall when one goes.
#[derive(Default)]
struct Ledger {
    totals: HashMap<Vec<String>, u64>,
}

impl Ledger {
    /// Each stat that has been above zero, with its increase since the last call.
    fn advance(&mut self, families: &[MetricFamily]) -> BTreeMap<String, u64> {
        let before = std::mem::take(&mut self.totals);
        let mut increases = BTreeMap::new();
        for (family, metric) in
            families.iter().flat_map(|family| family.get_metric().iter().map(move |it| (family, it)))
        {
            let (stats, total) = (stat_names(family.name(), metric), metric.get_counter().get_value() as u64);
            if stats.is_empty() || total == 0 {
                continue;
            }
            let labels = metric.get_label().iter().map(|label| label.value());
            let series: Vec<_> = labels.chain([family.name()]).map(str::to_owned).collect();
            let increase = before.get(&series).and_then(|before| total.checked_sub(*before)).unwrap_or(total);
            self.totals.insert(series, total);
            for stat in stats {
                *increases.entry(stat).or_default() += increase;
            }
        }
        increases
    }
}

/// The stats that one of our series counts towards.
fn stat_names(family: &str, metric: &Metric) -> Vec<String> {
    let label = |name| label(metric, name).unwrap_or_default();
    match family {
        "tidegate_hits_total" => {
            let path = sanitize(&format!("{}.{}", label("domain"), label("path")));
            vec![format!("{RULE_PREFIX}{path}.{}", label("kind"))]
        }
        "tidegate_requests_total" if label("outcome") == "error" => {
            vec![TOTAL_REQUESTS.into(), format!("{ERROR_PREFIX}redis_error")]
        }
        "tidegate_requests_total" => vec![TOTAL_REQUESTS.into()],
        "tidegate_invalid_requests_total" => vec![TOTAL_REQUESTS.into(), format!("{ERROR_PREFIX}service_error")],
        "tidegate_unknown_domain_requests_total" => {
            vec![TOTAL_REQUESTS.into(), format!("{RULE_PREFIX}unknown.domain_not_found")]
        }
        "tidegate_shadow_mode_requests_total" => vec!["ratelimit.service.global_shadow_mode".into()],
        "tidegate_rule_reloads_total" if label("result") == "success" => {
            vec!["ratelimit.service.config_load_success".into()]
        }
        "tidegate_rule_reloads_total" => vec!["ratelimit.service.config_load_error".into()],
        _ => Vec::new(),
    }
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
