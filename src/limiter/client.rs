//! Sends decisions to a store, and turns its outcomes into results.

use std::rc::Rc;
use std::sync::Arc;

use tokio::time::Instant;

use super::fallback::ExhaustedCache;
use super::result::ChargeResult;
use super::tasks::{Tasks, background_deadline};
use crate::bucket::{Charge, Decision, IdempotencyRecord};
use crate::store::{ApplyBy, Connections, Deadline, Store, StoreError};

/// A store as the limiter uses it. Every reading that passes through is remembered for the fallback.
#[derive(Clone)]
pub struct StoreClient {
    pub store: Rc<dyn Store>,
    exhausted: Arc<ExhaustedCache>,
    tasks: Tasks,
}

/// One thread's clients for the regional and the global store.
#[derive(Clone)]
pub struct StoreClients {
    pub regional: StoreClient,
    /// Without a global store this is the regional one. No rule with `scope: global` loads then.
    pub global: StoreClient,
}

impl StoreClients {
    pub fn new(connections: Connections, exhausted: &Arc<ExhaustedCache>, tasks: &Tasks) -> StoreClients {
        let client = |store| StoreClient { store, exhausted: exhausted.clone(), tasks: tasks.clone() };
        let global = connections.global.unwrap_or_else(|| connections.regional.clone());
        StoreClients { regional: client(connections.regional), global: client(global) }
    }

    pub fn get(&self, global: bool) -> &StoreClient {
        if global { &self.global } else { &self.regional }
    }

    pub async fn first_contact(&self) {
        self.regional.store.first_contact().await;
        self.global.store.first_contact().await;
    }
}

impl StoreClient {
    /// Makes one atomic decision. It is queued at once, before the future is polled.
    pub fn decide(
        &self,
        decision: Rc<Decision>,
        wait_until: Instant,
    ) -> impl Future<Output = Result<Vec<ChargeResult>, StoreError>> {
        let only_reports = decision.charges.iter().all(Charge::is_report);
        let apply_by = if only_reports { ApplyBy::AnyTime } else { ApplyBy::CallerTimeout };
        let reply = self.store.decide(decision.clone(), Deadline { wait_until: wait_until.into_std(), apply_by });
        async move {
            let outcome = reply.await?;
            self.exhausted.record(&decision.charges, &outcome);
            Ok(ChargeResult::of_outcome(&decision.charges, &outcome))
        }
    }

    /// Makes one atomic decision, and returns the result of its last charge.
    pub async fn charge(
        &self,
        charges: Vec<Charge>,
        record: Option<IdempotencyRecord>,
        wait_until: Instant,
    ) -> Result<ChargeResult, StoreError> {
        self.decide(Rc::new(Decision { charges, record }), wait_until).await?.pop().ok_or(StoreError::ErrorReply)
    }

    /// Sends a refund or a usage report whose outcome nobody waits for.
    pub fn send_detached(&self, charge: Charge, record: Option<IdempotencyRecord>, apply_by: ApplyBy) {
        let deadline = Deadline { wait_until: background_deadline().into_std(), apply_by };
        self.tasks.spawn(self.store.decide(Rc::new(Decision { charges: vec![charge], record }), deadline));
    }
}
