//! The task that renews one lease, and gives its tokens back at the end. It runs on the core that opened the lease.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::ledger::Step;
use super::{Holding, LeaseStats, LeaseTier};
use crate::bucket::{Charge, Decision, Taking};
use crate::limiter::Limiter;
use crate::limiter::dispatch::background_deadline;
use crate::limiter::standing::Standing;
use crate::rules::Policy;
use crate::store::redis::RedisStore;

pub(super) struct Keeper {
    pub limiter: Rc<Limiter>,
    pub holding: Arc<Holding>,
    pub tier: LeaseTier,
    /// Whether the bucket is a global one.
    pub global: bool,
    pub domain: Rc<str>,
}

impl Keeper {
    pub async fn run(self) {
        let leases = self.limiter.engine.leases(self.tier);
        let mut closing = self.limiter.closing.subscribe();
        loop {
            let (started, holders) =
                (Instant::now(), self.limiter.engine.controls().sharers(&self.domain, self.global));
            let step = match self.holding.ledger.lock() {
                mut ledger if *closing.borrow() => ledger.close(),
                mut ledger => ledger.next_step(holders, leases.time(started)),
            };
            match step {
                Step::SleepUntil(time) => {
                    // Nothing is on its way, so calls that wait must look again.
                    self.holding.renewed.notify_waiters();
                    tokio::select! {
                        () = tokio::time::sleep_until(leases.instant(time).into()) => {}
                        () = self.holding.needed.notified() => {}
                        _ = closing.changed() => {}
                    }
                }
                Step::Renew { mut tokens, owed } => {
                    let answer = self.renew(tokens, owed).await;
                    if let Some(answer) = answer.as_ref().filter(|answer| answer.had_room && self.draws_on_pool()) {
                        // A short pool is about to be topped up. Only a refusal shows that the global bucket is empty.
                        tokens = answer.taken;
                    }

                    self.holding.ledger.lock().renewed(tokens, answer.as_ref(), leases.time(Instant::now()));
                    self.holding.renewed.notify_waiters();
                    if answer.is_some() {
                        self.limiter.observers.iter().for_each(|it| it.lease_renewed(self.tier, started.elapsed()));
                    }
                }
                Step::Return(excess) => self.give_back(excess, 0).await,
                Step::Close { unspent, owed } => {
                    leases.remove(&self.holding);
                    self.holding.renewed.notify_waiters();
                    return self.give_back(unspent, owed).await;
                }
            }
        }
    }

    async fn renew(&self, tokens: i64, owed: i64) -> Option<Standing> {
        let lease = Charge { need: 1, taking: Taking::UpTo, ..self.charge(tokens) };
        if self.draws_on_pool() {
            // Under `deny` a draw takes from the region's pool or from nowhere.
            let drawn = self.limiter.draw_global(lease, None, Policy::Deny, &self.domain, background_deadline());
            return Box::pin(drawn).await.ok().filter(|standing| standing.failure.is_none());
        }
        let debt = (owed > 0).then(|| self.charge(0).refund(-owed));
        let answer = self.send(self.source(), debt.into_iter().chain([lease]).collect()).await?;
        if self.tier == LeaseTier::Region && answer.taken > 0 {
            let deposit = self.holding.pool_charge(0).refund(answer.taken);
            if self.send(self.limiter.redis.as_ref(), vec![deposit]).await.is_none() {
                let tokens = answer.taken as u64;
                self.settle(LeaseStats { leased: tokens, lost: tokens, ..LeaseStats::default() });
                return None;
            }
        }
        Some(answer)
    }

    async fn give_back(&self, mut unspent: i64, owed: i64) {
        if self.tier == LeaseTier::Region && unspent > 0 {
            let withdrawal = Charge { need: 1, taking: Taking::UpTo, ..self.holding.pool_charge(unspent) };
            let Some(withdrawn) = self.send(self.limiter.redis.as_ref(), vec![withdrawal]).await else {
                return self.settle(LeaseStats { lost: unspent as u64, ..LeaseStats::default() });
            };
            unspent = withdrawn.taken;
        }
        if unspent != owed {
            let returned = self.send(self.source(), vec![self.charge(0).refund(unspent - owed)]).await.is_some();
            let (returned, lost) = if returned { (unspent as u64, 0) } else { (0, unspent as u64) };
            self.settle(LeaseStats { returned, lost, ..LeaseStats::default() });
        }
    }

    fn charge(&self, tokens: i64) -> Charge {
        Charge::new(self.holding.key.clone(), self.holding.limit, tokens)
    }

    fn draws_on_pool(&self) -> bool {
        self.tier == LeaseTier::Replica && self.global
    }

    fn source(&self) -> Option<&RedisStore> {
        if self.global { self.limiter.global_redis.as_ref() } else { self.limiter.redis.as_ref() }
    }

    /// How the last of `charges` fared.
    async fn send(&self, redis: Option<&RedisStore>, charges: Vec<Charge>) -> Option<Standing> {
        self.limiter.ask(redis?, Rc::new(Decision { charges, record: None }), background_deadline()).await.ok()?.pop()
    }

    fn settle(&self, stats: LeaseStats) {
        self.limiter.engine.leases(self.tier).settle(&self.holding, stats);
    }
}
