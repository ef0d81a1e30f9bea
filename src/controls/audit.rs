//! Defines an entry of the audit trail.

use serde::{Deserialize, Serialize};

use super::shortened;

/// The trail keeps this many of the latest entries.
pub const MAX_AUDIT_ENTRIES: usize = 1000;
const MAX_FIELD_CHARS: usize = 500;

/// One change that an operator made. Entries sort by their time.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AuditEntry<Time = i64> {
    /// It is stored in microseconds since the Unix epoch, and reported as text.
    pub at: Time,
    pub domain: String,
    /// The command, such as `override set`.
    pub action: String,
    pub target: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
    pub from: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl AuditEntry {
    /// Cuts short the fields whose length depends on the input.
    pub fn bounded(self) -> AuditEntry {
        let short = |text: String| shortened(&text, MAX_FIELD_CHARS);
        AuditEntry { target: short(self.target), before: self.before.map(short), from: short(self.from), ..self }
    }

    pub fn with_time<Time>(self, at: Time) -> AuditEntry<Time> {
        let AuditEntry { domain, action, target, before, after, from, reason, .. } = self;
        AuditEntry { at, domain, action, target, before, after, from, reason }
    }

    pub fn log(&self) {
        let AuditEntry { domain, action, target, before, after, from, reason, .. } = self;
        tracing::info!(domain, action, on = target, before, after, from, reason, "an operator has made a change");
    }
}
