//! Has each charge decided where its bucket lives.
//!
//! Nearly every request is one atomic decision. One that spans Cluster slots, leases or regions is decided in parts,
//! and the parts that took tokens give them back if another refuses. docs/accuracy.md bounds the error.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{FutureExt, LocalBoxFuture, join_all};
use smallvec::SmallVec;

use super::Limiter;
use super::lease::Attempt;
use super::plan::{Note, Plan};
use super::standing::{Source, Standing};
use crate::bucket::{Admission, Charge, Decision, IdempotencyRecord, Key, Role, Shape, Taking};
use crate::rules::Policy;
use crate::store::StoreError;
use crate::store::redis::RedisStore;
use crate::store::{ApplyBy, Deadline};

/// When to give up on work that no caller waits for.
pub(super) fn background_deadline() -> Instant {
    Instant::now() + Duration::from_secs(1)
}

/// Where a charge's bucket lives, and what answers if that fails.
#[derive(Clone, Copy)]
pub(super) struct Route {
    /// Whether its lease is dry, with a renewal on the way.
    pub renewing: bool,
    pub global: bool,
    pub policy: Policy,
}

impl Route {
    fn is_plain(&self) -> bool {
        !self.renewing && !self.global
    }
}

/// A request's charges, owned, so that deciding them can outlive the call.
struct Split {
    decision: Rc<Decision>,
    routes: Vec<Route>,
    domain: Rc<str>,
    standings: Vec<Option<Standing>>,
    deadline: Instant,
}

/// The charges of one part, by their places in the request, and how they fared.
type Part = (Vec<usize>, Result<Vec<Standing>, StoreError>);

impl Limiter {
    /// One standing for each charge.
    pub(super) async fn dispatch(
        &self,
        decision: &Rc<Decision>,
        plan: &Plan<'_>,
        started: Instant,
        patience: Duration,
    ) -> Vec<Standing> {
        let charges = &decision.charges;
        let Some(first) = charges.first() else { return Vec::new() };
        let Some(redis) = &self.redis else {
            return Standing::all(
                charges,
                &self.engine.stores().memory().decide(decision, || self.engine.stores().clock().now()),
            );
        };
        self.free_fallback_slots(charges);
        let (domain, deadline) = (&plan.domain.name, started + patience);
        let route = |note: &Note<'_>| Route { renewing: false, global: note.rule.global, policy: note.policy };
        let mut routes: SmallVec<[Route; 8]> = plan.notes.iter().map(route).collect();

        // A record is written by the script that charges, so an idempotent check takes nothing from a lease.
        let mut standings = Vec::new();
        if decision.record.is_none() && plan.notes.iter().any(|note| note.rule.lease) {
            standings.extend(charges.iter().zip(&plan.notes).zip(&mut routes).map(|((charge, note), route)| {
                let leased = note.rule.lease && !charge.is_report();
                let attempt =
                    if leased { self.spend_lease(charge, route.global, domain, started) } else { Attempt::Exact };
                route.renewing = matches!(attempt, Attempt::Renewing);
                if let Attempt::Decided(standing) = attempt { Some(standing) } else { None }
            }));
            if standings.iter().all(Option::is_some) {
                let mut standings: Vec<Standing> = standings.into_iter().flatten().collect();
                self.undo_refused(charges, &mut standings, &[]);
                return standings;
            }
        }

        let partition = redis.partition(&first.key);
        let together = |charge: &Charge| {
            charge.is_report() == first.is_report()
                && (charge.key.tag() == first.key.tag() || redis.partition(&charge.key) == partition)
        };
        if standings.iter().all(Option::is_none)
            && routes.iter().all(Route::is_plain)
            && charges[1..].iter().all(together)
        {
            return match self.ask(redis, decision.clone(), deadline).await {
                Ok(standings) => standings,
                Err(fault) => {
                    let failed: Vec<_> =
                        routes.into_iter().enumerate().map(|(index, route)| (index, route, fault)).collect();
                    self.fall_back(decision, &failed, domain, Admission::default())
                }
            };
        }

        standings.resize(charges.len(), None);
        let split = Split {
            decision: decision.clone(),
            routes: routes.into_vec(),
            domain: domain[..].into(),
            standings,
            deadline,
        };
        let parts = self.in_background(self.handle().decide_in_parts(split));
        parts.await.unwrap_or_else(|_| vec![Standing::passed(); charges.len()])
    }

    /// One atomic decision in Redis. It is queued at once, before the future is polled.
    pub(super) fn ask<'l>(
        &'l self,
        redis: &RedisStore,
        decision: Rc<Decision>,
        deadline: Instant,
    ) -> impl Future<Output = Result<Vec<Standing>, StoreError>> + use<'l> {
        let apply_by =
            if decision.charges.iter().all(Charge::is_report) { ApplyBy::AnyTime } else { ApplyBy::CallerTimeout };
        redis.decide(decision.clone(), Deadline { wait_until: deadline, apply_by }).map(move |outcome| {
            let outcome = outcome?;
            self.empties.notice(&decision.charges, &outcome);
            Ok(Standing::all(&decision.charges, &outcome))
        })
    }

    async fn decide_in_parts(self: Rc<Self>, mut split: Split) -> Vec<Standing> {
        // An undo must remove this request's own entries from a log, not whichever are newest by then.
        let unnamed =
            |charge: &Charge| matches!(charge.limit.shape(), Shape::Log { .. }) && charge.slot == 0 && charge.take > 0;
        if split.decision.charges.iter().any(unnamed) {
            let charges = Rc::make_mut(&mut split.decision).charges.iter_mut();
            charges.filter(|charge| unnamed(charge)).for_each(|charge| charge.slot = rand::random::<u64>() | 1);
        }
        let decision = split.decision.clone();
        let mut records = vec![None; decision.charges.len()];
        let mut failed = Vec::new();
        for (indices, result) in join_all(self.start_parts(&split, &mut records)).await {
            match result {
                Ok(standings) => indices.into_iter().zip(standings).for_each(|(at, it)| split.standings[at] = Some(it)),
                Err(fault) => failed.extend(indices.into_iter().map(|at| (at, split.routes[at], fault))),
            }
        }
        if !failed.is_empty() {
            let standings = self.fall_back(&decision, &failed, &split.domain, split.admission());
            failed.iter().zip(standings).for_each(|(&(at, ..), standing)| split.standings[at] = Some(standing));
        }
        let mut standings: Vec<Standing> = split.standings.into_iter().flatten().collect();
        self.undo_refused(&decision.charges, &mut standings, &records);
        standings
    }

    /// Starts a part for each undecided leased or global charge, and one for each partition of the others.
    fn start_parts<'s>(&'s self, split: &'s Split, records: &mut [Option<Key>]) -> Vec<LocalBoxFuture<'s, Part>> {
        let Some(redis) = &self.redis else { return Vec::new() };
        let mut parts = Vec::new();
        let (charges, refused) = (&split.decision.charges, split.admission().vetoed());
        let part_of = |at: usize| {
            let mut charge = charges[at].clone();
            // No part can tell whether every quota is spent.
            charge.role = if charge.role == Role::Quota { Role::Advisory } else { charge.role };
            charge.take = if refused && charge.taking != Taking::Always { 0 } else { charge.take };
            charge
        };
        let mut record_for = |at: usize| {
            let Some(IdempotencyRecord::Store(key)) = &split.decision.record else { return None };
            records[at] = Some(key.moved_beside(&charges[at].key, at));
            records[at].clone().map(IdempotencyRecord::Store)
        };

        let mut partitions: BTreeMap<(u64, bool), Vec<usize>> = BTreeMap::new();
        for at in (0..charges.len()).filter(|&at| split.standings[at].is_none()) {
            let route = split.routes[at];
            if !route.is_plain() {
                let drawn = self.draw(part_of(at), record_for(at), route, &split.domain, split.deadline);
                parts.push(drawn.map(move |standing| (vec![at], standing.map(|it| vec![it]))).boxed_local());
            } else {
                partitions.entry((redis.partition(&charges[at].key), charges[at].is_report())).or_default().push(at);
            }
        }
        for indices in partitions.into_values() {
            let decision =
                Decision { charges: indices.iter().map(|&at| part_of(at)).collect(), record: record_for(indices[0]) };
            parts
                .push(self.ask(redis, Rc::new(decision), split.deadline).map(|result| (indices, result)).boxed_local());
        }
        parts
    }

    /// Gives back what parts took for a request that another part refused.
    fn undo_refused(&self, charges: &[Charge], standings: &mut [Standing], records: &[Option<Key>]) {
        let admission = admission_of(charges.iter().zip(standings.iter()));
        for (at, (charge, standing)) in charges.iter().zip(standings).enumerate() {
            let record = records.get(at).cloned().flatten().filter(|_| !admission.admitted());
            let kept = standing.taken <= 0 || admission.takes(charge, standing.had_room);
            if standing.repeated || (kept && record.is_none()) {
                continue;
            }
            let tokens = if kept { 0 } else { std::mem::take(&mut standing.taken) };
            if let Some(level) = standing.level.as_mut().filter(|_| !kept) {
                (level.used, level.left) = (level.used.saturating_sub(tokens as u64), level.left + tokens as u64);
                standing.wait = Some(Duration::ZERO);
            }
            self.give_back(charge.refund(tokens), &standing.source, record.map(IdempotencyRecord::Delete));
        }
    }

    fn give_back(&self, refund: Charge, source: &Source, record: Option<IdempotencyRecord>) {
        let tokens = -refund.take;
        let (redis, refund, apply_by) = match source {
            Source::Nowhere => return,
            Source::Redis(apply_by) => (&self.redis, refund, *apply_by),
            Source::GlobalRedis => (&self.global_redis, refund, ApplyBy::AnyTime),
            Source::ReplicaLease(holding) => return holding.unspend(tokens),
            Source::RegionPool(holding) => {
                holding.unspend(tokens);
                (&self.redis, holding.pool_charge(0).refund(tokens), ApplyBy::AnyTime)
            }
            Source::RegionFallback(charge, debtor) => {
                debtor.iter().for_each(|holding| holding.owe(-tokens));
                (&self.redis, charge.refund(tokens), ApplyBy::AnyTime)
            }
        };
        self.tell(redis.as_ref(), Decision { charges: vec![refund], record }, apply_by);
    }

    /// Sends a decision whose outcome nobody waits for.
    pub(super) fn tell(&self, redis: Option<&RedisStore>, decision: Decision, apply_by: ApplyBy) {
        if let Some(redis) = redis {
            let deadline = Deadline { wait_until: background_deadline(), apply_by };
            self.in_background(redis.decide(Rc::new(decision), deadline));
        }
    }
}

impl Split {
    /// What the charges decided so far say.
    fn admission(&self) -> Admission {
        let standings = self.decision.charges.iter().zip(&self.standings);
        admission_of(standings.filter_map(|(charge, standing)| Some((charge, standing.as_ref()?))))
    }
}

pub(super) fn admission_of<'a>(decided: impl Iterator<Item = (&'a Charge, &'a Standing)>) -> Admission {
    let mut admission = Admission::default();
    decided.for_each(|(charge, standing)| admission.count(charge.role, standing.had_room));
    admission
}
