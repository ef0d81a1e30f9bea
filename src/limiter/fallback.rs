//! Answers by policy for the charges whose store failed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Limiter;
use super::dispatch::Route;
use super::standing::{Source, Standing};
use crate::bucket::{Admission, Charge, Decision, Role, Taking};
use crate::rules::Policy;
use crate::store::StoreError;

/// Nobody knows when a store will be back, and a breaker closes within a second of that.
const UNAVAILABLE_WAIT: Duration = Duration::from_secs(1);

impl Limiter {
    /// A slot taken in memory during an outage may be freed after it, and must not be held against the next one.
    pub(super) fn free_fallback_slots(&self, charges: &[Charge]) {
        if self.engine.fallback_took_slots.load(Relaxed) {
            for free in charges.iter().filter(|charge| charge.slot != 0 && charge.take < 0) {
                self.engine.stores().memory().decide(&Decision { charges: vec![free.clone()], record: None }, || {
                    self.engine.stores().clock().now()
                });
            }
        }
    }

    /// One standing for each of `failed`, the places of charges in `decision`. `admission` is what the others said.
    pub(super) fn fall_back(
        &self,
        decision: &Decision,
        failed: &[(usize, Route, StoreError)],
        domain: &str,
        mut admission: Admission,
    ) -> Vec<Standing> {
        let mut standings: Vec<Option<Standing>> = Vec::with_capacity(failed.len());
        for &(at, route, _) in failed {
            let charge = &decision.charges[at];
            let standing = by_policy_alone(charge, route.policy).or_else(|| {
                let wait = self.engine.empties.wait(charge)?;
                Some(Standing::empty(charge, wait, wait))
            });
            standing.iter().for_each(|standing| admission.count(charge.role, standing.had_room));
            standings.push(standing);
        }

        let undecided = failed.iter().zip(&standings).filter(|(_, standing)| standing.is_none());
        let quota_undecided = undecided.clone().any(|(&(at, ..), _)| decision.charges[at].role == Role::Quota);
        let refused = admission.vetoed() || !(admission.admitted() || quota_undecided);
        let charges = undecided.map(|(&(at, route, _), _)| {
            let mut charge = decision.charges[at].clone();
            if route.policy == Policy::Share {
                charge.limit = charge.limit.share(self.engine.controls().sharers(domain, route.global), charge.need);
            }
            if (refused || admission.stops(charge.role)) && charge.taking != Taking::Always {
                charge.take = 0;
            }
            if charge.role == Role::Quota && admission.has_quota_left() {
                charge.role = Role::Advisory;
            }
            charge
        });
        let record = decision.record.clone().filter(|_| !refused);
        let local = Decision { charges: charges.collect(), record };
        if local.charges.iter().any(|charge| charge.slot != 0) {
            self.engine.fallback_took_slots.store(true, Relaxed);
        }
        let mut from_memory = Standing::all(
            &local.charges,
            &self.engine.stores().memory().decide(&local, || self.engine.stores().clock().now()),
        )
        .into_iter();

        // Memory has heard every other verdict, so nothing that it took is ever given back.
        let finish = |(standing, &(_, route, fault)): (Option<Standing>, &(usize, Route, StoreError))| Standing {
            failure: Some((fault, route.policy)),
            source: Source::Nowhere,
            ..standing.or_else(|| from_memory.next()).unwrap_or_else(Standing::passed)
        };
        standings.into_iter().zip(failed).map(finish).collect()
    }
}

/// `None` for the policies that keep a bucket of their own.
pub(super) fn by_policy_alone(charge: &Charge, policy: Policy) -> Option<Standing> {
    match policy {
        Policy::Local | Policy::Share => None,
        Policy::Allow => Some(Standing::passed()),
        Policy::Deny if charge.need == 0 => Some(Standing::passed()),
        Policy::Deny | Policy::Error => Some(Standing { wait: Some(UNAVAILABLE_WAIT), ..Standing::default() }),
    }
}
