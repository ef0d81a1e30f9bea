//! Every counter and gauge: its name, its meaning, and where its value is read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Instant, UNIX_EPOCH};

use opentelemetry::KeyValue;
use opentelemetry::metrics::{AsyncInstrument, MeterProvider};
use opentelemetry_sdk::metrics::{MeterProviderBuilder, SdkMeterProvider, Stream};

use super::counts::{Counts, MAX_DOMAINS, Name, POLICIES, Table, slot};
use super::hits;
use crate::fleet::Fleet;
use crate::limiter::{BucketOutcome, Engine, LeaseTier, Rejection};
use crate::rules::{Domain, Mode};
use crate::store::StoreError;
use crate::store::redis::{NodeReport, Redis};

pub const SCOPE: &str = "tidegate";

/// Enough for the series of a Redis deployment's nodes, and of any fixed set of labels.
const FEW_SERIES: usize = 1000;

pub struct Sources {
    pub counts: Arc<Counts>,
    pub engine: Arc<Engine>,
    pub fleet: Fleet,
}

#[derive(Clone, Copy)]
enum Kind {
    Counter,
    Gauge,
}

type Out<'a> = &'a dyn AsyncInstrument<u64>;
type Read = Box<dyn Fn(&Sources, Out<'_>) + Send + Sync>;

struct Instrument {
    kind: Kind,
    /// Without the `_total` that Prometheus adds to a counter.
    name: String,
    help: &'static str,
    /// The most series that it can have. The SDK sets memory aside for them, and garbles any more.
    series: usize,
    read: Read,
}

/// Builds a provider with every counter and gauge.
pub fn install(builder: MeterProviderBuilder, sources: &Arc<Sources>) -> SdkMeterProvider {
    let mut all = Vec::from_iter(calls().into_iter().chain(decisions(&sources.counts)).chain(rules()).chain(stores()));
    all.extend(redis("redis", sources.engine.stores().redis()));
    all.extend(redis("global_redis", sources.engine.stores().global_redis()));

    let bounds: HashMap<_, _> = all.iter().map(|it| (it.name.clone(), it.series)).collect();
    let provider = builder
        .with_view(move |it| Stream::builder().with_cardinality_limit(*bounds.get(it.name())?).build().ok())
        .build();
    let meter = provider.meter(SCOPE);
    for Instrument { kind, name, help, read, .. } in all {
        let sources = sources.clone();
        let read = move |out: Out<'_>| read(&sources, out);
        match kind {
            Kind::Counter => _ = meter.u64_observable_counter(name).with_description(help).with_callback(read).build(),
            Kind::Gauge => _ = meter.u64_observable_gauge(name).with_description(help).with_callback(read).build(),
        }
    }
    provider
}

pub fn tier_name(tier: LeaseTier) -> &'static str {
    match tier {
        LeaseTier::Replica => "replica",
        LeaseTier::Region => "region",
    }
}

fn calls() -> Vec<Instrument> {
    let by_domain = |name, slot: usize, help| {
        counter(name, help, move |s, out| rows(s, &s.counts.domains, out, domain_labels, &[(slot, None)]))
            .up_to(MAX_DOMAINS + 1)
    };
    vec![
        counter("requests", "Calls answered", |s, out| rows(s, &s.counts.domains, out, domain_labels, &outcomes()))
            .up_to((MAX_DOMAINS + 1) * BucketOutcome::ALL.len()),
        by_domain("unmatched_requests", slot::UNMATCHED, "Calls that matched no rule"),
        by_domain("repeated_requests", slot::REPEATED, "Calls given the first answer to their request_id"),
        by_domain("lagging_requests", slot::LAGGING, "Calls whose rule_version is ahead of this replica's"),
        by_domain("shadow_mode_requests", slot::SHADOW_MODE, "Calls that passed only as the domain is in shadow mode"),
        counter("unknown_domain_requests", "Calls for a domain that has no rules", |s, out| {
            out.observe(s.counts.replica.totals()[slot::UNKNOWN_DOMAIN], &[]);
        }),
        counter("invalid_requests", "Calls rejected or shed without a decision", |s, out| {
            let totals = s.counts.replica.totals();
            for cause in Rejection::ALL {
                out.observe(totals[slot::REJECTED + cause as usize], &[KeyValue::new("cause", cause.name())]);
            }
        }),
        counter("store_failures", "Calls answered by a failure policy", |s, out| {
            if s.engine.stores().redis().is_none() && s.engine.stores().global_redis().is_none() {
                return;
            }
            // Zeros too, or the first failures would not show as an increase.
            let totals = s.counts.replica.totals();
            for fault in StoreError::ALL {
                for policy in POLICIES {
                    let labels = [KeyValue::new("cause", fault.name()), KeyValue::new("policy", policy.to_string())];
                    out.observe(totals[slot::failure(fault, policy)], &labels);
                }
            }
        }),
    ]
}

fn decisions(counts: &Counts) -> Vec<Instrument> {
    let (rules, values) = (counts.rules.bound + 1, counts.values.bound + 1);
    vec![
        counter("decisions", "Answers of buckets", |s, out| rows(s, &s.counts.rules, out, rule_labels, &outcomes()))
            .up_to(rules * BucketOutcome::ALL.len()),
        counter("near_limit_decisions", "Allowed decisions that left a bucket near its limit", |s, out| {
            rows(s, &s.counts.rules, out, rule_labels, &[(slot::NEAR_LIMIT, None)]);
        })
        .up_to(rules),
        counter("detailed_decisions", "Answers of buckets by request value, where a rule asks for it", |s, out| {
            rows(s, &s.counts.values, out, path_labels, &outcomes());
        })
        .up_to(values * BucketOutcome::ALL.len()),
        counter("hits", "Hits as envoyproxy/ratelimit counts them", |s, out| {
            let kinds = (slot::HITS..).zip(hits::KINDS.map(|kind| Some(KeyValue::new("kind", kind))));
            let kinds: Vec<_> = kinds.collect();
            // A value's path can equal its rule's, and their counts must then not overwrite each other.
            rows(s, &s.counts.rules, out, path_labels, &kinds);
            let detailed = |name: &Name| [path_labels(name), vec![KeyValue::new("detailed", true)]].concat();
            rows(s, &s.counts.values, out, detailed, &kinds);
        })
        .up_to((rules + values) * hits::KINDS.len()),
    ]
}

fn rules() -> Vec<Instrument> {
    let by_domain = |name, help, value: fn(&Sources, &Domain) -> u64| {
        gauge(name, help, move |s, out| domains(s, |domain, label| out.observe(value(s, domain), &[label])))
    };
    vec![
        counter("rule_reloads", "Loads of the rule files, the first included", |s, out| {
            let report = s.engine.rules().report();
            out.observe(report.successes, &[KeyValue::new("result", "success")]);
            out.observe(report.failures, &[KeyValue::new("result", "failure")]);
        }),
        gauge("rule_files_broken", "1 while the rule files on disk do not load", |s, out| {
            out.observe(s.engine.rules().report().error.is_some().into(), &[]);
        }),
        gauge("rules_loaded_timestamp_seconds", "When the rules in force were loaded", |s, out| {
            if let Some(Ok(time)) = s.engine.rules().report().loaded_at.map(|time| time.duration_since(UNIX_EPOCH)) {
                out.observe(time.as_secs(), &[]);
            }
        }),
        by_domain("rule_version", "The version of the rules in force", |_, domain| domain.version),
        by_domain("rule_version_lag", "How far the newest replica's rule version is ahead", |s, domain| {
            s.fleet.newest_version(&domain.name).saturating_sub(domain.version)
        }),
        by_domain("replicas", "Replicas that serve the domain", |s, domain| {
            s.engine.controls().replicas(&domain.name).into()
        }),
        by_domain("regions", "Regions that share the domain's global budgets", |s, domain| {
            s.engine.controls().regions(&domain.name).into()
        }),
        gauge("kill_switch", "1 while the kill switch holds the domain in this mode", |s, out| {
            domains(s, |domain, label| {
                let switch = s.engine.controls().switch(&domain.name);
                for (mode, name) in [(Mode::Shadow, "shadow"), (Mode::Off, "off")] {
                    out.observe((switch == Some(mode)).into(), &[label.clone(), KeyValue::new("mode", name)]);
                }
            });
        })
        .up_to(2 * MAX_DOMAINS),
        gauge("build_info", "Always 1", |_, out| {
            out.observe(1, &[KeyValue::new("version", env!("CARGO_PKG_VERSION"))]);
        }),
    ]
}

fn stores() -> Vec<Instrument> {
    vec![
        gauge("memory_buckets", "Buckets in the embedded store", |s, out| {
            out.observe(s.engine.stores().memory().stats().buckets, &[]);
        }),
        counter("memory_evictions", "Buckets dropped in use because the embedded store was full", |s, out| {
            out.observe(s.engine.stores().memory().stats().evicted, &[]);
        }),
        counter("lease_tokens", "Tokens leased, and what became of them", |s, out| {
            for tier in [LeaseTier::Replica, LeaseTier::Region] {
                let it = s.engine.lease_stats(tier);
                let events = [("leased", it.leased), ("spent", it.spent), ("returned", it.returned), ("lost", it.lost)];
                for (event, tokens) in events {
                    out.observe(tokens, &[KeyValue::new("tier", tier_name(tier)), KeyValue::new("event", event)]);
                }
            }
        }),
    ]
}

fn redis(prefix: &str, redis: Option<&Redis>) -> Vec<Instrument> {
    let Some(redis) = redis else { return Vec::new() };
    let by_node = |kind, name, help, value: fn(&NodeReport) -> u64| {
        let redis = redis.clone();
        Instrument::new(kind, &format!("{prefix}_{name}"), help, move |_, out| {
            for node in redis.nodes() {
                out.observe(value(&node), &[KeyValue::new("node", node.address)]);
            }
        })
    };
    use Kind::{Counter, Gauge};
    vec![
        by_node(Counter, "decisions", "Decisions sent to the node", |node| node.decisions),
        by_node(Counter, "scripts", "Scripts sent to the node", |node| node.scripts),
        by_node(Gauge, "queued_decisions", "Decisions waiting to be sent to the node", |node| node.queued),
        by_node(Gauge, "breaker_open", "1 while the node's breaker is open", |node| node.breaker_open.into()),
        by_node(Counter, "damaged_keys", "Keys that held no readable bucket", |node| node.damaged_keys),
        by_node(Gauge, "evicting_policy", "1 if the node's maxmemory-policy evicts", |node| {
            node.evicting_policy.into()
        }),
        by_node(Counter, "evicted_keys", "Keys that the node has evicted", |node| node.evicted_keys),
    ]
}

impl Instrument {
    fn new(kind: Kind, name: &str, help: &'static str, read: impl Reader) -> Instrument {
        Instrument { kind, name: format!("tidegate_{name}"), help, series: FEW_SERIES, read: Box::new(read) }
    }

    fn up_to(self, series: usize) -> Instrument {
        Instrument { series, ..self }
    }
}

trait Reader: Fn(&Sources, Out<'_>) + Send + Sync + 'static {}

impl<F: Fn(&Sources, Out<'_>) + Send + Sync + 'static> Reader for F {}

fn counter(name: &str, help: &'static str, read: impl Reader) -> Instrument {
    Instrument::new(Kind::Counter, name, help, read)
}

fn gauge(name: &str, help: &'static str, read: impl Reader) -> Instrument {
    Instrument::new(Kind::Gauge, name, help, read)
}

/// Reports some slots of each row, each with the label that tells it from the others. Zeros are left out.
fn rows(
    sources: &Sources,
    table: &Table,
    out: Out<'_>,
    labels: impl Fn(&Name) -> Vec<KeyValue>,
    slots: &[(usize, Option<KeyValue>)],
) {
    sources.counts.prune(Instant::now());
    for row in table.rows_and_overflow() {
        let totals = row.tally.totals();
        for (slot, label) in slots.iter().filter(|(slot, _)| totals[*slot] > 0) {
            let mut labels = labels(&row.name);
            labels.extend(label.clone());
            out.observe(totals[*slot], &labels);
        }
    }
}

fn domains(sources: &Sources, report: impl Fn(&Domain, KeyValue)) {
    for domain in sources.engine.rules().current().domains().iter().take(MAX_DOMAINS) {
        report(domain, KeyValue::new("domain", domain.name.clone()));
    }
}

fn outcomes() -> [(usize, Option<KeyValue>); BucketOutcome::ALL.len()] {
    BucketOutcome::ALL.map(|outcome| (outcome as usize, Some(KeyValue::new("outcome", outcome.name()))))
}

fn domain_labels(name: &Name) -> Vec<KeyValue> {
    vec![KeyValue::new("domain", name.domain.clone())]
}

fn rule_labels(name: &Name) -> Vec<KeyValue> {
    [domain_labels(name), vec![KeyValue::new("rule", name.rule.clone())]].concat()
}

fn path_labels(name: &Name) -> Vec<KeyValue> {
    [rule_labels(name), vec![KeyValue::new("path", name.path.clone())]].concat()
}
