//! The admin API's answers, which are also what the commands print with `--json`.

mod buckets;
mod status;
mod top;

use serde::{Deserialize, Serialize};

pub use self::buckets::{BucketState, BucketsReport};
pub use self::status::{DomainStatus, StatusReport};
pub use self::top::{RuleTraffic, TopBucket, TopReport};
use crate::fleet::{Position, Spread};
use crate::rules::Rule;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Report {
    Status(StatusReport),
    Top(TopReport),
    Buckets(BucketsReport),
    Mode(ModeReport),
}

#[derive(Serialize, Deserialize)]
pub struct ModeReport {
    pub domain: String,
    pub mode: Position,
    pub replicas: Spread,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RuleSummary {
    pub id: String,
    pub limit: String,
    /// `file:line`
    pub origin: String,
    /// `enforced`, `shadow`, or `canary` and its percentage.
    pub stage: String,
}

impl RuleSummary {
    fn new(rule: &Rule) -> RuleSummary {
        let stage = match rule.canary_percent {
            _ if rule.shadow => "shadow".into(),
            Some(percent) if percent < 100.0 => format!("canary {percent}%"),
            _ => "enforced".into(),
        };
        let origin = rule.origin.to_string();
        RuleSummary { id: rule.id.clone(), limit: rule.describe(), origin, stage }
    }
}
