//! Sends each charge of a request to the place that holds its tokens.
//!
//! Nearly every request is one atomic decision in the regional store. One that spans partitions, leases or regions is
//! decided in `parts`, and the parts that took tokens give them back if another refuses. docs/accuracy.md bounds the
//! error.

mod parts;

use std::rc::Rc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use self::parts::SplitRequest;
use super::client::StoreClients;
use super::engine::Engine;
use super::fallback::{FailedCharge, Fallback};
use super::lease::{GlobalBudgets, LeaseContext, RenewalObserver, ReplicaLeases};
use super::plan::Route;
use super::result::ChargeResult;
use super::tasks::Tasks;
use crate::bucket::{Admission, Charge, Decision};
use crate::store::Connections;

/// One thread's stores, leases and fallback, and the choice among them.
pub struct Dispatcher {
    pub stores: StoreClients,
    pub fallback: Fallback,
    pub tasks: Tasks,
    leases: Rc<ReplicaLeases>,
    budgets: Rc<GlobalBudgets>,
}

impl Dispatcher {
    pub fn new(engine: &Engine, connections: Connections, on_renewal: RenewalObserver) -> Rc<Dispatcher> {
        let (tasks, controls) = (Tasks::default(), engine.controls.clone());
        let stores = StoreClients::new(connections, &engine.fallback.cache_for_new_thread(), &tasks);
        let context =
            LeaseContext { stores: stores.clone(), controls: controls.clone(), tasks: tasks.clone(), on_renewal };
        let budgets = GlobalBudgets::new(&engine.leases, context.clone());
        Rc::new(Dispatcher {
            leases: ReplicaLeases::new(&engine.leases, context, budgets.clone()),
            budgets,
            fallback: Fallback::new(engine.fallback.clone(), controls),
            stores,
            tasks,
        })
    }

    /// Returns one result for each charge. `routes` has one item for each charge too.
    pub async fn dispatch(
        self: &Rc<Self>,
        decision: &Rc<Decision>,
        routes: impl Iterator<Item = Route>,
        domain: &str,
        started: Instant,
        timeout: Duration,
    ) -> Vec<ChargeResult> {
        let charges = &decision.charges;
        if charges.is_empty() {
            return Vec::new();
        }
        if let Some(outcome) = self.stores.regional.store.decide_now(decision) {
            return ChargeResult::of_outcome(charges, &outcome);
        }
        self.fallback.release_slots(charges);
        let (routes, deadline): (SmallVec<[Route; 8]>, _) = (routes.collect(), started + timeout);

        // A record is written by the decision that charges, so an idempotent check takes nothing from a lease.
        let uses_leases = decision.record.is_none() && routes.iter().any(|route| route.lease);
        let mut split = None;
        if uses_leases {
            let mut request = SplitRequest::new(decision, &routes);
            request.spend_leases(self, domain, started);
            if request.is_decided() {
                return request.finish(self);
            }
            split = Some(request).filter(SplitRequest::has_used_a_lease);
        }

        if split.is_none() && !routes.iter().any(|route| route.global) && self.fit_one_decision(charges) {
            let error = match self.stores.regional.decide(decision.clone(), deadline).await {
                Ok(results) => return results,
                Err(error) => error,
            };
            let failed = charges.iter().zip(routes).map(|(charge, route)| FailedCharge { charge, route, error });
            return self.fallback.decide(&failed.collect::<Vec<_>>(), &decision.record, domain, Admission::default());
        }

        let split = split.unwrap_or_else(|| SplitRequest::new(decision, &routes));
        let parts = self.tasks.spawn(split.decide(self.clone(), domain.into(), deadline));
        parts.await.unwrap_or_else(|_| vec![ChargeResult::passed(); charges.len()])
    }

    /// Reports have no deadline in the store, so they never share a decision with charges that have one.
    fn fit_one_decision(&self, charges: &[Charge]) -> bool {
        let (store, first) = (&self.stores.regional.store, &charges[0]);
        charges[1..].iter().all(|charge| {
            charge.is_report() == first.is_report()
                && (charge.key.tag() == first.key.tag() || store.partition(&charge.key) == store.partition(&first.key))
        })
    }
}
