//! Rule files: loading, matching, and the keys that matched rules give.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::BytesMut;
use smallvec::SmallVec;

use crate::bucket::{Key, Limit, Period};

/// One entry of a descriptor. Neither part need be UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// `RULES`, `RUNTIME_*`, `MERGE_DOMAIN_CONFIG`, `CACHE_KEY_PREFIX`, `USE_CALENDAR_MONTH_RATE_LIMIT`.
#[derive(Clone, Debug, clap::Args)]
pub struct RuleSettings {}

/// What the rest of the configuration offers to rules.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Without it, `scope: global` is a load error.
    pub global_redis: bool,
}

/// Every fault of one load; `Display` gives them all, each with file, line and hint.
#[derive(Debug, thiserror::Error)]
#[error("")]
pub struct LoadError {}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Shadow,
    Off,
}

/// How a descriptor is answered when the store fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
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

/// One immutable load of all the files.
pub struct RuleSet {}

pub struct Domain {
    /// From 0, dense in its [`RuleSet`].
    pub index: usize,
    pub name: String,
    pub version: u64,
    /// Changes whenever the domain's rules do.
    pub digest: String,
    pub mode: Mode,
    pub tenant_key: String,
    pub route_key: String,
    /// Stands for descriptors that bring their own limit; its `limit` is not used.
    pub override_rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub file: Arc<PathBuf>,
    pub line: usize,
}

/// One limit of a rule file: an item of `limits`, or a `rate_limit`.
pub struct Rule {
    /// From 0, dense in its [`RuleSet`].
    pub index: usize,
    /// Unique in the domain, the same after a reload, and free of request values.
    pub id: String,
    pub name: Option<String>,
    pub origin: Origin,
    /// Has `allows_debt` for `charge: after`.
    pub limit: Limit,
    pub lease: bool,
    pub global: bool,
    /// Whether it has `shadow_mode`, its own or its node's.
    pub shadow: bool,
    /// `enforce.percent`, if it is a canary.
    pub canary_percent: Option<f64>,
}

/// A node's `rate_limit`.
pub struct RateLimit {
    /// `None` if it is `unlimited`.
    pub rule: Option<Rule>,
    pub quota: bool,
    pub replaces: Vec<String>,
    pub metadata: Option<serde_json::Map<String, serde_json::Value>>,
}

/// What one descriptor reaches.
#[derive(Default)]
pub struct Matches<'r> {
    /// As envoyproxy/ratelimit would match; a shadow one is here too.
    pub rate_limit: Option<&'r RateLimit>,
    /// A canary `rate_limit` that this tenant is not yet chosen for: evaluated in addition, and never shown.
    pub trial_rate_limit: Option<&'r Rule>,
    /// Shallowest first.
    pub enforced: SmallVec<[&'r Rule; 4]>,
    /// Shadow `limits`, and canary ones that this tenant is not yet chosen for.
    pub shadow: SmallVec<[&'r Rule; 2]>,
    pub cost: u64,
    pub shadow_cost: u64,
    /// The deepest node's, else the file's.
    pub on_failure: Option<Policy>,
    /// Whether the last entry names a concurrency slot, and so took no part.
    pub names_slot: bool,
}

impl RuleSet {
    pub fn load(_settings: &RuleSettings, _capabilities: Capabilities) -> Result<RuleSet, LoadError> {
        todo!()
    }

    /// One file's text with default settings and every capability.
    pub fn parse(_text: &str) -> Result<RuleSet, LoadError> {
        todo!()
    }

    pub fn domain(&self, _name: &[u8]) -> Option<&Domain> {
        todo!()
    }

    /// Sorted by name; a domain's position is its `index`.
    pub fn domains(&self) -> &[Domain] {
        todo!()
    }

    /// The named domain, or the only one if none is named; else a message that lists the choices.
    pub fn choose_domain(&self, _name: Option<&str>) -> Result<&Domain, String> {
        todo!()
    }

    /// One more than the highest `Rule::index`.
    pub fn rule_count(&self) -> usize {
        todo!()
    }

    /// `CACHE_KEY_PREFIX` followed by `rl:`.
    pub fn key_prefix(&self) -> &str {
        todo!()
    }

    /// The text of `/rlconfig`.
    pub fn dump(&self) -> String {
        todo!()
    }
}

impl Domain {
    /// `request_tenant` places the descriptor in a canary when it has no tenant entry of its own.
    pub fn lookup(&self, _entries: &[Entry<'_>], _request_tenant: Option<&[u8]>) -> Matches<'_> {
        todo!()
    }

    /// Every rule, `override_rule` excepted, in file order.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        std::iter::empty()
    }

    /// The limit and key of a descriptor's own `limit`; `unit` has months as `Period::Months`.
    pub fn override_bucket(
        &self,
        _entries: &[Entry<'_>],
        _count: u32,
        _unit: Period,
        _arena: &mut BytesMut,
    ) -> (Limit, Key) {
        todo!()
    }

    /// A request's value as it may be shown: hashed if a node with its key has `redact`, else lossy UTF-8.
    pub fn shown<'a>(&self, _entry: Entry<'a>) -> std::borrow::Cow<'a, str> {
        todo!()
    }
}

impl Rule {
    /// The bucket that `entries` reach under this rule, split off `arena`. `trial` says that it came from
    /// `Matches::shadow` or `Matches::trial_rate_limit`.
    pub fn key(&self, _entries: &[Entry<'_>], _trial: bool, _arena: &mut BytesMut) -> Key {
        todo!()
    }

    /// How many of a descriptor's entries lead to this rule.
    pub fn depth(&self) -> usize {
        todo!()
    }

    /// envoyproxy/ratelimit's stat path, one `key` or `key_value` a level, with no request value in it.
    pub fn stat_path(&self) -> &[String] {
        todo!()
    }

    /// The stat path with request values, if `detailed_metric` or `value_to_metric` asks for them. Honours `redact`.
    pub fn detailed_stat_path(&self, _entries: &[Entry<'_>]) -> Option<Vec<String>> {
        todo!()
    }
}

/// The rules in force, reloaded by a thread of its own. Cheap to clone, `Send` and `Sync`.
#[derive(Clone)]
pub struct LiveRules {
    current: Arc<arc_swap::ArcSwap<RuleSet>>,
}

#[derive(Clone, Debug, Default)]
pub struct ReloadReport {
    /// The first load included.
    pub successes: u64,
    pub failures: u64,
    pub loaded_at: Option<SystemTime>,
    /// Set while the files on disk do not load.
    pub error: Option<String>,
}

impl LiveRules {
    /// Loads the rules, and watches their files from then on.
    pub fn watch(_settings: &RuleSettings, _capabilities: Capabilities) -> Result<LiveRules, LoadError> {
        todo!()
    }

    /// Rules that never change.
    pub fn fixed(_rules: RuleSet) -> LiveRules {
        todo!()
    }

    pub fn current(&self) -> arc_swap::Guard<Arc<RuleSet>> {
        self.current.load()
    }

    pub fn report(&self) -> ReloadReport {
        todo!()
    }
}
