//! The `mode` action, which sets a domain's kill switch on every replica.

use serde::{Deserialize, Serialize};

use super::controls::check_reason;
use super::{Action, ActionError, Operator, choose_domain, require_any_replica};
use crate::controls::AuditEntry;
use crate::fleet::{FanoutResult, KillSwitch};
use crate::rules::RuleSet;

/// Sets the kill switch, and waits for the replicas to confirm it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SetMode {
    pub domain: Option<String>,
    pub mode: KillSwitch,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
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
        let entry =
            operator.audit_entry(domain, "mode", "the kill switch".into(), check_reason(self.reason)?.as_deref());
        let (before, replicas) = operator.fleet.set_switch(domain, self.mode).await;
        let replicas = require_any_replica(replicas)?;
        let [before, after] = [before, self.mode].map(|switch| Some(switch.name().to_owned()));
        operator.record(AuditEntry { before, after, ..entry }).await;
        Ok(ModeReport { domain: domain.name.clone(), mode: self.mode, replicas })
    }
}
