//! The drills, each with the most that it may admit.

use super::stage::{self, Stage};
use crate::support::TcpProxy;

pub struct Drill {
    pub name: &'static str,
    pub stage: fn() -> Stage,
    pub fault: Fault,
    /// In each region.
    pub replicas: usize,
    pub tenants: u64,
    /// Whether the calls come at twice the limit, or at half of it.
    pub over_limit: bool,
    /// More keys of the limit.
    pub limit: &'static str,
    pub on_failure: &'static str,
    pub bound: Bound,
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    /// Calls may ride it out with no policy's help.
    Disturbance,
    Outage,
}

/// With a burst B and a rate r, over a time T that holds an outage of t, on n replicas. In its last s, the
/// recovery, Redis and the policy both admit.
#[derive(Clone, Copy)]
pub enum Bound {
    Exact,
    EachRegion,
    /// Each replica's own bucket starts full, and Redis's is full again afterwards.
    Local,
    /// As `Local`, with the replicas' buckets adding up to one.
    Share,
    /// The promoted replica may have missed the last charges, and its bucket is then full at worst.
    Failover,
}

/// With the drill before.
#[derive(Clone, Copy)]
pub enum Comparison {
    HundredTimesFewerDecisions,
    P99WithinAMillisecond,
}

impl Bound {
    /// The formula, and its value in seconds' worth of the rate. The burst is one second's worth.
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

const OUTAGE: Drill = Drill {
    name: "",
    stage: stage::killed,
    fault: Fault::Outage,
    replicas: 2,
    tenants: 100,
    over_limit: true,
    limit: "",
    on_failure: "local",
    bound: Bound::Local,
    comparison: None,
};

pub fn faults() -> Vec<Drill> {
    vec![
        Drill { name: "killed, and restarted empty", ..OUTAGE },
        Drill { name: "frozen", stage: stage::frozen, ..OUTAGE },
        Drill { name: "at maxmemory", stage: stage::full, ..OUTAGE },
        Drill { name: "read-only", stage: stage::read_only, ..OUTAGE },
        Drill { name: "connections cut", stage: || stage::network(TcpProxy::cut), ..OUTAGE },
        Drill { name: "replies lost", stage: || stage::network(TcpProxy::lose_replies), ..OUTAGE },
        Drill { name: "Sentinel failover", stage: stage::sentinel_failover, ..OUTAGE },
        Drill { name: "Cluster failover", stage: stage::cluster_failover, ..OUTAGE },
        Drill { name: "one shard frozen", stage: stage::frozen_shard, ..OUTAGE },
        Drill { name: "resharding", stage: stage::resharding, fault: Fault::Disturbance, ..OUTAGE },
    ]
}

pub fn regions() -> Vec<Drill> {
    const HOT: Drill = Drill { fault: Fault::None, replicas: 4, tenants: 1, bound: Bound::Exact, ..OUTAGE };
    const LEASED: Drill =
        Drill { limit: "lease: true", comparison: Some(Comparison::HundredTimesFewerDecisions), ..HOT };
    const REGIONAL: Drill = Drill { stage: stage::regions, replicas: 1, bound: Bound::EachRegion, ..HOT };
    const GLOBAL: Drill = Drill { limit: "scope: global", on_failure: "deny", bound: Bound::Exact, ..REGIONAL };
    const STEADY: Drill = Drill { comparison: Some(Comparison::P99WithinAMillisecond), ..GLOBAL };
    const FALLBACK: Drill = Drill { replicas: 3, tenants: 1, ..OUTAGE };
    vec![
        Drill { name: "exact, under the limit", over_limit: false, ..HOT },
        Drill { name: "leased, under the limit", over_limit: false, ..LEASED },
        Drill { name: "exact", ..HOT },
        Drill { name: "leased", ..LEASED },
        Drill { name: "regional, under the limit", over_limit: false, ..REGIONAL },
        Drill { name: "global, under the limit", over_limit: false, ..STEADY },
        Drill { name: "regional", ..REGIONAL },
        Drill { name: "global", ..STEADY },
        Drill { name: "global, cut off, deny", fault: Fault::Outage, ..GLOBAL },
        Drill {
            name: "global, cut off, share",
            fault: Fault::Outage,
            on_failure: "share",
            bound: Bound::Share,
            ..GLOBAL
        },
        Drill { name: "fallback, local", ..FALLBACK },
        Drill { name: "fallback, share", on_failure: "share", bound: Bound::Share, ..FALLBACK },
        Drill {
            name: "Redis failover, deny",
            stage: stage::sentinel_failover,
            on_failure: "deny",
            bound: Bound::Failover,
            ..FALLBACK
        },
    ]
}
