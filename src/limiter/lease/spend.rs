//! Deciding a charge from a lease.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::keeper::Keeper;
use super::ledger::{Ledger, Shortage};
use super::{Holding, LeaseTier};
use crate::bucket::{Charge, Decision, IdempotencyRecord};
use crate::limiter::Limiter;
use crate::limiter::dispatch::Route;
use crate::limiter::fallback::by_policy_alone;
use crate::limiter::standing::{Source, Standing};
use crate::rules::Policy;
use crate::store::StoreError;
use crate::store::redis::RedisStore;
use crate::store::{ApplyBy, Deadline};

/// What a replica's lease can do for a charge without waiting.
pub enum Attempt {
    Decided(Standing),
    /// Its renewal is on the way.
    Renewing,
    /// The bucket itself must be asked.
    Exact,
}

impl Limiter {
    pub(in crate::limiter) fn spend_lease(&self, charge: &Charge, global: bool, domain: &str, at: Instant) -> Attempt {
        let now = self.engine.leases(LeaseTier::Replica).time(at);
        let Some(holding) = self.holding(LeaseTier::Replica, charge, global, domain, now) else {
            return Attempt::Exact;
        };
        let mut ledger = holding.ledger.lock();
        ledger.note_demand(charge.need, charge.take, now);
        spend_from(&holding, &mut ledger, charge, now)
    }

    /// Decides one charge whose lease is being renewed, or whose bucket is global.
    pub(in crate::limiter) async fn draw(
        &self,
        charge: Charge,
        record: Option<IdempotencyRecord>,
        route: Route,
        domain: &str,
        deadline: Instant,
    ) -> Result<Standing, StoreError> {
        let leases = self.engine.leases(LeaseTier::Replica);
        if let Some(holding) = route.renewing.then(|| leases.find(&charge)).flatten() {
            let attempt = || spend_from(&holding, &mut holding.ledger.lock(), &charge, leases.time(Instant::now()));
            let renewed = holding.renewed.notified();
            let mut attempted = attempt();
            if matches!(attempted, Attempt::Renewing) {
                let _ = tokio::time::timeout_at(most_of(deadline).into(), renewed).await;
                attempted = attempt();
            }
            if let Attempt::Decided(standing) = attempted {
                return Ok(standing);
            }
        }
        if route.global {
            return self.draw_global(charge, record, route.policy, domain, deadline).await;
        }
        self.ask_one(self.redis.as_ref(), charge, record, deadline).await
    }

    /// Spends from the region's pool. An error means that the region's own Redis failed.
    pub(super) async fn draw_global(
        &self,
        charge: Charge,
        record: Option<IdempotencyRecord>,
        policy: Policy,
        domain: &str,
        deadline: Instant,
    ) -> Result<Standing, StoreError> {
        if charge.most_used() < 0 {
            return Ok(Standing::empty(&charge, Duration::ZERO, Duration::ZERO));
        }
        if charge.is_report() {
            self.tell(self.global_redis.as_ref(), Decision { charges: vec![charge], record }, ApplyBy::AnyTime);
            return Ok(Standing::passed());
        }
        let leases = self.engine.leases(LeaseTier::Region);
        let (now, patience) = (|| leases.time(Instant::now()), most_of(deadline));
        let mut noted: Option<Arc<Holding>> = None;
        let debtor = loop {
            let Some(holding) = self.holding(LeaseTier::Region, &charge, true, domain, now()) else {
                match self.ask_one(self.global_redis.as_ref(), charge.clone(), record.clone(), patience).await {
                    Ok(standing) => return Ok(Standing { source: Source::GlobalRedis, ..standing }),
                    Err(_) => break None,
                }
            };
            if noted.replace(holding.clone()).is_none_or(|earlier| !Arc::ptr_eq(&earlier, &holding)) {
                holding.ledger.lock().note_demand(charge.need, charge.take, now());
            }
            let renewed = holding.renewed.notified();
            let pool = Charge { need: charge.need, taking: charge.taking, ..holding.pool_charge(charge.take) };
            let drawn = self.draw_pool(&holding, pool, record.clone(), domain, deadline).await?;
            let shortage = (!drawn.had_room).then(|| holding.ledger.lock().shortage(charge.need, now()));
            if holding.ledger.lock().wants_renewal(now()) {
                holding.needed.notify_one();
            }
            let Some(shortage) = shortage else { return Ok(drawn) };
            match shortage {
                Shortage::Empty(wait) => return Ok(refused(&charge, &holding.ledger.lock(), wait, now())),
                Shortage::Unreachable => break None,
                _ if Instant::now() >= patience => break Some(holding.clone()),
                Shortage::Renewing => _ = tokio::time::timeout_at(patience.into(), renewed).await,
                // It has just closed, and the next turn opens another.
                Shortage::NotLeased => {}
            }
        };
        self.without_global(charge, record, policy, debtor, domain, deadline).await
    }

    async fn draw_pool(
        &self,
        holding: &Arc<Holding>,
        pool: Charge,
        record: Option<IdempotencyRecord>,
        domain: &str,
        deadline: Instant,
    ) -> Result<Standing, StoreError> {
        let redis = self.redis.as_ref().ok_or(StoreError::Unreachable)?;
        let decision = Rc::new(Decision { charges: vec![pool], record });
        let outcome =
            redis.decide(decision, Deadline { wait_until: deadline, apply_by: ApplyBy::CallerTimeout }).await?;
        let (reading, now) = (outcome.readings[0], self.engine.leases(LeaseTier::Region).time(Instant::now()));
        let mut ledger = holding.ledger.lock();
        if !outcome.repeated {
            ledger.spent(reading.taken, -reading.used);
            // A replica that died has left its tokens here.
            ledger.adopt(
                -reading.used - (holding.limit.capacity() / u64::from(self.engine.controls().regions(domain))) as i64,
            );
        }
        Ok(Standing {
            had_room: reading.had_room,
            taken: reading.taken,
            level: Some(ledger.level(now)),
            source: Source::RegionPool(holding.clone()),
            repeated: outcome.repeated,
            ..Standing::passed()
        })
    }

    /// The policy's answer for a region without tokens. `debtor` pays the global bucket for it if it was only slow.
    async fn without_global(
        &self,
        charge: Charge,
        record: Option<IdempotencyRecord>,
        policy: Policy,
        debtor: Option<Arc<Holding>>,
        domain: &str,
        deadline: Instant,
    ) -> Result<Standing, StoreError> {
        let failure = Some((StoreError::GlobalUnreachable, policy));
        if let Some(standing) = by_policy_alone(&charge, policy) {
            debtor.filter(|_| standing.had_room).inspect(|debtor| debtor.owe(charge.take));
            return Ok(Standing { failure, ..standing });
        }
        let regions = if policy == Policy::Share { self.engine.controls().regions(domain) } else { 1 };
        let own = Charge {
            key: charge.key.with_suffix("#region"),
            limit: charge.limit.share(regions, charge.need),
            ..charge
        };
        let standing = self.ask_one(self.redis.as_ref(), own.clone(), record, deadline).await?;
        debtor.as_ref().filter(|_| !standing.repeated).inspect(|debtor| debtor.owe(standing.taken));
        Ok(Standing { failure, source: Source::RegionFallback(Box::new(own), debtor), ..standing })
    }

    async fn ask_one(
        &self,
        redis: Option<&RedisStore>,
        charge: Charge,
        record: Option<IdempotencyRecord>,
        deadline: Instant,
    ) -> Result<Standing, StoreError> {
        let decision = Rc::new(Decision { charges: vec![charge], record });
        self.ask(redis.ok_or(StoreError::Unreachable)?, decision, deadline).await?.pop().ok_or(StoreError::ErrorReply)
    }

    /// The charge's lease, which is opened if its bucket deserves one.
    fn holding(&self, tier: LeaseTier, charge: &Charge, global: bool, domain: &str, now: i64) -> Option<Arc<Holding>> {
        let leases = self.engine.leases(tier);
        leases.find(charge).or_else(|| {
            let Some(holding) = leases.open(charge, self.engine.controls().sharers(domain, global), now) else {
                return leases.find(charge);
            };
            self.in_background(
                Keeper { limiter: self.handle(), holding: holding.clone(), tier, global, domain: domain.into() }.run(),
            );
            Some(holding)
        })
    }
}

fn spend_from(holding: &Arc<Holding>, ledger: &mut Ledger, charge: &Charge, now: i64) -> Attempt {
    let spent = ledger.spend(charge.need, charge.take, now);
    if ledger.wants_renewal(now) {
        holding.needed.notify_one();
    }
    match spent {
        Ok(()) => Attempt::Decided(Standing {
            taken: charge.take,
            level: Some(ledger.level(now)),
            source: Source::ReplicaLease(holding.clone()),
            ..Standing::passed()
        }),
        Err(Shortage::Empty(wait)) => Attempt::Decided(refused(charge, ledger, wait, now)),
        Err(Shortage::Renewing) => Attempt::Renewing,
        Err(Shortage::Unreachable | Shortage::NotLeased) => Attempt::Exact,
    }
}

fn refused(charge: &Charge, ledger: &Ledger, wait: i64, now: i64) -> Standing {
    Standing::empty(charge, Duration::from_micros(wait.max(1) as u64), ledger.level(now).until_full)
}

/// Two thirds of the time left, which keeps a third for another way to decide.
fn most_of(deadline: Instant) -> Instant {
    deadline - deadline.saturating_duration_since(Instant::now()) / 3
}
