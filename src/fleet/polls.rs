//! Chooses the domains whose own keys a replica reads after a heartbeat.

use std::collections::BTreeMap;

use super::keys::V010Members;

/// This many domains are polled in turn without a reason. That repairs a lost event or key, and finds 0.1.0 replicas.
const POLLS_IN_TURN: usize = 8;

/// What the polls of each domain have found, and which domains are due.
#[derive(Default)]
pub(super) struct PollSchedule {
    domains: BTreeMap<String, DomainPolls>,
    /// The position of the next domain whose turn it is.
    turn: usize,
}

#[derive(Default)]
struct DomainPolls {
    has_succeeded: bool,
    is_current: bool,
    v010: Option<V010Members>,
}

impl PollSchedule {
    /// A domain that is new is due at once.
    pub fn set_domains<'a>(&mut self, names: impl Iterator<Item = &'a String>) {
        let mut before = std::mem::take(&mut self.domains);
        self.domains = names.map(|name| (name.clone(), before.remove(name).unwrap_or_default())).collect();
    }

    pub fn mark_due(&mut self, domain: &str) {
        if let Some(polls) = self.domains.get_mut(domain) {
            polls.is_current = false;
        }
    }

    pub fn mark_all_due(&mut self) {
        self.domains.values_mut().for_each(|polls| polls.is_current = false);
    }

    /// The domains to poll now. 0.1.0 announces nothing, so a domain that it serves is always among them.
    pub fn take_due(&mut self) -> Vec<String> {
        let count = self.domains.len().max(1);
        let first = self.turn % count;
        self.turn = first + POLLS_IN_TURN;
        let has_turn = |index: usize| (index + count - first) % count < POLLS_IN_TURN;
        let due = self.domains.iter_mut().enumerate().filter_map(|(index, (name, polls))| {
            let was_current = std::mem::replace(&mut polls.is_current, true);
            (!was_current || polls.v010.is_some() || has_turn(index)).then(|| name.clone())
        });
        due.collect()
    }

    /// Records a poll that succeeded. Returns whether it found that 0.1.0 replicas have appeared since the last one.
    pub fn record(&mut self, domain: &str, v010: Option<V010Members>) -> bool {
        let Some(polls) = self.domains.get_mut(domain) else { return false };
        let appeared = polls.has_succeeded && polls.v010.is_none() && v010.is_some();
        (polls.has_succeeded, polls.v010) = (true, v010);
        appeared
    }

    pub fn has_succeeded(&self, domain: &str) -> bool {
        self.domains.get(domain).is_some_and(|polls| polls.has_succeeded)
    }

    pub fn v010_members(&self, domain: &str) -> Option<V010Members> {
        self.domains.get(domain)?.v010
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn polled_once(count: usize) -> PollSchedule {
        let (mut schedule, names) = (PollSchedule::default(), Vec::from_iter((0..count).map(|n| format!("d{n:03}"))));
        schedule.set_domains(names.iter());
        assert_eq!(schedule.take_due(), names);
        names.iter().for_each(|name| assert!(!schedule.record(name, None)));
        schedule
    }

    #[test]
    fn idle_domains_take_turns() {
        let mut schedule = polled_once(100);
        let rounds: Vec<_> = (0..13).map(|_| schedule.take_due()).collect();
        assert!(rounds.iter().all(|due| due.len() == POLLS_IN_TURN));
        assert_eq!(BTreeSet::from_iter(rounds.concat()).len(), 100);
        assert_eq!(polled_once(3).take_due().len(), 3);
        assert!(polled_once(0).take_due().is_empty());
    }

    #[test]
    fn a_changed_domain_is_polled_once_and_one_with_old_replicas_always() {
        let mut schedule = polled_once(100);
        schedule.mark_due("d090");
        assert!(schedule.record("d091", Some(V010Members { count: 2, newest_version: 0 })));
        assert_eq!(schedule.take_due()[POLLS_IN_TURN..], ["d090", "d091"]);
        assert_eq!(schedule.take_due()[POLLS_IN_TURN..], ["d091"]);
    }
}
