//! From a request to its answer: `plan` turns it into charges, `dispatch` has each decided where its bucket lives,
//! `fallback` answers for those whose store failed, and `report` words the result.

mod answer;
mod controls;
mod dispatch;
mod empties;
mod engine;
mod fallback;
mod inspect;
mod intent;
mod lease;
mod plan;
mod report;
mod request;
mod settings;
mod standing;

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use answer::{Answer, BucketOutcome, BucketReport, Reason, Refusal, Status, Verdict, ceil_millis, ceil_seconds};
pub use controls::Controls;
pub use engine::Engine;
pub use lease::{LeaseStats, LeaseTier};
pub use request::{Descriptor, InvalidRequest, MAX_DESCRIPTORS, MAX_ENTRIES, Override, Rejection, Request};
pub use settings::LimiterSettings;
use tokio::sync::watch;

use self::empties::Empties;
use self::plan::Planner;
use crate::rules::{Mode, RuleSet};
use crate::store::ScriptObserver;
use crate::store::redis::RedisStore;

/// Watches one core's decisions. It runs on the request path, so it must be quick.
pub trait Observer {
    fn decided(&self, rules: &Arc<RuleSet>, request: &Request<'_>, answer: &Answer<'_>, elapsed: Duration);

    fn rejected(&self, _cause: Rejection) {}

    fn lease_renewed(&self, _tier: LeaseTier, _elapsed: Duration) {}
}

/// One core's limiter. It stays on its thread.
pub struct Limiter {
    this: Weak<Limiter>,
    engine: Arc<Engine>,
    #[expect(clippy::redundant_allocation, reason = "the Rc is counted on this core alone")]
    rules: RefCell<Rc<Arc<RuleSet>>>,
    planner: RefCell<Planner>,
    redis: Option<RedisStore>,
    global_redis: Option<RedisStore>,
    empties: Arc<Empties>,
    observers: Vec<Box<dyn Observer>>,
    /// Turns true at shutdown. Each background task holds a receiver until it is done.
    closing: watch::Sender<bool>,
}

impl Limiter {
    /// Call it inside a local runtime.
    pub fn new(engine: Arc<Engine>, observers: Vec<Box<dyn Observer>>, scripts: Option<ScriptObserver>) -> Rc<Limiter> {
        Rc::new_cyclic(|this| Limiter {
            this: this.clone(),
            rules: RefCell::new(Rc::new(engine.rules().current().clone())),
            planner: RefCell::default(),
            redis: engine.stores().redis().map(|redis| redis.connect(scripts)),
            global_redis: engine.stores().global_redis().map(|redis| redis.connect(None)),
            empties: engine.empties.for_new_core(),
            observers,
            closing: watch::Sender::new(false),
            engine,
        })
    }

    /// Resolves once the first attempt to reach Redis has succeeded or failed.
    pub async fn settled(&self) {
        for store in self.redis.iter().chain(&self.global_redis) {
            store.settled().await;
        }
    }

    /// The rules in force. The `Rc` keeps the count of references off the other cores.
    pub fn rules(&self) -> Rc<Arc<RuleSet>> {
        let (current, mut held) = (self.engine.rules().current(), self.rules.borrow_mut());
        if !Arc::ptr_eq(&current, &held) {
            *held = Rc::new(current.clone());
        }
        held.clone()
    }

    pub async fn decide<'r>(
        &self,
        rules: &'r Arc<RuleSet>,
        request: &Request<'_>,
    ) -> Result<Answer<'r>, InvalidRequest> {
        let started = Instant::now();
        request.validate().inspect_err(|_| self.reject(Rejection::Invalid))?;
        let settings = &self.engine.settings;
        let domain = rules.domain(request.domain);
        let mode = domain
            .map_or(Mode::Enforce, |domain| self.engine.mode(domain, self.engine.controls().switch(&domain.name)));
        let answer = match domain {
            Some(domain) if mode != Mode::Off => {
                let (plan, decision) = self.planner.borrow_mut().plan(rules, domain, request, settings);
                // The rest of the caller's time is for the answer to reach it.
                let patience =
                    request.timeout.map_or(Duration::MAX, |timeout| timeout / 4 * 3).min(settings.store_timeout);
                let decision = Rc::new(decision);
                let standings = self.dispatch(&decision, &plan, started, patience).await;
                report::answer(plan, decision, &standings, mode)
            }
            _ => Answer::without_limits(domain, mode, request.descriptors.len()),
        };
        let elapsed = started.elapsed();
        self.observers.iter().for_each(|observer| observer.decided(rules, request, &answer, elapsed));
        Ok(answer)
    }

    /// Tells the observers of a request that is not decided.
    #[cold]
    pub fn reject(&self, cause: Rejection) {
        self.observers.iter().for_each(|observer| observer.rejected(cause));
    }

    /// Gives unspent leases back and waits for refunds in flight. Call it after the last decision.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }

    /// For work that outlives a call.
    fn handle(&self) -> Rc<Limiter> {
        self.this.upgrade().expect("a limiter is only ever made in an Rc")
    }

    /// Runs `work` even if the call that started it is cancelled, and has [`Limiter::close`] wait for it.
    fn in_background<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> tokio::task::JoinHandle<T> {
        let unfinished = self.closing.subscribe();
        tokio::task::spawn_local(async move {
            let result = work.await;
            drop(unfinished);
            result
        })
    }
}
