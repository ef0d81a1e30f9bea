//! Finds rules that can reach the same key.
//!
//! Sibling rules share keys by design, so that a tenant who moves from one to another keeps its usage. But an
//! unenforced rule must not charge a bucket that another rule uses, and two limits of one descriptor cannot share one.

use std::collections::{HashMap, HashSet};

use crate::rules::Rule;
use crate::rules::canary::Enforcement;
use crate::rules::finding::Findings;
use crate::rules::matcher::Matcher;
use crate::rules::tree::Node;

/// Past this many comparisons for one rule or one list, an overlap is assumed, which keeps loading linear.
const MAX_COMPARED: usize = 64;

pub fn resolve(nodes: &mut [Node], tenant_key: &str, findings: &mut Findings) {
    let rules = || nodes.iter().flat_map(Node::rules);
    if !rules().any(|rule| rule.is_shadow_or_canary() || ends_unkeyed(rule)) {
        return;
    }
    let mut groups: HashMap<String, Vec<&Rule>> = HashMap::new();
    for rule in rules() {
        groups.entry(rule.template.outline()).or_default().push(rule);
    }
    let mut needs_shadow_key = HashSet::new();
    for group in groups.values().map(|rules| KeyGroup::new(rules)) {
        let has_unkeyed = group.rules.iter().any(|rule| rule.path.iter().any(|selector| !selector.keyed));
        for &rule in group.rules {
            // A shadow `rate_limit` is matched instead of its siblings, unless `keyed: false` gives them one key.
            let runs_beside = rule.is_shadow_or_canary() && (has_unkeyed || !(rule.shadow && rule.is_rate_limit));
            if runs_beside && (is_enforced_on_own_key(rule, tenant_key) || group.may_reach_key_of(rule)) {
                needs_shadow_key.insert(rule.id.clone());
            }
            if ends_unkeyed(rule)
                && let Some(above) = group.candidates(rule).take(MAX_COMPARED).find(|other| apply_together(other, rule))
            {
                report_shared_key(rule, above, findings);
            }
        }
    }
    for rule in nodes.iter_mut().flat_map(Node::rules_mut) {
        rule.needs_shadow_key = needs_shadow_key.contains(&rule.id);
    }
}

pub fn report_shared_key(rule: &Rule, other: &Rule, findings: &mut Findings) {
    let message = format!("this limit would share its bucket with the one at {}", other.origin);
    findings.error(rule.origin.clone(), message, "give each a `name` of its own");
}

/// Rules whose keys differ only in the values.
struct KeyGroup<'r> {
    rules: &'r [&'r Rule],
    positions: Vec<ValueRules<'r>>,
}

/// For one value in the key, the rules that list each exact value, and the rules that may match any.
#[derive(Default)]
struct ValueRules<'r> {
    by_value: HashMap<&'r str, Vec<&'r Rule>>,
    open: Vec<&'r Rule>,
}

impl<'r> KeyGroup<'r> {
    fn new(rules: &'r [&'r Rule]) -> KeyGroup<'r> {
        let mut positions: Vec<_> = rules[0].template.entries().map(|_| ValueRules::default()).collect();
        for &rule in rules {
            for (position, matcher) in positions.iter_mut().zip(matchers(rule)) {
                match listed(matcher) {
                    Some(values) => {
                        values.iter().for_each(|value| position.by_value.entry(value).or_default().push(rule))
                    }
                    None => position.open.push(rule),
                }
            }
        }
        KeyGroup { rules, positions }
    }

    /// The other rules that may share a key with `rule`, narrowed by the value position that excludes the most.
    fn candidates(&self, rule: &'r Rule) -> impl Iterator<Item = &'r Rule> {
        let choices = self.positions.iter().zip(matchers(rule)).filter_map(|(position, matcher)| {
            let same_value = listed(matcher)?.iter().filter_map(|value| position.by_value.get(value.as_str()));
            Some(same_value.chain([&position.open]).map(Vec::as_slice).collect::<Vec<_>>())
        });
        let fewest = choices.min_by_key(|lists| lists.iter().map(|list| list.len()).sum::<usize>());
        let lists = fewest.unwrap_or_else(|| vec![self.rules]);
        lists.into_iter().flatten().copied().filter(move |other| !std::ptr::eq(*other, rule))
    }

    fn may_reach_key_of(&self, rule: &'r Rule) -> bool {
        let at_position = |(a, b)| is_long(a) || is_long(b) || may_overlap(a, b);
        let overlaps = |other: &'r Rule| matchers(rule).zip(matchers(other)).all(at_position);
        self.candidates(rule).enumerate().any(|(compared, other)| compared >= MAX_COMPARED || overlaps(other))
    }
}

fn ends_unkeyed(rule: &Rule) -> bool {
    rule.path.last().is_some_and(|selector| !selector.keyed)
}

/// Whether tenants inside and outside a canary can reach the same bucket.
fn is_enforced_on_own_key(rule: &Rule, tenant_key: &str) -> bool {
    let tenant = rule.path.iter().find(|selector| selector.key == tenant_key);
    matches!(rule.enforcement, Enforcement::Canary(_))
        && !tenant.is_some_and(|selector| selector.keyed && selector.shared.is_none())
}

/// Whether both rules can apply to one descriptor. A `rate_limit` applies only where a descriptor ends.
fn apply_together(above: &Rule, below: &Rule) -> bool {
    let mut selectors = above.path.iter().zip(below.path.iter());
    !above.shadow
        && !below.shadow
        && !below.is_rate_limit
        && above.depth() < below.depth()
        && selectors
            .all(|(a, b)| a.key == b.key && (std::sync::Arc::ptr_eq(a, b) || may_overlap(&a.matcher, &b.matcher)))
}

/// The matcher of each value in the rule's key.
fn matchers(rule: &Rule) -> impl Iterator<Item = &Matcher> {
    rule.template.entries().map(|entry| &rule.path[entry].matcher)
}

/// The values of a matcher that has few, and no wildcard.
fn listed(matcher: &Matcher) -> Option<&[String]> {
    if is_long(matcher) { None } else { matcher.exact() }
}

fn is_long(matcher: &Matcher) -> bool {
    matcher.values().len() > MAX_COMPARED || matches!(matcher, Matcher::Cidr(networks) if networks.len() > MAX_COMPARED)
}

fn may_overlap(a: &Matcher, b: &Matcher) -> bool {
    match (a.exact(), b.exact()) {
        (Some(values), _) => values.iter().any(|value| b.may_match(value)),
        (_, Some(values)) => values.iter().any(|value| a.may_match(value)),
        _ => true,
    }
}
