//! The compiled rules of a domain.

use std::borrow::Cow;
use std::ops::BitOrAssign;
use std::sync::Arc;

use super::canary::{Canary, Gate};
use super::key::{self, Segment};
use super::matcher::{Matcher, Table, ValueIndex};
use super::{Origin, Policy, RateLimit, Rule};

/// Levels of nested `descriptors`: one bit each in [`Depths`].
pub(super) const MAX_DEPTH: usize = u32::BITS as usize;

/// A position in `Domain::nodes`, which are in file order.
pub(super) type NodeId = usize;

/// One item of `descriptors`.
pub(super) struct Node {
    /// From the top level down to this node's own step.
    pub path: Arc<[Arc<Step>]>,
    /// Governs `cost`, `on_failure`, `rate_limit` and an empty `limits`; each limit has its own.
    pub gate: Gate,
    pub limits: Option<Box<[Rule]>>,
    pub rate_limit: Option<Box<RateLimit>>,
    pub cost: Option<u64>,
    pub on_failure: Option<Policy>,
    pub children: Children,
    /// What this node and those below it offer.
    pub offers: Depths,
    pub presence: Presence,
}

/// The nodes for the next entry, by its key.
pub(super) type Children = Table<Siblings>;

/// Nodes that have one parent and one key.
pub(super) struct Siblings {
    pub index: ValueIndex,
    pub offers: Depths,
}

/// For each thing that a lookup seeks, a bit for each level, the top one lowest.
#[derive(Clone, Copy, Default)]
pub(super) struct Depths {
    pub limits: u32,
    pub cost: u32,
    pub on_failure: u32,
    pub rate_limit: u32,
}

/// For whom the search for a `rate_limit` sees a node. One that only holds trials must not hide its siblings.
#[derive(Clone)]
pub(super) enum Presence {
    Everyone,
    /// Those chosen by any of these, which have different depths.
    Chosen(Vec<Canary>),
}

/// How a node matches its entry, and what the entry adds to keys and stat names.
pub(super) struct Step {
    pub origin: Origin,
    pub key: String,
    pub matcher: Matcher,
    /// Names the node among its siblings.
    pub label: String,
    /// Under `share_threshold`, what stands for the value in keys.
    pub shared: Option<String>,
    pub keyed: bool,
    pub redact: bool,
    pub detailed_metric: bool,
    pub value_to_metric: bool,
}

impl Node {
    pub fn step(&self) -> &Step {
        &self.path[self.path.len() - 1]
    }

    /// Unique in the domain.
    pub fn id(&self) -> String {
        self.path.iter().map(|step| step.label.as_str()).collect::<Vec<_>>().join(":")
    }

    /// What it says of cost, failure and keys, in words.
    pub fn settings(&self) -> Vec<String> {
        let settings = [
            self.cost.map(|cost| format!("cost {cost}")),
            self.on_failure.map(|policy| format!("on_failure {policy}")),
            self.step().shared.as_ref().map(|_| "values share a bucket".into()),
            (!self.step().keyed).then(|| "not keyed".into()),
        ];
        settings.into_iter().flatten().collect()
    }

    pub fn limits(&self) -> &[Rule] {
        self.limits.as_deref().unwrap_or_default()
    }

    pub fn window(&self) -> Option<&Rule> {
        self.rate_limit.as_ref()?.rule.as_ref()
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.window().into_iter().chain(self.limits())
    }

    pub fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        let window = self.rate_limit.as_mut().and_then(|rate_limit| rate_limit.rule.as_mut());
        window.into_iter().chain(self.limits.iter_mut().flatten())
    }
}

impl Depths {
    /// Whether this has limits, a cost or a policy at a level that `settled` lacks.
    #[inline]
    pub fn adds_to(&self, settled: &Depths) -> bool {
        self.limits & !settled.limits | self.cost & !settled.cost | self.on_failure & !settled.on_failure != 0
    }
}

impl BitOrAssign for Depths {
    fn bitor_assign(&mut self, other: Depths) {
        self.limits |= other.limits;
        self.cost |= other.cost;
        self.on_failure |= other.on_failure;
        self.rate_limit |= other.rate_limit;
    }
}

impl Presence {
    pub const NOBODY: Presence = Presence::Chosen(Vec::new());

    pub fn admit(&mut self, gate: &Gate) {
        match gate {
            Gate::Enforced => *self = Presence::Everyone,
            Gate::Shadow => {}
            Gate::Canary(canary) => self.admit_chosen(canary),
        }
    }

    pub fn include(&mut self, other: &Presence) {
        match other {
            Presence::Everyone => *self = Presence::Everyone,
            Presence::Chosen(canaries) => canaries.iter().for_each(|canary| self.admit_chosen(canary)),
        }
    }

    fn admit_chosen(&mut self, canary: &Canary) {
        if let Presence::Chosen(canaries) = self {
            match canaries.iter_mut().find(|known| known.depth == canary.depth) {
                Some(known) => known.include(canary),
                None => canaries.push(canary.clone()),
            }
        }
    }
}

impl Step {
    /// What this step adds to a key, if it is the `entry`th of its path.
    pub fn segment(&self, entry: usize) -> Option<Segment<'_>> {
        let (key, shared) = (self.key.as_bytes(), self.shared.as_deref());
        self.keyed.then_some(Segment { entry, key, shared, redact: self.redact })
    }

    /// Text of this step's matcher as it may be shown.
    pub fn shown<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.redact { key::hashed(text.as_bytes()).into() } else { text.into() }
    }

    pub fn stat_name(&self) -> String {
        match self.matcher.first() {
            Some(value) => format!("{}_{}", self.key, self.shown(&value)),
            None => self.key.clone(),
        }
    }
}
