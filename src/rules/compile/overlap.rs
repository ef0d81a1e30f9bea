//! Finds rules that can reach the same key.
//!
//! Rules that stand in for one another share keys by design, so that a tenant who moves to another keeps its usage.
//! But a trial must stay out of a bucket that is in use, and two limits of one descriptor cannot share one.

use std::collections::{HashMap, HashSet};

use crate::rules::Rule;
use crate::rules::canary::Gate;
use crate::rules::finding::Findings;
use crate::rules::matcher::Matcher;
use crate::rules::tree::Node;

/// Past this many comparisons for one rule or one list, an overlap is assumed, which keeps loading linear.
const MAX_COMPARED: usize = 64;

pub fn resolve(nodes: &mut [Node], tenant_key: &str, findings: &mut Findings) {
    let rules = || nodes.iter().flat_map(Node::rules);
    if !rules().any(|rule| rule.is_trial() || ends_unkeyed(rule)) {
        return;
    }
    let mut groups: HashMap<String, Vec<&Rule>> = HashMap::new();
    for rule in rules() {
        groups.entry(rule.template.outline()).or_default().push(rule);
    }
    let mut apart = HashSet::new();
    for group in groups.values().map(|rules| Group::new(rules)) {
        let has_unkeyed = group.rules.iter().any(|rule| rule.path.iter().any(|step| !step.keyed));
        for &rule in group.rules {
            // A shadow `rate_limit` takes the place of the others, unless `keyed: false` lets them meet.
            let runs_beside = rule.is_trial() && (has_unkeyed || !(rule.shadow && rule.is_rate_limit));
            if runs_beside && (is_enforced_on_own_key(rule, tenant_key) || group.may_reach_key_of(rule)) {
                apart.insert(rule.id.clone());
            }
            if ends_unkeyed(rule)
                && let Some(above) = group.rivals(rule).take(MAX_COMPARED).find(|other| apply_together(other, rule))
            {
                report_shared_key(rule, above, findings);
            }
        }
    }
    for rule in nodes.iter_mut().flat_map(Node::rules_mut) {
        rule.trial_apart = apart.contains(&rule.id);
    }
}

pub fn report_shared_key(rule: &Rule, other: &Rule, findings: &mut Findings) {
    let message = format!("this limit would share its bucket with the one at {}", other.origin);
    findings.error(rule.origin.clone(), message, "give each a `name` of its own");
}

/// Rules whose keys differ only in the values.
struct Group<'r> {
    rules: &'r [&'r Rule],
    holes: Vec<Hole<'r>>,
}

/// Which rules can put which value in one place of the key.
#[derive(Default)]
struct Hole<'r> {
    by_value: HashMap<&'r str, Vec<&'r Rule>>,
    open: Vec<&'r Rule>,
}

impl<'r> Group<'r> {
    fn new(rules: &'r [&'r Rule]) -> Group<'r> {
        let mut holes: Vec<_> = rules[0].template.entries().map(|_| Hole::default()).collect();
        for &rule in rules {
            for (hole, matcher) in holes.iter_mut().zip(matchers(rule)) {
                match listed(matcher) {
                    Some(values) => values.iter().for_each(|value| hole.by_value.entry(value).or_default().push(rule)),
                    None => hole.open.push(rule),
                }
            }
        }
        Group { rules, holes }
    }

    /// The other rules that are left after ruling out as many as one place of the key can.
    fn rivals(&self, rule: &'r Rule) -> impl Iterator<Item = &'r Rule> {
        let choices = self.holes.iter().zip(matchers(rule)).filter_map(|(hole, matcher)| {
            let same_value = listed(matcher)?.iter().filter_map(|value| hole.by_value.get(value.as_str()));
            Some(same_value.chain([&hole.open]).map(Vec::as_slice).collect::<Vec<_>>())
        });
        let fewest = choices.min_by_key(|lists| lists.iter().map(|list| list.len()).sum::<usize>());
        let lists = fewest.unwrap_or_else(|| vec![self.rules]);
        lists.into_iter().flatten().copied().filter(move |other| !std::ptr::eq(*other, rule))
    }

    fn may_reach_key_of(&self, rule: &'r Rule) -> bool {
        let at_hole = |(a, b)| is_long(a) || is_long(b) || may_overlap(a, b);
        let overlaps = |other: &'r Rule| matchers(rule).zip(matchers(other)).all(at_hole);
        self.rivals(rule).enumerate().any(|(compared, other)| compared >= MAX_COMPARED || overlaps(other))
    }
}

fn ends_unkeyed(rule: &Rule) -> bool {
    rule.path.last().is_some_and(|step| !step.keyed)
}

/// Whether chosen and unchosen callers of a canary can meet in one bucket.
fn is_enforced_on_own_key(rule: &Rule, tenant_key: &str) -> bool {
    let tenant = rule.path.iter().find(|step| step.key == tenant_key);
    matches!(rule.gate, Gate::Canary(_)) && !tenant.is_some_and(|step| step.keyed && step.shared.is_none())
}

/// Whether one descriptor can be held to both. Only the last node's `rate_limit` counts, so those never are.
fn apply_together(above: &Rule, below: &Rule) -> bool {
    let mut steps = above.path.iter().zip(below.path.iter());
    !above.shadow
        && !below.shadow
        && !below.is_rate_limit
        && above.depth() < below.depth()
        && steps.all(|(a, b)| a.key == b.key && (std::sync::Arc::ptr_eq(a, b) || may_overlap(&a.matcher, &b.matcher)))
}

/// For each value in the key, what it matched.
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
