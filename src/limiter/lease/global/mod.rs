//! `scope: global`: one budget in the global store, which each region spends from a pool in its own store.

mod state;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

pub use self::state::RegionLeaseState;
use super::account::{Account, Shortage};
use super::renewal::{self, TokenSource};
use super::table::{Lease, LeaseTable};
use super::{LeaseContext, LeaseStats, LeaseTables, LeaseTier, SECOND, two_thirds_of_remaining};
use crate::bucket::{Charge, Decision, IdempotencyRecord, Limit, Taking};
use crate::limiter::result::ChargeResult;
use crate::limiter::tasks::background_deadline;
use crate::store::{ApplyBy, Deadline, StoreError};

pub type RegionLease = Lease<RegionLeaseState>;

/// How a charge on a global budget fared.
pub enum GlobalDraw {
    FromPool(ChargeResult, Arc<RegionLease>),
    /// The replica has no room for another lease, so it asked the global store itself.
    FromGlobalStore(ChargeResult),
    NothingTaken(ChargeResult),
    /// The region has no tokens and could get none in time, so the policy must answer. If the global store is only
    /// slow, `renewing` is the lease that pays it for what the policy admits.
    NoTokens {
        renewing: Option<Arc<RegionLease>>,
    },
}

/// One thread's way to spend from global budgets.
pub struct GlobalBudgets {
    table: Arc<LeaseTable<RegionLeaseState>>,
    context: LeaseContext,
}

impl GlobalBudgets {
    pub fn new(tables: &LeaseTables, context: LeaseContext) -> Rc<GlobalBudgets> {
        Rc::new(GlobalBudgets { table: tables.region.clone(), context })
    }

    /// Spends from the region's pool. An error means that the regional store failed.
    pub async fn try_charge(
        self: &Rc<Self>,
        charge: &Charge,
        record: Option<IdempotencyRecord>,
        domain: &str,
        deadline: Instant,
    ) -> Result<GlobalDraw, StoreError> {
        let global = &self.context.stores.global;
        if charge.most_used() < 0 {
            return Ok(GlobalDraw::NothingTaken(ChargeResult::empty(charge, Duration::ZERO, Duration::ZERO)));
        }
        if charge.is_report() {
            global.send_detached(charge.clone(), record, ApplyBy::AnyTime);
            return Ok(GlobalDraw::NothingTaken(ChargeResult::passed()));
        }
        let wait_until = two_thirds_of_remaining(deadline);
        let mut counted_by: Option<Arc<RegionLease>> = None;
        loop {
            let Some(lease) = self.table.find(charge).or_else(|| self.open(charge, domain)) else {
                let result = global.charge(vec![charge.clone()], record, wait_until).await;
                return Ok(result.map_or(GlobalDraw::NoTokens { renewing: None }, GlobalDraw::FromGlobalStore));
            };
            if counted_by.replace(lease.clone()).is_none_or(|earlier| !Arc::ptr_eq(&earlier, &lease)) {
                lease.state.lock().note_demand(charge.need, charge.take, self.table.now());
            }
            let renewed = lease.renewed.notified();
            let result = self.charge_pool(&lease, charge, record.clone(), domain, deadline).await?;
            let now = self.table.now();
            let shortage = (!result.had_room).then(|| lease.state.lock().shortage(charge.need, now));
            if lease.state.lock().account.wants_renewal(now) {
                lease.needed.notify_one();
            }
            match shortage {
                None => return Ok(GlobalDraw::FromPool(result, lease.clone())),
                Some(Shortage::Empty(wait)) => {
                    return Ok(GlobalDraw::NothingTaken(lease.state.lock().account.refusal(charge, wait, now)));
                }
                Some(Shortage::Unreachable) => return Ok(GlobalDraw::NoTokens { renewing: None }),
                _ if Instant::now() >= wait_until => return Ok(GlobalDraw::NoTokens { renewing: Some(lease.clone()) }),
                Some(Shortage::Renewing) => _ = timeout_at(wait_until, renewed).await,
                // The lease has just closed, and the next turn of the loop opens another.
                Some(Shortage::NotLeased) => {}
            }
        }
    }

    /// Returns tokens to the pool, because another part refused their request.
    pub fn undo(&self, lease: &RegionLease, tokens: i64, record: Option<IdempotencyRecord>) {
        lease.state.lock().account.undo(tokens);
        self.context.stores.regional.send_detached(pool_charge(lease, 0).refund(tokens), record, ApplyBy::AnyTime);
    }

    fn open(self: &Rc<Self>, charge: &Charge, domain: &str) -> Option<Arc<RegionLease>> {
        let now = self.table.now();
        let state = |seed| RegionLeaseState::new(Account::new(charge.limit, 0.0, now, seed), now);
        let Some(lease) = self.table.insert(charge, state) else { return self.table.find(charge) };
        let source = BudgetSource { budgets: self.clone(), domain: domain.into() };
        let renewal = renewal::renew_until_closed(source, lease.clone(), self.table.clone(), self.context.clone());
        self.context.tasks.spawn(renewal);
        Some(lease)
    }

    async fn charge_pool(
        &self,
        lease: &RegionLease,
        charge: &Charge,
        record: Option<IdempotencyRecord>,
        domain: &str,
        deadline: Instant,
    ) -> Result<ChargeResult, StoreError> {
        let charges = vec![Charge { need: charge.need, taking: charge.taking, ..pool_charge(lease, charge.take) }];
        let deadline = Deadline { wait_until: deadline.into_std(), apply_by: ApplyBy::CallerTimeout };
        let outcome =
            self.context.stores.regional.store.decide(Rc::new(Decision { charges, record }), deadline).await?;
        let (reading, mut state) = (outcome.readings[0], lease.state.lock());
        if !outcome.repeated {
            let region_share = lease.limit.capacity() / u64::from(self.context.controls.regions(domain));
            // A pool's usage is negative by the number of tokens in it.
            state.spent_from_pool(reading.taken, -reading.used, region_share as i64);
        }
        Ok(ChargeResult {
            had_room: reading.had_room,
            taken: reading.taken,
            level: Some(state.account.level(self.table.now())),
            repeated: outcome.repeated,
            ..ChargeResult::passed()
        })
    }
}

/// A charge on the region's pool. The pool outlives the lease a little, so that its tokens can still be given back.
fn pool_charge(lease: &RegionLease, tokens: i64) -> Charge {
    Charge::new(lease.key.with_suffix("#pool"), Limit::pool((state::LIFETIME + 2 * SECOND) as u64), tokens)
}

/// A region's lease moves tokens between the bucket in the global store and the region's pool.
struct BudgetSource {
    budgets: Rc<GlobalBudgets>,
    domain: Box<str>,
}

impl TokenSource for BudgetSource {
    type State = RegionLeaseState;
    const TIER: LeaseTier = LeaseTier::Region;

    fn holders(&self) -> u32 {
        self.budgets.context.controls.sharers(&self.domain, true)
    }

    async fn draw(&self, lease: &RegionLease, tokens: i64) -> (i64, Option<ChargeResult>) {
        let (stores, owed) = (&self.budgets.context.stores, lease.state.lock().take_owed());
        let payment = (owed > 0).then(|| lease.charge(0).refund(-owed));
        let charges = payment.into_iter().chain([Charge { need: 1, taking: Taking::UpTo, ..lease.charge(tokens) }]);
        let Ok(answer) = stores.global.charge(charges.collect(), None, background_deadline()).await else {
            return (tokens, None);
        };
        let deposit = vec![pool_charge(lease, 0).refund(answer.taken)];
        if answer.taken > 0 && stores.regional.charge(deposit, None, background_deadline()).await.is_err() {
            let lost = answer.taken as u64;
            self.budgets.table.count(lease, LeaseStats { leased: lost, lost, ..LeaseStats::default() });
            return (tokens, None);
        }
        (tokens, Some(answer))
    }

    async fn give_back(&self, lease: &RegionLease, mut tokens: i64) -> LeaseStats {
        let stores = &self.budgets.context.stores;
        if tokens > 0 {
            let withdrawal = Charge { need: 1, taking: Taking::UpTo, ..pool_charge(lease, tokens) };
            match stores.regional.charge(vec![withdrawal], None, background_deadline()).await {
                Ok(withdrawn) => tokens = withdrawn.taken,
                Err(_) => return LeaseStats { lost: tokens as u64, ..LeaseStats::default() },
            }
        }
        let owed = lease.state.lock().take_owed();
        renewal::refund(&stores.global, lease, tokens, owed).await
    }
}
