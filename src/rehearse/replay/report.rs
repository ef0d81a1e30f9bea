//! What a replay found, in the form that `--json` prints.

use std::collections::BTreeMap;

use super::demand::Peaks;
use super::log::SkippedLines;
use super::tenants::TenantReport;
use crate::rules::{Origin, Rule};

/// The result of a replay.
#[derive(serde::Serialize)]
pub struct Report {
    pub requests: u64,
    pub refused: u64,
    pub skipped: u64,
    pub domain: String,
    pub from: String,
    pub to: String,
    /// The requests that reached no limit that a log can judge.
    pub unlimited: u64,
    pub skipped_lines: Vec<SkippedLines>,
    /// The number of lines with no value for a field, by its name.
    pub missing_values: BTreeMap<String, u64>,
    /// The buckets that started afresh because the embedded store was full.
    pub evicted_buckets: u64,
    /// The limits that requests reached, the one that refused most first.
    pub limits: Vec<JudgedLimit>,
    pub not_judged: Vec<UnjudgedLimit>,
    pub tenants: Vec<TenantReport>,
    /// Whether `tenants` has every refused tenant, with all its refusals.
    pub tenants_complete: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<Comparison>,
}

/// A limit as the rule files have it.
#[derive(serde::Serialize)]
pub struct LimitSummary {
    pub rule_id: String,
    pub name: Option<String>,
    pub limit: String,
    #[serde(flatten)]
    pub origin: Origin,
    /// It is `enforced`, `shadow` or `canary`.
    pub state: &'static str,
}

impl LimitSummary {
    pub(super) fn new(rule: &Rule, domain_is_enforced: bool) -> LimitSummary {
        let state = match rule.canary_percent {
            _ if rule.shadow || !domain_is_enforced => "shadow",
            Some(_) => "canary",
            None => "enforced",
        };
        let (rule_id, name, origin) = (rule.id.clone(), rule.name.clone(), rule.origin.clone());
        LimitSummary { rule_id, name, limit: rule.describe(), origin, state }
    }
}

/// A limit that requests reached.
#[derive(serde::Serialize)]
pub struct JudgedLimit {
    #[serde(flatten)]
    pub summary: LimitSummary,
    pub requests: u64,
    /// A request that several limits refuse counts for the one with the longest wait.
    pub refused: u64,
    pub demand: Peaks,
}

/// A limit of which the replay says nothing.
#[derive(serde::Serialize)]
pub struct UnjudgedLimit {
    #[serde(flatten)]
    pub summary: LimitSummary,
    pub reason: &'static str,
}

/// How the old rules answered the same requests.
#[derive(Default, serde::Serialize)]
pub struct Comparison {
    pub refused_before: u64,
    /// The requests that only the new rules refuse.
    pub newly_refused: u64,
    /// The requests that only the old rules refuse.
    pub newly_allowed: u64,
}
