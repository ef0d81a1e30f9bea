//! Holds the counters by domain, rule and request value. Rows are found by name, so they outlive a reload.

mod counter;
mod rows;
mod table;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use counter::Counter;
pub use rows::{ByOutcome, DomainCounters, POLICIES, ReplicaCounters, RuleCounters};
pub use table::{RowKey, Table};

use self::counter::{PerThread, ThreadCopy};
use self::table::ThreadTable;
use super::TelemetrySettings;
use crate::rules::{Domain, LiveRules, Rule, RuleSet};

pub const MAX_DOMAINS: usize = 1000;
/// When the table of request values is full, a row that has been idle this long is removed.
const VALUE_IDLE_TIME: Duration = Duration::from_secs(3600);

/// The counters of all threads.
pub struct Counts {
    pub replica: PerThread<ReplicaCounters>,
    pub domains: Arc<Table<DomainCounters>>,
    pub rules: Arc<Table<RuleCounters>>,
    pub values: Arc<Table<RuleCounters>>,
    pub live: LiveRules,
    /// The rules that the rows were last checked against.
    checked: Mutex<Weak<RuleSet>>,
    /// Incremented when rows are removed, which tells each thread to clear its caches.
    removals: AtomicU64,
}

impl Counts {
    pub fn new(live: LiveRules, settings: &TelemetrySettings) -> Counts {
        Counts {
            replica: PerThread::default(),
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
            replica: self.replica.for_thread(thread),
            domains: IndexedTable { table: ThreadTable::new(&self.domains, thread), by_index: Vec::new() },
            rules: IndexedTable { table: ThreadTable::new(&self.rules, thread), by_index: Vec::new() },
            values: ThreadTable::new(&self.values, thread),
            indexed_for: Weak::new(),
            removals: 0,
            shared: self.clone(),
        }
    }

    /// Removes the rows of deleted rules and of idle values. Readers call it, so that serving threads never do this
    /// work.
    pub fn prune(&self, now: Instant) {
        let mut checked = self.checked.lock();
        let current = Arc::clone(&self.live.current());
        let mut removed = false;
        if checked.as_ptr() != Arc::as_ptr(&current) {
            *checked = Arc::downgrade(&current);
            removed = self.remove_all_but(&current);
        }
        if self.values.is_full() {
            removed |= self.values.remove_if(|row| {
                let decisions = row.counters.sum_all(|value| &value.decisions);
                now.duration_since(row.last_active(decisions, now)) >= VALUE_IDLE_TIME
            });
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
        let rule = |name: &RowKey| by_id.get(&(name.domain.as_str(), name.rule.as_str())).copied();
        self.domains.remove_if(|row| rules.domain(row.key.domain.as_bytes()).is_none())
            | self.rules.remove_if(|row| rule(&row.key).is_none_or(|rule| path_of(rule) != row.key.path))
            | self.values.remove_if(|row| rule(&row.key).is_none())
    }
}

/// One thread's access to its own copies of the counters.
pub struct ThreadCounts {
    pub replica: Arc<ThreadCopy<ReplicaCounters>>,
    domains: IndexedTable<DomainCounters>,
    rules: IndexedTable<RuleCounters>,
    values: ThreadTable<RuleCounters>,
    /// The rules that the indexes refer to. A `Weak` lets them be freed, but stops their address from being reused.
    indexed_for: Weak<RuleSet>,
    removals: u64,
    shared: Arc<Counts>,
}

/// Finds a row by the domain's or rule's index in the rule set, which avoids hashing its name on each call.
struct IndexedTable<C> {
    table: ThreadTable<C>,
    by_index: Vec<Option<Arc<ThreadCopy<C>>>>,
}

impl ThreadCounts {
    /// Must be called before asking for the counters of a domain or rule of `rules`.
    #[inline]
    pub fn use_rules(&mut self, rules: &Arc<RuleSet>) {
        let removals = self.shared.removals.load(Ordering::Acquire);
        if self.indexed_for.as_ptr() != Arc::as_ptr(rules) || removals != self.removals {
            self.clear_caches(rules, removals);
        }
    }

    #[cold]
    fn clear_caches(&mut self, rules: &Arc<RuleSet>, removals: u64) {
        if removals != self.removals {
            self.domains.table.clear();
            self.rules.table.clear();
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
    pub fn domain(&mut self, domain: &Domain) -> &DomainCounters {
        self.domains.get(domain.index, |table| table.find(RowKey { domain: &domain.name, rule: "", path: "" }))
    }

    #[inline]
    pub fn rule(&mut self, domain: &Domain, rule: &Rule) -> &RuleCounters {
        self.rules
            .get(rule.index, |table| table.find(RowKey { domain: &domain.name, rule: &rule.id, path: &path_of(rule) }))
    }

    /// Returns the row of a path that contains request values, or the overflow row as an error if the table is full.
    pub fn value(
        &mut self,
        domain: &Domain,
        rule: &Rule,
        levels: &[String],
    ) -> Result<Arc<ThreadCopy<RuleCounters>>, &RuleCounters> {
        let name = RowKey { domain: domain.name.as_str(), rule: &rule.id, path: &levels.join(".") };
        self.values.find(name).ok_or(&self.values.overflow)
    }
}

impl<C: Default> IndexedTable<C> {
    #[inline]
    fn get(&mut self, index: usize, find: impl FnOnce(&mut ThreadTable<C>) -> Option<Arc<ThreadCopy<C>>>) -> &C {
        if index >= self.by_index.len() {
            self.by_index.resize(index + 1, None);
        }
        self.by_index[index].get_or_insert_with(|| find(&mut self.table).unwrap_or_else(|| self.table.overflow.clone()))
    }
}

fn path_of(rule: &Rule) -> String {
    match rule.stat_path() {
        [] => rule.id.clone(),
        levels => levels.join("."),
    }
}
