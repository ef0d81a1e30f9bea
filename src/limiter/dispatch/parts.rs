//! Decides a request in several parts, and undoes the parts that took tokens if another refuses.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, LocalBoxFuture, join_all};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::Dispatcher;
use crate::bucket::{Admission, Charge, Decision, IdempotencyRecord, Key, Role, Shape, Taking};
use crate::limiter::fallback::{FailedCharge, Prepared};
use crate::limiter::lease::{GlobalDraw, LeaseAttempt, RegionLease, ReplicaLease};
use crate::limiter::plan::Route;
use crate::limiter::result::{ChargeResult, admission_of};
use crate::store::{ApplyBy, StoreError};

/// A request's charges and how far each has got. It owns them, so that deciding them can outlive the call.
pub struct SplitRequest {
    decision: Rc<Decision>,
    /// There is one for each charge.
    progress: SmallVec<[Progress; 4]>,
}

/// What has happened to one charge so far.
struct Progress {
    route: Route,
    /// Whether its lease is out of tokens, with a renewal on the way.
    awaits_renewal: bool,
    /// The key of the idempotency record that was sent with it.
    record: Option<Key>,
    result: Option<ChargeResult>,
    origin: Origin,
}

/// Where a charge's tokens came from, and so where an undo returns them.
#[derive(Clone)]
enum Origin {
    /// Nothing needs to be returned.
    Nowhere,
    RegionalStore,
    GlobalStore,
    ReplicaLease(Arc<ReplicaLease>),
    RegionPool(Arc<RegionLease>),
    /// The region's fallback bucket, and the lease that will pay the global store for the tokens.
    RegionFallback(Box<Charge>, Option<Arc<RegionLease>>),
}

/// The positions in the request of one part's charges, and their results.
type Part = (Vec<usize>, Result<Vec<ChargeResult>, StoreError>, Origin);

impl SplitRequest {
    pub fn new(decision: &Rc<Decision>, routes: &[Route]) -> SplitRequest {
        let start =
            |&route| Progress { route, awaits_renewal: false, record: None, result: None, origin: Origin::Nowhere };
        SplitRequest { decision: decision.clone(), progress: routes.iter().map(start).collect() }
    }

    /// Decides the charges that this replica's leases can decide without waiting.
    pub fn spend_leases(&mut self, dispatcher: &Dispatcher, domain: &str, now: Instant) {
        for (charge, progress) in self.decision.charges.iter().zip(&mut self.progress) {
            if progress.route.lease && !charge.is_report() {
                match dispatcher.leases.try_charge(charge, progress.route.global, domain, now) {
                    LeaseAttempt::Decided(result, lease) => {
                        (progress.result, progress.origin) = (Some(result), Origin::ReplicaLease(lease));
                    }
                    LeaseAttempt::Renewing => progress.awaits_renewal = true,
                    LeaseAttempt::NotLeased => {}
                }
            }
        }
    }

    pub fn is_decided(&self) -> bool {
        self.progress.iter().all(|progress| progress.result.is_some())
    }

    pub fn has_used_a_lease(&self) -> bool {
        self.progress.iter().any(|progress| progress.result.is_some() || progress.awaits_renewal)
    }

    pub async fn decide(mut self, dispatcher: Rc<Dispatcher>, domain: Rc<str>, deadline: Instant) -> Vec<ChargeResult> {
        self.name_log_entries();
        let mut failed = Vec::new();
        for (positions, results, origin) in join_all(self.start_parts(&dispatcher, &domain, deadline)).await {
            positions.iter().for_each(|&at| self.progress[at].origin = origin.clone());
            match results {
                Ok(results) => positions.iter().zip(results).for_each(|(&at, it)| self.progress[at].result = Some(it)),
                Err(error) => failed.extend(positions.into_iter().map(|at| (at, error))),
            }
        }
        if !failed.is_empty() {
            let decision = self.decision.clone();
            let describe = |&(at, error): &(usize, StoreError)| FailedCharge {
                charge: &decision.charges[at],
                route: self.progress[at].route,
                error,
            };
            let charges: Vec<_> = failed.iter().map(describe).collect();
            let results = dispatcher.fallback.decide(&charges, &decision.record, &domain, self.admission());
            failed.iter().zip(results).for_each(|(&(at, _), result)| self.progress[at].result = Some(result));
        }
        self.finish(&dispatcher)
    }

    /// Gives log charges a random slot, so that an undo removes their own entries and not whichever are newest.
    fn name_log_entries(&mut self) {
        let unnamed =
            |charge: &Charge| matches!(charge.limit.shape(), Shape::Log { .. }) && charge.slot == 0 && charge.take > 0;
        if self.decision.charges.iter().any(unnamed) {
            let charges = Rc::make_mut(&mut self.decision).charges.iter_mut();
            charges.filter(|charge| unnamed(charge)).for_each(|charge| charge.slot = rand::random::<u64>() | 1);
        }
    }

    /// Starts a part for each undecided leased or global charge, and one for each partition of the others.
    fn start_parts<'a>(
        &mut self,
        dispatcher: &'a Dispatcher,
        domain: &'a str,
        deadline: Instant,
    ) -> Vec<LocalBoxFuture<'a, Part>> {
        let (refused, regional) = (self.admission().vetoed(), &dispatcher.stores.regional);
        let mut parts = Vec::new();
        let mut partitions: BTreeMap<(u64, bool), Vec<usize>> = BTreeMap::new();
        for at in 0..self.progress.len() {
            let Progress { route, awaits_renewal, result: None, .. } = self.progress[at] else { continue };
            if awaits_renewal || route.global {
                let part = LonePart { charge: self.part_charge(at, refused), record: self.record_for(at), route };
                let decided = part.decide(dispatcher, awaits_renewal, domain, deadline);
                parts.push(
                    decided.map(move |(result, origin)| (vec![at], result.map(|it| vec![it]), origin)).boxed_local(),
                );
            } else {
                let charge = &self.decision.charges[at];
                partitions.entry((regional.store.partition(&charge.key), charge.is_report())).or_default().push(at);
            }
        }
        for positions in partitions.into_values() {
            let charges = positions.iter().map(|&at| self.part_charge(at, refused)).collect();
            let decided =
                regional.decide(Rc::new(Decision { charges, record: self.record_for(positions[0]) }), deadline);
            let origin = |results: &Result<_, _>| if results.is_ok() { Origin::RegionalStore } else { Origin::Nowhere };
            parts.push(
                decided
                    .map(move |results| (origin(&results), results))
                    .map(|(origin, results)| (positions, results, origin))
                    .boxed_local(),
            );
        }
        parts
    }

    /// The charge as its part sends it. If the request is `refused` already, it only reads its bucket.
    fn part_charge(&self, at: usize, refused: bool) -> Charge {
        let mut charge = self.decision.charges[at].clone();
        // No part can tell whether every quota of the request is spent.
        if charge.role == Role::Quota {
            charge.role = Role::Advisory;
        }
        if refused && charge.taking != Taking::Always {
            charge.take = 0;
        }
        charge
    }

    /// Each part of an idempotent check has a record of its own, in the partition of the part's first charge.
    fn record_for(&mut self, at: usize) -> Option<IdempotencyRecord> {
        let Some(IdempotencyRecord::Store(key)) = &self.decision.record else { return None };
        let key = self.progress[at].record.insert(key.moved_beside(&self.decision.charges[at].key, at));
        Some(IdempotencyRecord::Store(key.clone()))
    }

    /// What the charges that have been decided so far say.
    fn admission(&self) -> Admission {
        let charges = self.decision.charges.iter().zip(&self.progress);
        admission_of(charges.filter_map(|(charge, progress)| Some((charge, progress.result.as_ref()?))))
    }

    /// Gives back what parts took for a request that another part refused, and returns the results.
    pub fn finish(self, dispatcher: &Dispatcher) -> Vec<ChargeResult> {
        let admission = self.admission();
        let finish = |(charge, progress): (&Charge, Progress)| {
            let mut result = progress.result?;
            let record = progress.record.filter(|_| !admission.admitted()).map(IdempotencyRecord::Delete);
            let keeps_tokens = result.taken <= 0 || admission.takes(charge, result.had_room);
            if result.repeated || (keeps_tokens && record.is_none()) {
                return Some(result);
            }
            let tokens = if keeps_tokens { 0 } else { std::mem::take(&mut result.taken) };
            if let Some(level) = result.level.as_mut().filter(|_| !keeps_tokens) {
                (level.used, level.left) = (level.used.saturating_sub(tokens as u64), level.left + tokens as u64);
                result.wait = Some(Duration::ZERO);
            }
            // A refund that arrives in the next window would free tokens that the request never took.
            let apply_by = result.window_end.map_or(ApplyBy::AnyTime, |end| ApplyBy::StoreTime(end - 1));
            let stores = &dispatcher.stores;
            match progress.origin {
                Origin::Nowhere => {}
                Origin::RegionalStore => stores.regional.send_detached(charge.refund(tokens), record, apply_by),
                Origin::GlobalStore => stores.global.send_detached(charge.refund(tokens), record, apply_by),
                Origin::ReplicaLease(lease) => dispatcher.leases.undo(&lease, tokens),
                Origin::RegionPool(lease) => dispatcher.budgets.undo(&lease, tokens, record),
                Origin::RegionFallback(bucket, payer) => {
                    if let Some(payer) = payer {
                        payer.state.lock().owe(-tokens);
                    }
                    stores.regional.send_detached(bucket.refund(tokens), record, apply_by);
                }
            }
            Some(result)
        };
        self.decision.charges.iter().zip(self.progress).filter_map(finish).collect()
    }
}

/// A part with one charge, which waits for a lease's renewal or spends from a global budget.
struct LonePart {
    charge: Charge,
    record: Option<IdempotencyRecord>,
    route: Route,
}

impl LonePart {
    async fn decide(
        self,
        dispatcher: &Dispatcher,
        awaits_renewal: bool,
        domain: &str,
        deadline: Instant,
    ) -> (Result<ChargeResult, StoreError>, Origin) {
        let LonePart { charge, record, route } = self;
        if awaits_renewal && let Some((result, lease)) = dispatcher.leases.charge_after_renewal(&charge, deadline).await
        {
            return (Ok(result), Origin::ReplicaLease(lease));
        }
        let in_region = async |charge, record, origin| {
            let result = dispatcher.stores.regional.charge(vec![charge], record, deadline).await;
            let origin = if result.is_ok() { origin } else { Origin::Nowhere };
            (result, origin)
        };
        if !route.global {
            return in_region(charge, record, Origin::RegionalStore).await;
        }
        let payer = match dispatcher.budgets.try_charge(&charge, record.clone(), domain, deadline).await {
            Ok(GlobalDraw::FromPool(result, lease)) => return (Ok(result), Origin::RegionPool(lease)),
            Ok(GlobalDraw::FromGlobalStore(result)) => return (Ok(result), Origin::GlobalStore),
            Ok(GlobalDraw::NothingTaken(result)) => return (Ok(result), Origin::Nowhere),
            Ok(GlobalDraw::NoTokens { renewing }) => renewing,
            Err(error) => return (Err(error), Origin::Nowhere),
        };
        let failed = FailedCharge { charge: &charge, route, error: StoreError::GlobalUnreachable };
        let (result, origin) = match dispatcher.fallback.prepare(&failed, domain) {
            Prepared::Answer(result) => (Ok(result), Origin::Nowhere),
            Prepared::Bucket(bucket) => {
                in_region(bucket.clone(), record, Origin::RegionFallback(Box::new(bucket), payer.clone())).await
            }
        };
        if let (Some(payer), Ok(ChargeResult { had_room: true, repeated: false, .. })) = (payer, &result) {
            payer.state.lock().owe(charge.take);
        }
        (result.map(|result| failed.mark(result)), origin)
    }
}
