//! One load of the rule files, and its domains.

use std::borrow::Cow;
use std::fmt::Write;
use std::path::Path;

use bytes::BytesMut;
use smallvec::SmallVec;

use super::canary::Gate;
use super::files::{Location, Source};
use super::finding::Findings;
use super::format::{self, Manifests};
use super::key::{self, KeySpace, Segment};
use super::matcher::Table;
use super::tree::{Children, Node};
use super::{Capabilities, Entry, Finding, LoadError, Mode, Origin, Policy, Rule, RuleSettings, compile, period};
use crate::bucket::{Algorithm, Key, Limit, Period};

/// One immutable load of all the files.
pub struct RuleSet {
    domains: Vec<Domain>,
    by_name: Table<usize>,
    key_prefix: String,
    warnings: Vec<Finding>,
}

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
    /// Loads for review, away from the service: with every capability, and from ConfigMap manifests too.
    pub fn review(settings: &RuleSettings) -> Result<RuleSet, LoadError> {
        let location = settings.location();
        let sources = location.read()?;
        if sources.is_empty() {
            return Err(no_files(&location));
        }
        RuleSet::build(&sources, settings, Capabilities::ALL, Manifests::Open)
    }

    /// One file's text with default settings and every capability.
    pub fn parse(text: &str) -> Result<RuleSet, LoadError> {
        let source = Source { path: Path::new("rules.yaml").into(), bytes: text.into() };
        RuleSet::build(&[source], &RuleSettings::default(), Capabilities::ALL, Manifests::Refuse)
    }

    pub(super) fn build(
        sources: &[Source],
        settings: &RuleSettings,
        capabilities: Capabilities,
        manifests: Manifests,
    ) -> Result<RuleSet, LoadError> {
        let mut findings = Findings::default();
        let files = format::read(sources, capabilities, manifests, &mut findings);
        let key_prefix = key::prefix(&settings.cache_key_prefix);
        let mut domains = compile::domains(files, settings, &key_prefix, &mut findings);
        let warnings = findings.finish()?;
        let mut rule_count = 0;
        for (index, domain) in domains.iter_mut().enumerate() {
            domain.index = index;
            for rule in domain.nodes.iter_mut().flat_map(Node::rules_mut).chain([&mut domain.override_rule]) {
                rule.index = rule_count;
                rule_count += 1;
            }
        }
        let by_name = domains.iter().map(|domain| (domain.name.as_bytes().into(), domain.index)).collect();
        Ok(RuleSet { domains, by_name, key_prefix, warnings })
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

    /// What loads, but is probably not meant.
    pub fn warnings(&self) -> &[Finding] {
        &self.warnings
    }

    /// The text of `/rlconfig`.
    pub fn dump(&self) -> String {
        let mut text = String::new();
        for (domain, node) in self.domains.iter().flat_map(|domain| domain.nodes.iter().map(move |node| (domain, node)))
        {
            let path = node.path.iter().fold(domain.name.clone(), |path, step| path + "." + &step.stat_name());
            if let Some(rate_limit) = &node.rate_limit {
                let limit = node.window().map(|rule| rule.limit);
                let unit =
                    period::UNITS.iter().find(|(_, unit)| Some(unit.micros()) == limit.map(|l| l.period().micros()));
                let _ = writeln!(
                    text,
                    "{path}: unit={} requests_per_unit={}, shadow_mode: {}, quota_mode: {}",
                    unit.map_or("unknown", |(name, _)| name).to_ascii_uppercase(),
                    limit.map_or(0, |limit| limit.count()),
                    matches!(node.gate, Gate::Shadow),
                    rate_limit.quota,
                );
            }
            for rule in node.limits() {
                let _ = writeln!(text, "{path}: {}, shadow_mode: {}", rule.describe(), rule.shadow);
            }
        }
        text
    }
}

pub(super) fn no_files(location: &Location) -> LoadError {
    LoadError::one(
        Origin::whole(&location.path),
        "the folder has no rule files",
        "hidden and backup files are not read",
    )
}

impl Domain {
    /// Every rule, `override_rule` excepted, in file order.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.nodes.iter().flat_map(Node::rules)
    }

    /// The limit and key of a descriptor's own `limit`; `unit` has months as `Period::Months`.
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

    fn redacts(&self, key: &[u8]) -> bool {
        self.redacted.contains_key(key)
    }
}
