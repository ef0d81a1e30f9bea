//! The `audit` action, which lists the latest changes, and how other actions add to that list.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Action, ActionError, Operator, choose_domain};
use crate::controls::{AuditEntry, MAX_AUDIT_ENTRIES, format_time};
use crate::rules::{Domain, RuleSet};

/// Lists the changes to one domain, or to all of them if none is named.
#[derive(Serialize, Deserialize)]
pub struct Audit {
    pub domain: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct AuditReport {
    /// Newest first, with times in RFC 3339.
    pub changes: Vec<AuditEntry<String>>,
}

impl Action for Audit {
    type Report = AuditReport;

    async fn run(self, operator: &Operator, rules: &RuleSet) -> Result<AuditReport, ActionError> {
        let named = self.domain.is_some().then(|| choose_domain(rules, &self.domain)).transpose()?;
        operator.read_controls().await?;
        let entries = BTreeSet::from_iter(operator.controls.audit()).into_iter().rev();
        let entries = entries.filter(|entry| named.is_none_or(|named| named.name == entry.domain));
        let changes = entries.map(|it| it.shown(format_time(it.at / 1000 * 1000), rules.domain(it.domain.as_bytes())));
        Ok(AuditReport { changes: changes.take(MAX_AUDIT_ENTRIES).collect() })
    }

    fn changes_anything(&self) -> bool {
        false
    }
}

impl Operator {
    /// An entry for a change that this operator's caller makes now.
    pub(super) fn audit_entry(
        &self,
        domain: &Domain,
        action: &str,
        target: String,
        reason: Option<&str>,
    ) -> AuditEntry {
        AuditEntry {
            at: self.controls.live().now(),
            domain: domain.name.clone(),
            action: action.into(),
            entries: Vec::new(),
            target,
            before: None,
            after: None,
            from: self.caller.to_string(),
            reason: reason.map(str::to_owned),
        }
    }

    /// Logs and stores the entry for a change that is no control, and has been made already.
    pub(super) async fn record(&self, entry: AuditEntry) {
        let entry = entry.bounded();
        entry.log();
        self.controls.record(entry).await;
    }
}
