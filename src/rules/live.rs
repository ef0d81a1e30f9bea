//! Holds the rule set in force, which a source publishes and requests read.

use std::sync::Arc;
use std::time::SystemTime;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use super::{RuleSet, RuleSettings};

const MAX_LOGGED_WARNINGS: usize = 20;

/// A shared handle to the current rule set, and to the record of its reloads.
#[derive(Clone)]
pub struct LiveRules(Arc<Shared>);

/// What all the clones of a [`LiveRules`] refer to.
struct Shared {
    current: ArcSwap<RuleSet>,
    report: Mutex<ReloadReport>,
    /// Replaced sets that requests still use. Freeing a large set is slow, so a request must never be its last owner.
    retired: Mutex<Vec<Arc<RuleSet>>>,
}

/// How the loads so far have gone, for metrics and status.
#[derive(Clone, Debug, Default)]
pub struct ReloadReport {
    /// Includes the first load.
    pub successes: u64,
    pub failures: u64,
    /// `None` until a rule set has been published.
    pub loaded_at: Option<SystemTime>,
    /// Why the latest load failed, if it did.
    pub error: Option<String>,
}

impl LiveRules {
    /// Starts with no domains and no load, for a source that publishes later.
    pub fn pending(settings: &RuleSettings) -> LiveRules {
        LiveRules::new(RuleSet::empty(settings), ReloadReport::default())
    }

    /// Starts with `rules`, and has no source.
    pub fn fixed(rules: RuleSet) -> LiveRules {
        LiveRules::new(rules, ReloadReport { successes: 1, loaded_at: Some(SystemTime::now()), ..Default::default() })
    }

    fn new(rules: RuleSet, report: ReloadReport) -> LiveRules {
        let current = ArcSwap::from_pointee(rules);
        LiveRules(Arc::new(Shared { current, report: Mutex::new(report), retired: Mutex::default() }))
    }

    #[inline]
    pub fn current(&self) -> Guard<Arc<RuleSet>> {
        self.0.current.load()
    }

    pub fn report(&self) -> ReloadReport {
        self.0.report.lock().clone()
    }

    /// Puts `rules` in force, and logs that.
    pub fn publish(&self, rules: RuleSet) {
        log_change(&self.current(), &rules);
        let replaced = self.0.current.swap(Arc::new(rules));
        self.0.retired.lock().push(replaced);
        let mut report = self.0.report.lock();
        report.successes += 1;
        (report.loaded_at, report.error) = (Some(SystemTime::now()), None);
        drop(report);
        self.free_retired();
    }

    /// Records a load that failed, which the source logs. The current rules stay in force.
    pub fn report_failure(&self, error: String) {
        let mut report = self.0.report.lock();
        report.failures += 1;
        report.error = Some(error);
    }

    /// Frees the replaced sets that nothing uses any more. A source calls this now and then, off the request threads.
    pub fn free_retired(&self) {
        self.0.retired.lock().retain(|rules| Arc::strong_count(rules) > 1);
    }

    /// Whether every other clone has been dropped, so that the source that holds this one can stop.
    pub fn is_last_handle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

fn log_change(old: &RuleSet, new: &RuleSet) {
    for domain in new.domains() {
        let (version, digest, limits) = (domain.version, &domain.digest, domain.rules().count());
        if let Some(before) = old.domain(domain.name.as_bytes()).filter(|before| before.version > version) {
            tracing::warn!(domain = domain.name, from = before.version, to = version, "the rule version went back");
        }
        tracing::info!(domain = domain.name, version, digest, limits, "rules loaded");
    }
    for warning in new.warnings().iter().take(MAX_LOGGED_WARNINGS) {
        tracing::warn!(hint = warning.hint, "{}: {}", warning.origin, warning.message);
    }
}
