//! Lists the scenarios of the faults and regions suites, each with the most that it may admit.

use super::setup::{self, RedisSetup};
use crate::support::TcpProxy;

/// One row of the faults or regions suite: a deployment, a limit, a load and perhaps a fault.
pub struct Scenario {
    pub name: &'static str,
    pub setup: fn() -> RedisSetup,
    pub fault: Fault,
    /// How many replicas run in each region.
    pub replicas: usize,
    pub tenants: u64,
    /// Calls a second, in place of `--rate`.
    pub rate: Option<u64>,
    /// Whether the calls come at twice the limit, or at half of it.
    pub over_limit: bool,
    /// Extra YAML keys for the limit.
    pub limit: &'static str,
    pub on_failure: &'static str,
    pub bound: Bound,
    pub comparison: Option<Comparison>,
}

/// Says whether a scenario injects its fault, and whether the failure policy must then answer calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    /// The service may get through the fault without its failure policy.
    Disturbance,
    /// The failure policy must answer some calls.
    Outage,
    /// Redis is distant throughout, and the failure policy should answer hardly any call.
    Distance,
}

/// The most that a scenario may admit. In the formulas, B is the burst, r the rate, n the number of replicas, T the
/// length of the run and t that of the outage. During the last s of the outage, Redis and the policy both admit.
#[derive(Clone, Copy)]
pub enum Bound {
    Exact,
    EachRegion,
    /// Each replica's own bucket starts full, and Redis's is full again afterwards.
    Local,
    /// This is like `Local`, but the replicas' buckets add up to one.
    Share,
    /// The promoted replica may have missed the last charges, and its bucket is then full at worst.
    Failover,
}

/// A target that is relative to the previous scenario.
#[derive(Clone, Copy)]
pub enum Comparison {
    HundredTimesFewerDecisions,
    P99WithinAMillisecond,
}

impl Bound {
    /// Returns the formula, and its value divided by the rate. The burst is one second's worth of the rate.
    pub fn of(self, time: f64, outage: f64, recovery: f64, replicas: f64) -> (&'static str, f64) {
        match self {
            Bound::Exact => ("B + rT", 1.0 + time),
            Bound::EachRegion => ("n(B + rT)", replicas * (1.0 + time)),
            Bound::Local => {
                ("B + rT + (n + 1)B + (n − 1)rt + rs", 2.0 + time + replicas + (replicas - 1.0) * outage + recovery)
            }
            Bound::Share => ("B + rT + 2B + rs", 3.0 + time + recovery),
            Bound::Failover => ("B + rT + B", 2.0 + time),
        }
    }
}

const OUTAGE: Scenario = Scenario {
    name: "",
    setup: setup::killed,
    fault: Fault::Outage,
    replicas: 2,
    tenants: 100,
    rate: None,
    over_limit: true,
    limit: "",
    on_failure: "local",
    bound: Bound::Local,
    comparison: None,
};

pub fn faults() -> Vec<Scenario> {
    vec![
        Scenario { name: "killed, and restarted empty", ..OUTAGE },
        Scenario { name: "frozen", setup: setup::frozen, ..OUTAGE },
        Scenario { name: "at maxmemory", setup: setup::full, ..OUTAGE },
        Scenario { name: "read-only", setup: setup::read_only, ..OUTAGE },
        Scenario { name: "connections cut", setup: || setup::network(TcpProxy::cut), ..OUTAGE },
        Scenario { name: "replies lost", setup: || setup::network(TcpProxy::lose_replies), ..OUTAGE },
        Scenario { name: "Sentinel failover", setup: setup::sentinel_failover, ..OUTAGE },
        Scenario { name: "Cluster failover", setup: setup::cluster_failover, ..OUTAGE },
        Scenario { name: "one shard frozen", setup: setup::frozen_shard, ..OUTAGE },
        Scenario { name: "resharding", setup: setup::resharding, fault: Fault::Disturbance, ..OUTAGE },
        Scenario {
            name: "10 ms away, at 1,000 calls a second",
            setup: setup::distant,
            fault: Fault::Distance,
            rate: Some(1000),
            ..OUTAGE
        },
    ]
}

pub fn regions() -> Vec<Scenario> {
    const HOT: Scenario = Scenario { fault: Fault::None, replicas: 4, tenants: 1, bound: Bound::Exact, ..OUTAGE };
    const LEASED: Scenario =
        Scenario { limit: "lease: true", comparison: Some(Comparison::HundredTimesFewerDecisions), ..HOT };
    const REGIONAL: Scenario = Scenario { setup: setup::regions, replicas: 1, bound: Bound::EachRegion, ..HOT };
    const GLOBAL: Scenario = Scenario { limit: "scope: global", on_failure: "deny", bound: Bound::Exact, ..REGIONAL };
    const STEADY: Scenario = Scenario { comparison: Some(Comparison::P99WithinAMillisecond), ..GLOBAL };
    const FALLBACK: Scenario = Scenario { replicas: 3, tenants: 1, ..OUTAGE };
    vec![
        Scenario { name: "exact, under the limit", over_limit: false, ..HOT },
        Scenario { name: "leased, under the limit", over_limit: false, ..LEASED },
        Scenario { name: "exact", ..HOT },
        Scenario { name: "leased", ..LEASED },
        Scenario { name: "regional, under the limit", over_limit: false, ..REGIONAL },
        Scenario { name: "global, under the limit", over_limit: false, ..STEADY },
        Scenario { name: "regional", ..REGIONAL },
        Scenario { name: "global", ..STEADY },
        Scenario { name: "global, cut off, deny", fault: Fault::Outage, ..GLOBAL },
        Scenario {
            name: "global, cut off, share",
            fault: Fault::Outage,
            on_failure: "share",
            bound: Bound::Share,
            ..GLOBAL
        },
        Scenario { name: "fallback, local", ..FALLBACK },
        Scenario { name: "fallback, share", on_failure: "share", bound: Bound::Share, ..FALLBACK },
        Scenario {
            name: "Redis failover, deny",
            setup: setup::sentinel_failover,
            on_failure: "deny",
            bound: Bound::Failover,
            ..FALLBACK
        },
    ]
}
