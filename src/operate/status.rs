//! The `status` action, which lists the replicas, the Redis nodes and everything that needs attention.

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::{Action, ActionError, Operator, choose_domain};
use crate::fleet::{FleetClient, KillSwitch, ReplicaReport};
use crate::rules::{Domain, RuleSet};
use crate::store::redis::{NodeReport, Redis};

/// Reports on one domain, or on all of them if none is named.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub domain: Option<String>,
}

/// The health of a deployment, as the answering process sees it.
#[derive(Serialize, Deserialize)]
pub struct StatusReport {
    /// The replica that answered; none if a command read Redis itself.
    pub replica: Option<String>,
    /// Everything that needs attention, as sentences.
    pub problems: Vec<String>,
    /// The names of all domains, whichever were asked for.
    pub loaded: Vec<String>,
    pub domains: Vec<DomainStatus>,
    /// The nodes of the regional Redis, or none with the embedded store.
    pub redis: Option<Vec<NodeReport>>,
    pub global_redis: Option<Vec<NodeReport>>,
    /// The answering replica's last reload error in full, where a heartbeat carries only its start.
    pub reload_error: Option<String>,
}

/// One domain's kill switch and replicas.
#[derive(Serialize, Deserialize)]
pub struct DomainStatus {
    pub name: String,
    pub switch: KillSwitch,
    pub switch_age_seconds: Option<u64>,
    /// What the answering replica divides a limit by under `on_failure: share`.
    pub counted_replicas: Option<u32>,
    pub counted_regions: Option<u32>,
    pub replicas: Vec<ReplicaReport>,
    /// Why other replicas may be missing.
    pub store_error: Option<String>,
}

impl Action for Status {
    type Report = StatusReport;

    async fn run(self, operator: &Operator, rules: &RuleSet) -> Result<StatusReport, ActionError> {
        let domains = match self.domain {
            Some(_) => std::slice::from_ref(choose_domain(rules, &self.domain)?),
            None => rules.domains(),
        };
        let domains = join_all(domains.iter().map(|domain| DomainStatus::read(&operator.fleet, domain))).await;
        let mut report = StatusReport {
            replica: operator.fleet.local().id().map(str::to_owned),
            problems: Vec::new(),
            loaded: rules.domains().iter().map(|domain| domain.name.clone()).collect(),
            domains,
            redis: operator.redis.as_ref().map(Redis::nodes),
            global_redis: operator.global_redis.as_ref().map(Redis::nodes),
            reload_error: operator.rules.report().error,
        };
        let nodes = report.redis.iter().chain(&report.global_redis).flatten();
        let all = nodes.filter_map(node_problem).chain(report.domains.iter().flat_map(DomainStatus::problems));
        // A replica's problem appears once for each domain that it serves, so drop the repeats.
        let mut seen = std::collections::HashSet::new();
        report.problems = all.filter(|problem| seen.insert(problem.clone())).collect();
        Ok(report)
    }
}

impl DomainStatus {
    async fn read(client: &FleetClient, domain: &Domain) -> DomainStatus {
        let list = client.list_replicas(domain).await;
        let (switch, age) = client.local().switch(&domain.name);
        let (counted_replicas, counted_regions) = client.local().replicas_and_regions(&domain.name).unzip();
        DomainStatus {
            name: domain.name.clone(),
            switch,
            switch_age_seconds: age.map(|age| age.as_secs()),
            counted_replicas,
            counted_regions,
            replicas: list.replicas,
            store_error: list.error.map(|error| error.to_string()),
        }
    }

    fn problems(&self) -> Vec<String> {
        let domain = &self.name;
        let mut problems = Vec::new();
        if self.switch != KillSwitch::Clear {
            problems.push(format!("The kill switch of {domain} is set to {}: nothing is refused.", self.switch.name()));
        }
        match &self.store_error {
            Some(error) => problems.push(format!("Other replicas cannot be listed: {error}.")),
            None if self.replicas.is_empty() => problems.push(format!("No replica serves {domain}.")),
            None => {}
        }
        let mut report_if = |affected: fn(&ReplicaReport) -> bool, problem: &str| {
            let mut replicas = self.replicas.iter().filter(|replica| affected(replica));
            let Some(first) = replicas.next() else { return };
            problems.push(match replicas.count() {
                0 => format!("{problem} on {}.", first.id),
                more => format!("{problem} on {} and {more} more.", first.id),
            });
        };
        report_if(|replica| replica.lagging, &format!("The rules of {domain} are out of date"));
        report_if(|replica| replica.reload_error.is_some(), "Rule files that do not load would make a restart fail");
        report_if(|replica| replica.open_breakers > 0, "The failure policy is answering for Redis");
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
