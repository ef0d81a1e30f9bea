//! What the cores have counted, by domain, rule and request value. Rows are found by name, so they outlive a reload.

mod table;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use table::{Name, Table};

use self::table::{SLOTS, View};
use self::tally::Tally;
use super::TelemetrySettings;
use crate::limiter::{BucketOutcome, Rejection};
use crate::rules::{Domain, LiveRules, Policy, Rule, RuleSet};
use crate::store::StoreError;

pub const MAX_DOMAINS: usize = 1000;
/// A request value that has been quiet this long gives up its row, if others are waiting for one.
const VALUE_IDLE_TIME: Duration = Duration::from_secs(3600);

pub const POLICIES: [Policy; 5] = [Policy::Local, Policy::Share, Policy::Allow, Policy::Deny, Policy::Error];

/// Where each count is in its row. Rows of domains, rules and values all start with one for each outcome.
pub mod slot {
    use super::{BucketOutcome, POLICIES, Policy, Rejection, StoreError};

    const OUTCOMES: usize = BucketOutcome::ALL.len();

    // A domain's row.
    pub const UNMATCHED: usize = OUTCOMES;
    pub const REPEATED: usize = OUTCOMES + 1;
    pub const LAGGING: usize = OUTCOMES + 2;
    pub const SHADOW_MODE: usize = OUTCOMES + 3;

    // A rule's or a value's row.
    pub const NEAR_LIMIT: usize = OUTCOMES;
    /// The first of one for each kind of hit.
    pub const HITS: usize = OUTCOMES + 1;

    // The replica's row, which starts with the failures.
    pub const UNKNOWN_DOMAIN: usize = StoreError::ALL.len() * POLICIES.len();
    /// The first of one for each cause.
    pub const REJECTED: usize = UNKNOWN_DOMAIN + 1;
    pub const REPLICA_SLOTS: usize = REJECTED + Rejection::ALL.len();

    pub fn failure(fault: StoreError, policy: Policy) -> usize {
        fault as usize * POLICIES.len() + policy as usize
    }
}

pub type Shard = tally::Shard<SLOTS>;

pub struct Counts {
    pub replica: Tally<{ slot::REPLICA_SLOTS }>,
    pub domains: Arc<Table>,
    pub rules: Arc<Table>,
    pub values: Arc<Table>,
    live: LiveRules,
    /// The rules that the rows were last checked against.
    checked: Mutex<Weak<RuleSet>>,
    /// Rises when rows go, which tells each thread to look its rows up again.
    removals: AtomicU64,
}

impl Counts {
    pub fn new(live: LiveRules, settings: &TelemetrySettings) -> Counts {
        Counts {
            replica: Tally::default(),
            domains: Table::new(MAX_DOMAINS),
            rules: Table::new(settings.metrics_max_rules as usize),
            values: Table::new(settings.metrics_max_values as usize),
            live,
            checked: Mutex::default(),
            removals: AtomicU64::new(0),
        }
    }

    pub fn for_thread(self: &Arc<Self>, thread: usize) -> ThreadCounts {
        ThreadCounts {
            replica: self.replica.shard(thread),
            domains: Indexed { view: View::new(&self.domains, thread), by_index: Vec::new() },
            rules: Indexed { view: View::new(&self.rules, thread), by_index: Vec::new() },
            values: View::new(&self.values, thread),
            indexed_for: Weak::new(),
            removals: 0,
            shared: self.clone(),
        }
    }

    /// Frees the rows of rules that are gone and of idle values. Readers call it, so a reload costs the cores nothing.
    pub fn prune(&self, now: Instant) {
        let mut checked = self.checked.lock();
        let current = Arc::clone(&self.live.current());
        let mut removed = false;
        if checked.as_ptr() != Arc::as_ptr(&current) {
            *checked = Arc::downgrade(&current);
            removed = self.remove_all_but(&current);
        }
        if self.values.is_full() {
            removed |= self.values.remove_if(|row| now.duration_since(row.last_active(now)) >= VALUE_IDLE_TIME);
        }
        if removed {
            self.removals.fetch_add(1, Ordering::Release);
        }
    }

    fn remove_all_but(&self, rules: &RuleSet) -> bool {
        let mut by_id = HashMap::new();
        for domain in rules.domains() {
            let all = domain.rules().chain([&domain.override_rule]);
            by_id.extend(all.map(|rule| ((domain.name.as_str(), rule.id.as_str()), rule)));
        }
        let rule = |name: &Name| by_id.get(&(name.domain.as_str(), name.rule.as_str())).copied();
        self.domains.remove_if(|row| rules.domain(row.name.domain.as_bytes()).is_none())
            | self.rules.remove_if(|row| rule(&row.name).is_none_or(|rule| path_of(rule) != row.name.path))
            | self.values.remove_if(|row| rule(&row.name).is_none())
    }
}

/// One thread's way to its shards.
pub struct ThreadCounts {
    pub replica: Arc<tally::Shard<{ slot::REPLICA_SLOTS }>>,
    domains: Indexed,
    rules: Indexed,
    values: View,
    /// Weak, so that its address is not reused and yet replaced rules are freed.
    indexed_for: Weak<RuleSet>,
    removals: u64,
    shared: Arc<Counts>,
}

struct Indexed {
    view: View,
    by_index: Vec<Option<Arc<Shard>>>,
}

impl ThreadCounts {
    /// Call it before asking for the shards of a domain or rule of `rules`.
    #[inline]
    pub fn follow(&mut self, rules: &Arc<RuleSet>) {
        let removals = self.shared.removals.load(Ordering::Acquire);
        if self.indexed_for.as_ptr() != Arc::as_ptr(rules) || removals != self.removals {
            self.start_over(rules, removals);
        }
    }

    #[cold]
    fn start_over(&mut self, rules: &Arc<RuleSet>, removals: u64) {
        if removals != self.removals {
            self.domains.view.clear();
            self.rules.view.clear();
            self.values.clear();
        }
        self.domains.by_index.clear();
        self.rules.by_index.clear();
        (self.indexed_for, self.removals) = (Arc::downgrade(rules), removals);
        // A call that outlasts a reload can bring back the row of a rule that is gone.
        if !Arc::ptr_eq(&self.shared.live.current(), rules)
            && let Some(mut checked) = self.shared.checked.try_lock()
        {
            *checked = Weak::new();
        }
    }

    #[inline]
    pub fn domain(&mut self, domain: &Domain) -> &Shard {
        self.domains.shard(domain.index, |view| view.find(Name { domain: &domain.name, rule: "", path: "" }))
    }

    #[inline]
    pub fn rule(&mut self, domain: &Domain, rule: &Rule) -> &Shard {
        self.rules
            .shard(rule.index, |view| view.find(Name { domain: &domain.name, rule: &rule.id, path: &path_of(rule) }))
    }

    /// The row of a path with request values in it, or else the overflow row.
    pub fn value(&mut self, domain: &Domain, rule: &Rule, levels: &[String]) -> Result<Arc<Shard>, &Shard> {
        let name = Name { domain: domain.name.as_str(), rule: &rule.id, path: &levels.join(".") };
        self.values.find(name).ok_or(&self.values.overflow)
    }
}

impl Indexed {
    #[inline]
    fn shard(&mut self, index: usize, find: impl FnOnce(&mut View) -> Option<Arc<Shard>>) -> &Shard {
        if index >= self.by_index.len() {
            self.by_index.resize(index + 1, None);
        }
        self.by_index[index].get_or_insert_with(|| find(&mut self.view).unwrap_or_else(|| self.view.overflow.clone()))
    }
}

fn path_of(rule: &Rule) -> String {
    match rule.stat_path() {
        [] => rule.id.clone(),
        levels => levels.join("."),
    }
}
