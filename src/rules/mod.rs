//! Rule files: loading, matching, and the keys that matched rules give.
//!
//! `files` finds the text, `format` reads it, and `compile` makes an immutable `tree` of it, which `lookup` walks for
//! each descriptor. `reload` does it all again when the files change.

mod canary;
mod compile;
mod diff;
mod explain;
mod files;
mod finding;
mod format;
mod key;
mod lookup;
mod matcher;
mod period;
mod reload;
mod rule;
mod set;
mod settings;
#[cfg(test)]
mod tests;
mod tree;

use std::fmt;

pub use diff::Change;
pub use explain::{Explanation, MatchedNode, ReachedBucket};
pub use finding::{Finding, LoadError, Origin, Severity};
pub use format::json_schema;
pub use lookup::Matches;
pub use period::UNITS;
pub use reload::{LiveRules, ReloadReport};
pub use rule::{RateLimit, Rule};
pub use set::{Domain, RuleSet};
pub use settings::{Capabilities, RuleSettings};

/// One entry of a descriptor. Neither part need be UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// What a domain does with its decisions.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Shadow,
    Off,
}

/// How a descriptor is answered when the store fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// From memory, each replica enforcing the whole limit
    #[default]
    Local,
    /// From memory, at the limit divided by the number of replicas
    Share,
    /// OK
    Allow,
    /// OVER_LIMIT
    Deny,
    /// gRPC UNAVAILABLE, so that Envoy's failure_mode_deny decides
    Error,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}
