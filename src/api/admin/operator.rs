//! Carries out an operator's calls: in a replica for the admin API, or in a command that goes straight to Redis.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::join_all;
use http::StatusCode;

use super::reports::{BucketsReport, DomainStatus, ModeReport, Report, StatusReport, TopReport};
use super::{Call, Failure, Target};
use crate::fleet::{Fleet, Link, Spread};
use crate::limiter::{Engine, InvalidRequest, Limiter, MAX_ENTRIES};
use crate::rules::{Domain, Entry, RuleSet};

pub struct Operator {
    engine: Arc<Engine>,
    link: Link,
    limiter: Rc<Limiter>,
}

impl Operator {
    /// Call it inside a local runtime.
    pub fn new(engine: Arc<Engine>, fleet: Fleet, limiter: Rc<Limiter>) -> Operator {
        Operator { engine, link: Link::new(fleet), limiter }
    }

    /// Resolves once the first attempts to reach Redis have succeeded or failed.
    pub async fn settled(&self) {
        tokio::join!(self.link.settled(), self.limiter.settled());
    }

    pub async fn run(&self, call: Call) -> Result<Report, Failure> {
        let rules = self.engine.rules().current().clone();
        let choose = |name: &Option<String>| rules.choose_domain(name.as_deref()).map_err(Failure::bad_request);
        Ok(match call {
            Call::Status { domain: None } => Report::Status(self.status(&rules, rules.domains()).await),
            Call::Status { domain } => {
                Report::Status(self.status(&rules, std::slice::from_ref(choose(&domain)?)).await)
            }
            Call::Top { domain, limit } => {
                let domain = choose(&domain)?;
                let all = self.link.activity(domain).await;
                usable(&all.spread)?;
                Report::Top(TopReport::new(domain, all, limit))
            }
            Call::Inspect(target) => {
                let domain = choose(&target.domain)?;
                let buckets = self.limiter.inspect(domain, &entries(&target)?).await.map_err(unavailable)?;
                Report::Buckets(BucketsReport::new(domain, &buckets))
            }
            Call::Reset(target) => {
                let domain = choose(&target.domain)?;
                let buckets = self.limiter.reset(domain, &entries(&target)?).await.map_err(unavailable)?;
                tracing::info!(domain = domain.name, buckets = buckets.len(), "an operator has refilled buckets");
                Report::Buckets(BucketsReport::new(domain, &buckets))
            }
            Call::Mode(turn) => {
                let domain = choose(&turn.domain)?;
                let replicas = self.link.turn_switch(domain, turn.mode).await;
                usable(&replicas)?;
                Report::Mode(ModeReport { domain: domain.name.clone(), mode: turn.mode, replicas })
            }
        })
    }

    /// False if replicas serve the domain, and none of them with the rules that this process has.
    pub async fn has_served_rules(&self, domain: Option<&str>) -> bool {
        let rules = self.engine.rules().current().clone();
        let Ok(domain) = rules.choose_domain(domain) else { return true };
        let replicas = self.link.members(domain).await.replicas;
        replicas.is_empty() || replicas.iter().any(|replica| replica.digest == domain.digest)
    }

    async fn status(&self, rules: &RuleSet, domains: &[Domain]) -> StatusReport {
        let fleet = self.link.fleet();
        let status = async |domain| DomainStatus::new(&self.engine, fleet, domain, self.link.members(domain).await);
        StatusReport::new(&self.engine, fleet, rules, join_all(domains.iter().map(status)).await)
    }
}

fn entries(target: &Target) -> Result<Vec<Entry<'_>>, Failure> {
    if target.entries.len() > MAX_ENTRIES {
        return Err(Failure::bad_request(InvalidRequest::TooManyEntries));
    }
    Ok(target.entries.iter().map(|entry| Entry { key: entry.key.as_bytes(), value: entry.value.as_bytes() }).collect())
}

/// Without Redis, a process that is no replica has achieved nothing.
fn usable(spread: &Spread) -> Result<(), Failure> {
    match &spread.store_error {
        Some(error) if spread.reached.is_empty() => Err(unavailable(error)),
        _ => Ok(()),
    }
}

fn unavailable(cause: impl ToString) -> Failure {
    Failure::new(StatusCode::SERVICE_UNAVAILABLE, cause)
}
