//! Says why a descriptor gets the limits that it does.

use std::ops::ControlFlow;

use bytes::BytesMut;
use serde::Serialize;

use super::canary::{CanaryMembership, Enforcement};
use super::matcher::Matcher;
use super::tree::{Children, Node};
use super::{Domain, Entry, Matches, Mode, Origin, Policy, Rule};

/// What `tidegate explain` prints for one descriptor.
#[derive(Serialize)]
pub struct Explanation<'r> {
    pub domain: &'r str,
    pub version: u64,
    pub mode: Mode,
    /// Every node that matches, each followed by its children, the most specific first.
    pub nodes: Vec<MatchedNode>,
    pub buckets: Vec<ReachedBucket<'r>>,
    /// `None` leaves it to `ON_FAILURE`.
    pub on_failure: Option<Policy>,
    pub names_slot: bool,
    pub marks_report: bool,
}

/// A node that matches one entry, and the effect that it has.
#[derive(Serialize)]
pub struct MatchedNode {
    /// The top level is 1.
    pub depth: usize,
    pub entry: String,
    pub matched_by: String,
    #[serde(flatten)]
    pub origin: Origin,
    pub effects: Vec<String>,
}

/// A bucket that the descriptor is charged to.
#[derive(Serialize)]
pub struct ReachedBucket<'r> {
    pub rule: &'r str,
    pub limit: String,
    /// Whether it can refuse this descriptor.
    pub enforced: bool,
    pub cost: u64,
    #[serde(flatten)]
    pub origin: &'r Origin,
    pub key: String,
}

impl Domain {
    pub fn explain(&self, entries: &[Entry<'_>]) -> Explanation<'_> {
        let matches = self.lookup(entries, None);
        let entries = &entries[..entries.len() - usize::from(matches.names_slot || matches.marks_report)];
        let mut explainer = Explainer { domain: self, entries, matches: &matches, nodes: Vec::new() };
        explainer.descend(&self.children, 0);

        let charged = matches.reached().filter(|(rule, ..)| !matches.marks_report || rule.limit.allows_debt());
        let buckets = charged.map(|(rule, unenforced, cost)| ReachedBucket {
            rule: &rule.id,
            limit: rule.describe(),
            enforced: !unenforced && !rule.shadow && self.mode == Mode::Enforce,
            cost,
            origin: &rule.origin,
            key: rule.key(entries, unenforced, &mut BytesMut::new()).to_string(),
        });
        Explanation {
            domain: &self.name,
            version: self.version,
            mode: self.mode,
            nodes: explainer.nodes,
            buckets: buckets.collect(),
            on_failure: matches.on_failure,
            names_slot: matches.names_slot,
            marks_report: matches.marks_report,
        }
    }
}

/// Visits every matching node, and takes its effect from the result of the real lookup.
struct Explainer<'t, 'r> {
    domain: &'t Domain,
    entries: &'t [Entry<'t>],
    matches: &'t Matches<'r>,
    nodes: Vec<MatchedNode>,
}

impl Explainer<'_, '_> {
    fn descend(&mut self, children: &Children, level: usize) {
        let Some(&entry) = self.entries.get(level) else { return };
        let Some(siblings) = children.get(entry.key) else { return };
        let _ = siblings.index.find(entry.value, |id| {
            let node = &self.domain.nodes[id];
            let selector = node.selector();
            self.nodes.push(MatchedNode {
                depth: level + 1,
                entry: format!("{}={}", selector.key, self.domain.shown(entry)),
                matched_by: match &selector.matcher {
                    Matcher::Any => "any value".into(),
                    Matcher::Value(_) if selector.matcher.exact().is_some() => "exact value".into(),
                    Matcher::Value(pattern) => format!("wildcard {}", selector.shown(pattern)),
                    Matcher::Values(_) => "one of values".into(),
                    Matcher::Regex(pattern) => format!("regex {}", selector.shown(pattern)),
                    Matcher::Cidr(_) => "cidr".into(),
                },
                origin: selector.origin.clone(),
                effects: self.limit_effects(node).into_iter().chain(self.setting_effects(node)).collect(),
            });
            self.descend(&node.children, level + 1);
            ControlFlow::Continue(())
        });
    }

    fn limit_effects(&self, node: &Node) -> Vec<String> {
        let has_any = |reached: &[&Rule]| node.rules().any(|own| reached.iter().any(|rule| rule.index == own.index));
        let of_limits = |reached: &[&Rule]| node.limits.is_some() && has_any(reached);
        let limits = match (of_limits(&self.matches.enforced), of_limits(&self.matches.shadow)) {
            (true, true) => "limits apply, some in shadow",
            (true, false) => "limits apply",
            (false, true) => "limits in shadow",
            (false, false) if node.limits().is_empty() => "exempts from less specific limits",
            (false, false) => "limits replaced by a more specific node's",
        };
        let limits = node.limits.as_ref().map(|_| limits);

        let rate_limit = node.rate_limit.as_deref().map(|own| {
            let is_reached = self.matches.rate_limit.is_some_and(|reached| std::ptr::eq(reached, own));
            match &own.rule {
                None if is_reached => "unlimited",
                Some(rule) if is_reached && !rule.shadow => "rate_limit applies",
                _ if is_reached || has_any(self.matches.unenforced_rate_limit.as_slice()) => "rate_limit in shadow",
                _ if node.path.len() < self.entries.len() => "rate_limit unused: the descriptor goes on",
                _ => "rate_limit unused: another node was chosen",
            }
        });
        limits.into_iter().chain(rate_limit).map(String::from).collect()
    }

    fn setting_effects(&self, node: &Node) -> Vec<String> {
        let membership = CanaryMembership::new(self.domain, self.entries, None);
        let of_limits = node.limits().iter().map(|rule| &rule.enforcement);
        let mut effects = node.settings();
        for enforcement in of_limits.chain([&node.enforcement]) {
            if let Enforcement::Canary(canary) = enforcement {
                let verdict = if membership.is_in(canary) { "chosen" } else { "not chosen" };
                effects.push(format!("{verdict} by the {}% canary", canary.percent));
            }
        }
        effects.dedup();
        effects
    }
}
