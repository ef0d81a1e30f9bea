//! The actions that an operator can take on a running deployment, each in one file with the report that it returns.
//!
//! A replica runs them for its admin API, and a command runs them itself when it works straight against Redis. A new
//! action implements [`Action`], and gets a line in `api::admin`'s table of endpoints and a subcommand.

mod buckets;
mod mode;
mod rule_summary;
mod rules;
mod status;
mod top;

use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::buckets::{BucketStatus, BucketsReport, Inspect, Reset, Target, TargetEntry};
pub use self::mode::{ModeReport, SetMode};
pub use self::rule_summary::RuleSummary;
pub use self::rules::ListRules;
pub use self::status::{DomainStatus, Status, StatusReport};
pub use self::top::{RuleChoice, Top, TopBucket, TopReport};
use crate::fleet::{FanoutResult, Fleet, FleetClient};
use crate::limiter::{InvalidRequest, Limiter};
use crate::rules::{Domain, LiveRules, RuleSet};
use crate::store::Stores;
use crate::store::redis::Redis;

/// The parameters of something that an operator can ask for. A domain may be left out while only one is loaded.
pub trait Action: Serialize + DeserializeOwned {
    /// The result, which is the admin API's response and what the command prints with `--json`.
    type Report: Serialize + DeserializeOwned;

    /// Carries out the action. Callers go through [`Operator::run`], which picks the rules.
    fn run(self, operator: &Operator, rules: &RuleSet) -> impl Future<Output = Result<Self::Report, ActionError>>;

    /// The descriptor that the action matches against the rules, if it has one.
    fn target(&self) -> Option<&Target> {
        None
    }
}

/// Why an action was not carried out.
#[derive(Debug, thiserror::Error)]
pub enum ActionError {
    /// The domain is not loaded, or none was named and there are several. The message lists the choices.
    #[error("{0}")]
    UnknownDomain(String),
    #[error(transparent)]
    InvalidDescriptor(InvalidRequest),
    #[error("{0}")]
    StoreUnavailable(String),
}

/// Runs actions, and holds the connections that they need. It stays on the thread that made it.
pub struct Operator {
    rules: LiveRules,
    redis: Option<Redis>,
    global_redis: Option<Redis>,
    fleet: FleetClient,
    limiter: Rc<Limiter>,
}

impl Operator {
    /// Call it inside a local runtime.
    pub fn new(rules: LiveRules, stores: &Stores, fleet: Fleet, limiter: Rc<Limiter>) -> Operator {
        let (redis, global_redis) = (stores.redis().cloned(), stores.global_redis().cloned());
        Operator { rules, redis, global_redis, fleet: FleetClient::new(fleet), limiter }
    }

    /// Resolves once the first attempts to reach Redis have succeeded or failed.
    pub async fn settled(&self) {
        tokio::join!(self.fleet.settled(), self.limiter.settled());
    }

    /// Runs an action against one snapshot of the rules.
    pub async fn run<A: Action>(&self, action: A) -> Result<A::Report, ActionError> {
        let rules = self.rules.current().clone();
        action.run(self, &rules).await
    }

    /// Whether replicas serve the domain, and all of them have other rules than this process.
    pub async fn rules_differ_from_replicas(&self, domain: &Option<String>) -> bool {
        let rules = self.rules.current().clone();
        let Ok(domain) = choose_domain(&rules, domain) else { return false };
        let replicas = self.fleet.list_replicas(domain).await.replicas;
        !replicas.is_empty() && replicas.iter().all(|replica| replica.domain.digest != domain.digest)
    }
}

fn choose_domain<'r>(rules: &'r RuleSet, name: &Option<String>) -> Result<&'r Domain, ActionError> {
    rules.choose_domain(name.as_deref()).map_err(ActionError::UnknownDomain)
}

/// Fails if Redis is down and no replica was reached. A replica always reaches itself, but a command does not.
fn require_any_replica(fanout: FanoutResult) -> Result<FanoutResult, ActionError> {
    match fanout.store_error {
        Some(error) if fanout.reached.is_empty() => Err(ActionError::StoreUnavailable(error)),
        _ => Ok(fanout),
    }
}
