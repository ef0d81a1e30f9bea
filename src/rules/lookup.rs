//! The walk from a descriptor to its limits.
//!
//! One depth-first walk, most specific sibling first, answers everything. `limits`, `cost` and `on_failure` go to the
//! first node met at each level that has them. `rate_limit` is only found along the first choice at every level.

use std::ops::ControlFlow;

use smallvec::SmallVec;

use super::canary::{Caller, Gate};
use super::tree::{Children, Depths, MAX_DEPTH, Node, Presence};
use super::{Domain, Entry, Policy, RateLimit, Rule};
use crate::bucket::Algorithm;

const SLOT_KEY: &[u8] = b"slot";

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
    /// The cost were everything enforced.
    pub shadow_cost: u64,
    /// The deepest node's, else the file's.
    pub on_failure: Option<Policy>,
    /// Whether the last entry names a concurrency slot, and so took no part.
    pub names_slot: bool,
}

impl<'r> Matches<'r> {
    /// Each rule with a bucket, whether that bucket is on trial, and what one hit costs there.
    pub fn reached(&self) -> impl Iterator<Item = (&'r Rule, bool, u64)> {
        (self.enforced.iter().map(|&rule| (rule, false, self.cost)))
            .chain(self.rate_limit.and_then(|rate_limit| Some((rate_limit.rule.as_ref()?, false, 1))))
            .chain(self.shadow.iter().map(|&rule| (rule, true, self.shadow_cost)))
            .chain(self.trial_rate_limit.map(|rule| (rule, true, 1)))
    }
}

impl Domain {
    /// `request_tenant` places the descriptor in a canary when it has no tenant entry of its own.
    pub fn lookup(&self, entries: &[Entry<'_>], request_tenant: Option<&[u8]>) -> Matches<'_> {
        if let [rest @ .., Entry { key: SLOT_KEY, .. }] = entries {
            let matches = self.walk(rest, request_tenant);
            let counts_slots = |rule: &&Rule| rule.limit.algorithm() == Algorithm::Concurrent;
            if matches.enforced.iter().chain(&matches.shadow).any(counts_slots) {
                return Matches { names_slot: true, ..matches };
            }
        }
        self.walk(entries, request_tenant)
    }

    fn walk(&self, entries: &[Entry<'_>], request_tenant: Option<&[u8]>) -> Matches<'_> {
        let mut matches = Matches { cost: 1, shadow_cost: 1, on_failure: self.on_failure, ..Matches::default() };
        if entries.is_empty() {
            return matches;
        }
        let last = if entries.len() <= MAX_DEPTH { 1 << (entries.len() - 1) } else { 0 };
        // Levels that the descriptor does not reach need no search.
        let beyond = !up_to(entries.len().min(MAX_DEPTH) - 1);
        let settled = Depths { limits: beyond, cost: beyond, on_failure: beyond, rate_limit: 0 };
        let caller = Caller::new(self, entries, request_tenant);
        let mut walk =
            Walk { nodes: &self.nodes, entries, caller, last, settled, trial: settled, matches: &mut matches };
        walk.descend(&self.children, 0, Choice { enforced: true, trial: self.has_canary_rate_limit });
        matches
    }
}

struct Walk<'r, 'w> {
    nodes: &'r [Node],
    entries: &'w [Entry<'w>],
    caller: Caller<'w>,
    /// The bit of the level where the descriptor ends.
    last: u32,
    /// The levels that an earlier node has answered for.
    settled: Depths,
    /// The same, were everything enforced. It always includes `settled`.
    trial: Depths,
    matches: &'w mut Matches<'r>,
}

/// Whether a node is on the path that leads to the `rate_limit`, now and were the caller chosen by every canary.
#[derive(Clone, Copy)]
struct Choice {
    enforced: bool,
    trial: bool,
}

impl Choice {
    fn any(self) -> bool {
        self.enforced || self.trial
    }
}

impl<'r> Walk<'r, '_> {
    fn descend(&mut self, children: &'r Children, level: usize, mut open: Choice) {
        let entry = self.entries[level];
        let Some(siblings) = children.get(entry.key) else { return };
        if siblings.offers.rate_limit & self.last == 0 {
            open = Choice { enforced: false, trial: false };
        }
        if !open.any() && !siblings.offers.adds_to(&self.settled) {
            return;
        }
        let _ = siblings.index.find(entry.value, |id| {
            let node = &self.nodes[id];
            let choice = self.choose(node, &mut open);
            self.take_from(node, level);
            if level + 1 == self.entries.len() {
                self.take_rate_limit(node, choice);
            } else if !node.children.is_empty() && (choice.any() || node.offers.adds_to(&self.settled)) {
                self.descend(&node.children, level + 1, choice);
            }
            match open.any() || siblings.offers.adds_to(&self.settled) {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        });
    }

    /// Gives `node` those of the `open` choices that see it.
    #[inline]
    fn choose(&self, node: &Node, open: &mut Choice) -> Choice {
        let choice = match &node.presence {
            Presence::Everyone => *open,
            Presence::Chosen(canaries) => Choice {
                enforced: open.enforced && canaries.iter().any(|canary| self.caller.is_chosen_by(canary)),
                trial: open.trial && !canaries.is_empty(),
            },
        };
        *open = Choice { enforced: open.enforced && !choice.enforced, trial: open.trial && !choice.trial };
        choice
    }

    #[inline]
    fn take_rate_limit(&mut self, node: &'r Node, choice: Choice) {
        let Some(rate_limit) = node.rate_limit.as_deref() else { return };
        let on_trial = matches!(node.gate, Gate::Canary(_)) && !self.caller.is_held_to(&node.gate);
        if on_trial && choice.trial {
            self.matches.trial_rate_limit = rate_limit.rule.as_ref();
        } else if !on_trial && choice.enforced {
            self.matches.rate_limit = Some(rate_limit);
        }
    }

    #[inline]
    fn take_from(&mut self, node: &'r Node, level: usize) {
        let bit = 1 << level;
        if let Some(limits) = node.limits.as_deref()
            && self.settled.limits & bit == 0
        {
            let mut speaks = limits.is_empty() && self.caller.is_held_to(&node.gate);
            for rule in limits {
                if self.caller.is_held_to(&rule.gate) {
                    speaks = true;
                    insert_by_depth(&mut self.matches.enforced, rule);
                } else if self.trial.limits & bit == 0 {
                    insert_by_depth(&mut self.matches.shadow, rule);
                }
            }
            self.trial.limits |= bit;
            if speaks {
                self.settled.limits |= bit;
            }
        }
        // The deepest cost and policy win, so they settle every level above too.
        if let Some(cost) = node.cost {
            if self.trial.cost & bit == 0 {
                self.matches.shadow_cost = cost;
                self.trial.cost |= up_to(level);
            }
            if self.settled.cost & bit == 0 && self.caller.is_held_to(&node.gate) {
                self.matches.cost = cost;
                self.settled.cost |= up_to(level);
            }
        }
        if node.on_failure.is_some() && self.settled.on_failure & bit == 0 && self.caller.is_held_to(&node.gate) {
            self.matches.on_failure = node.on_failure;
            self.settled.on_failure |= up_to(level);
        }
    }
}

/// The bits of `level` and all above it.
fn up_to(level: usize) -> u32 {
    u32::MAX >> (MAX_DEPTH - 1 - level)
}

#[inline]
fn insert_by_depth<'r, A: smallvec::Array<Item = &'r Rule>>(rules: &mut SmallVec<A>, rule: &'r Rule) {
    match rules.iter().position(|other| other.depth() > rule.depth()) {
        Some(position) => rules.insert(position, rule),
        None => rules.push(rule),
    }
}
