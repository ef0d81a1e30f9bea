//! A compiled set of rules, and its domains.

use std::borrow::Cow;
use std::hash::BuildHasher;

use bytes::BytesMut;
use smallvec::SmallVec;

use super::finding::Findings;
use super::key::{self, KeySpace, Segment};
use super::matcher::Table;
use super::model::DomainConfig;
use super::tree::{Children, Node};
use super::{Capabilities, Entry, Finding, LoadError, Mode, Policy, Rule, RuleSettings, compile, period, validate};
use crate::bucket::{Algorithm, Key, Limit, Period};

/// The compiled rules of every domain. It never changes: a reload builds a new one.
pub struct RuleSet {
    domains: Vec<Domain>,
    by_name: Table<usize>,
    key_prefix: String,
    warnings: Vec<Finding>,
    is_pending: bool,
}

/// The compiled rules and settings of one domain.
pub struct Domain {
    /// Its position in [`RuleSet::domains`].
    pub index: usize,
    pub name: String,
    pub version: u64,
    /// Changes whenever the domain's rules do.
    pub digest: String,
    pub mode: Mode,
    pub tenant_key: String,
    pub route_key: String,
    /// The rule reported for descriptors that carry a limit override. Its `limit` is not used.
    pub override_rule: Rule,
    /// The rule reported for a request that a block refuses. It has no bucket, and no `index` of its own.
    pub block_rule: Rule,
    pub(super) on_failure: Option<Policy>,
    pub(super) nodes: Vec<Node>,
    pub(super) children: Children,
    pub(super) keys: KeySpace,
    /// The keys that any node redacts.
    pub(super) redacted: Table<()>,
    pub(super) calendar_month: bool,
    pub(super) has_canary_rate_limit: bool,
}

impl RuleSet {
    /// A set with no domains.
    pub fn empty(settings: &RuleSettings) -> RuleSet {
        let key_prefix = key::prefix(&settings.cache_key_prefix);
        RuleSet { domains: Vec::new(), by_name: Table::default(), key_prefix, warnings: Vec::new(), is_pending: false }
    }

    /// What is in force until the source's first rules arrive.
    pub(super) fn pending(settings: &RuleSettings) -> RuleSet {
        RuleSet { is_pending: true, ..RuleSet::empty(settings) }
    }

    /// Whether no rules have arrived yet. A source that has sent an empty set has said that there are no limits.
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// Validates and compiles rules from any source. `findings` holds what the source found while it read them, so
    /// that all errors are reported together.
    pub fn compile(
        mut configs: Vec<DomainConfig>,
        settings: &RuleSettings,
        capabilities: Capabilities,
        mut findings: Findings,
    ) -> Result<RuleSet, LoadError> {
        validate::domains(&mut configs, capabilities, &mut findings);
        let key_prefix = key::prefix(&settings.cache_key_prefix);
        let mut domains = compile::domains(configs, settings, &mut findings);
        let warnings = findings.finish()?;
        let mut rule_count = 0;
        for (index, domain) in domains.iter_mut().enumerate() {
            domain.index = index;
            for rule in domain.nodes.iter_mut().flat_map(Node::rules_mut).chain([&mut domain.override_rule]) {
                rule.id_hash = foldhash::quality::FixedState::default().hash_one((&domain.name, &rule.id)) as u16;
                rule.index = rule_count;
                rule_count += 1;
            }
        }
        let by_name = domains.iter().map(|domain| (domain.name.as_bytes().into(), domain.index)).collect();
        Ok(RuleSet { domains, by_name, key_prefix, warnings, is_pending: false })
    }

    #[inline]
    pub fn domain(&self, name: &[u8]) -> Option<&Domain> {
        self.by_name.get(name).map(|&index| &self.domains[index])
    }

    /// Sorted by name; a domain's position is its `index`.
    pub fn domains(&self) -> &[Domain] {
        &self.domains
    }

    /// The named domain, or the only one if none is named; else a message that lists the choices.
    pub fn choose_domain(&self, name: Option<&str>) -> Result<&Domain, String> {
        let choices = || self.domains.iter().map(|domain| domain.name.as_str()).collect::<Vec<_>>().join(", ");
        match (name, self.domains.as_slice()) {
            (_, []) => Err("no rules are loaded".into()),
            (None, [only]) => Ok(only),
            (None, _) => Err(format!("several domains are loaded, so name one of: {}", choices())),
            (Some(name), _) => {
                self.domain(name.as_bytes()).ok_or_else(|| format!("unknown domain; the rules have: {}", choices()))
            }
        }
    }

    /// `CACHE_KEY_PREFIX` followed by `rl:`.
    pub fn key_prefix(&self) -> &str {
        &self.key_prefix
    }

    /// Rules that loaded, but probably do not do what their author meant.
    pub fn warnings(&self) -> &[Finding] {
        &self.warnings
    }
}

impl Domain {
    /// Every rule but `override_rule`, in file order.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.nodes.iter().flat_map(Node::rules)
    }

    /// The same rules, each with the `cost` of its own node.
    pub fn rules_with_cost(&self) -> impl Iterator<Item = (&Rule, Option<u64>)> {
        self.nodes.iter().flat_map(|node| node.rules().map(|rule| (rule, node.cost.filter(|_| !rule.is_rate_limit))))
    }

    /// The limit and key for a descriptor's limit override. `unit` is one of [`UNITS`](super::UNITS).
    pub fn override_bucket(
        &self,
        entries: &[Entry<'_>],
        count: u32,
        unit: Period,
        arena: &mut BytesMut,
    ) -> (Limit, Key) {
        let window = period::window(unit, self.calendar_month);
        let segments: SmallVec<[Segment<'_>; 4]> = (entries.iter().enumerate())
            .map(|(entry, &Entry { key, .. })| Segment { entry, key, shared: None, redact: self.redacts(key) })
            .collect();
        let key = self.keys.template(&segments, &key::window_segment(window)).fill(entries, None, arena);
        (Limit::new(Algorithm::FixedWindow, count.into(), window, None), key)
    }

    /// A request's value as it may be shown: hashed if a node with its key has `redact`, else lossy UTF-8.
    pub fn shown<'a>(&self, entry: Entry<'a>) -> Cow<'a, str> {
        if self.redacts(entry.key) { key::hashed(entry.value).into() } else { String::from_utf8_lossy(entry.value) }
    }

    pub fn redacts(&self, key: &[u8]) -> bool {
        self.redacted.contains_key(key)
    }
}
