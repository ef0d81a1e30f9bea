//! The `mode` action, which sets a domain's kill switch on every replica.

use serde::{Deserialize, Serialize};

use super::{Action, ActionError, Operator, choose_domain, require_any_replica};
use crate::fleet::{FanoutResult, KillSwitch};
use crate::rules::RuleSet;

/// Sets the kill switch, and waits for the replicas to confirm it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetMode {
    pub domain: Option<String>,
    pub mode: KillSwitch,
}

/// The new setting, and which replicas have confirmed it.
#[derive(Serialize, Deserialize)]
pub struct ModeReport {
    pub domain: String,
    pub mode: KillSwitch,
    pub replicas: FanoutResult,
}

impl Action for SetMode {
    type Report = ModeReport;

    async fn run(self, operator: &Operator, rules: &RuleSet) -> Result<ModeReport, ActionError> {
        let domain = choose_domain(rules, &self.domain)?;
        let replicas = require_any_replica(operator.fleet.set_switch(domain, self.mode).await)?;
        Ok(ModeReport { domain: domain.name.clone(), mode: self.mode, replicas })
    }
}
