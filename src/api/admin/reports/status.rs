use serde::{Deserialize, Serialize};

use crate::fleet::{Fleet, Members, Position, ReplicaReport};
use crate::limiter::Engine;
use crate::rules::{Domain, RuleSet};
use crate::store::redis::{NodeReport, Redis};

#[derive(Serialize, Deserialize)]
pub struct StatusReport {
    /// The replica that answered; none if a command read Redis itself.
    pub replica: Option<String>,
    /// Everything that needs attention, as sentences.
    pub problems: Vec<String>,
    /// The names of all domains, whichever were asked for.
    pub loaded: Vec<String>,
    pub domains: Vec<DomainStatus>,
    /// As the answering replica sees it; none with the embedded store.
    pub redis: Option<Vec<NodeReport>>,
    pub global_redis: Option<Vec<NodeReport>>,
    /// The answering replica's, in full.
    pub reload_error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct DomainStatus {
    pub name: String,
    pub switch: Position,
    pub switch_age_seconds: Option<u64>,
    /// What the answering replica divides a limit by under `on_failure: share`.
    pub counted_replicas: Option<u32>,
    pub counted_regions: Option<u32>,
    pub replicas: Vec<ReplicaReport>,
    /// Why other replicas may be missing.
    pub store_error: Option<String>,
}

impl StatusReport {
    pub fn new(engine: &Engine, fleet: &Fleet, rules: &RuleSet, domains: Vec<DomainStatus>) -> StatusReport {
        let mut report = StatusReport {
            replica: fleet.id().map(str::to_owned),
            problems: Vec::new(),
            loaded: rules.domains().iter().map(|domain| domain.name.clone()).collect(),
            domains,
            redis: engine.stores().redis().map(Redis::nodes),
            global_redis: engine.stores().global_redis().map(Redis::nodes),
            reload_error: engine.rules().report().error,
        };
        let nodes = report.redis.iter().chain(&report.global_redis).flatten();
        let all = nodes.filter_map(node_problem).chain(report.domains.iter().flat_map(DomainStatus::problems));
        // What is wrong with a replica shows in each of its domains.
        let mut seen = std::collections::HashSet::new();
        report.problems = all.filter(|problem| seen.insert(problem.clone())).collect();
        report
    }
}

impl DomainStatus {
    pub fn new(engine: &Engine, fleet: &Fleet, domain: &Domain, members: Members) -> DomainStatus {
        let (switch, age) = fleet.switch(&domain.name);
        DomainStatus {
            name: domain.name.clone(),
            switch,
            switch_age_seconds: age.map(|age| age.as_secs()),
            counted_replicas: fleet.id().map(|_| engine.controls().replicas(&domain.name)),
            counted_regions: fleet.id().map(|_| engine.controls().regions(&domain.name)),
            replicas: members.replicas,
            store_error: members.fault.map(|fault| fault.to_string()),
        }
    }

    fn problems(&self) -> Vec<String> {
        let domain = &self.name;
        let mut problems = Vec::new();
        if self.switch != Position::Clear {
            problems.push(format!("The kill switch of {domain} is set to {}: nothing is refused.", self.switch.name()));
        }
        match &self.store_error {
            Some(error) => problems.push(format!("Other replicas cannot be listed: {error}.")),
            None if self.replicas.is_empty() => problems.push(format!("No replica serves {domain}.")),
            None => {}
        }
        let mut name = |affected: fn(&ReplicaReport) -> bool, problem: &str| {
            let mut replicas = self.replicas.iter().filter(|replica| affected(replica));
            let Some(first) = replicas.next() else { return };
            problems.push(match replicas.count() {
                0 => format!("{problem} on {}.", first.id),
                more => format!("{problem} on {} and {more} more.", first.id),
            });
        };
        name(|replica| replica.lagging, &format!("The rules of {domain} are out of date"));
        name(|replica| replica.reload_error.is_some(), "Rule files that do not load would make a restart fail");
        name(|replica| replica.open_breakers > 0, "The failure policy is answering for Redis");
        problems
    }
}

fn node_problem(node: &NodeReport) -> Option<String> {
    if node.breaker_open {
        let cause = node.last_error.as_deref().unwrap_or("no answer").trim_end_matches('.');
        Some(format!("Redis at {} is failing: {cause}.", node.address))
    } else if node.evicting_policy && node.evicted_keys > 0 {
        Some(format!("Redis at {} has evicted keys, which resets limits.", node.address))
    } else {
        None
    }
}
