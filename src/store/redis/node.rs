//! One Redis server as one core sees it: its queue and its breaker.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use tokio_util::sync::CancellationToken;

use super::address::Address;
use super::failure::Failure;
use super::health::{Health, Outage};
use super::link::Link;
use super::queue::{Job, Queue};
use super::router::{Core, Router};
use super::supervisor;
use crate::bucket::Key;
use crate::store::StoreError;

pub struct Node {
    pub address: Address,
    pub core: Rc<Core>,
    pub router: Weak<Router>,
    pub health: Arc<Health>,
    pub queue: RefCell<Queue>,
    /// Cancelled when the node leaves the map.
    pub retired: CancellationToken,
    /// When the map or a redirect last named it.
    pub named: Cell<Instant>,
    breaker: RefCell<Breaker>,
    idle_flights: Cell<Option<Waker>>,
    reported_length: Cell<usize>,
    /// The key of a decision that failed lately. The probe writes beside it, where the slot and the ACL surely allow.
    failed_key: Cell<Option<Key>>,
}

enum Breaker {
    /// Decisions wait for the first attempt to connect.
    Untried,
    Closed(Rc<Link>),
    Open(StoreError, Outage),
    Retired,
}

impl Node {
    pub fn start(address: Address, router: &Rc<Router>) -> Rc<Node> {
        let core = router.core.clone();
        let node = Rc::new(Node {
            health: core.redis.registry.health(address.to_string()),
            address,
            router: Rc::downgrade(router),
            queue: RefCell::default(),
            retired: core.stopped.child_token(),
            named: Cell::new(Instant::now()),
            breaker: RefCell::new(Breaker::Untried),
            idle_flights: Cell::new(None),
            reported_length: Cell::new(0),
            failed_key: Cell::new(None),
            core,
        });
        tokio::task::spawn_local(node.retired.clone().run_until_cancelled_owned(supervisor::run(node.clone())));
        node
    }

    pub fn submit(&self, job: Job) {
        if let Breaker::Open(fault, _) = *self.breaker.borrow() {
            return self.refuse(&job, fault);
        }
        self.queue.borrow_mut().push(job, &self.core.waiters);
        if let Some(waker) = self.idle_flights.take() {
            waker.wake();
        }
    }

    pub fn refuse(&self, job: &Job, fault: StoreError) {
        self.failed_key.set(self.failed_key.take().or_else(|| job.first_key().map(Key::detached)));
        self.core.waiters.answer(job.ticket, Err(fault));
    }

    pub fn take_failed_key(&self) -> Option<Key> {
        self.failed_key.take()
    }

    /// `false` once `ended` says that the caller's connection is no longer the node's.
    pub async fn has_work(&self, ended: impl Fn() -> bool) -> bool {
        poll_fn(|context| {
            if ended() {
                return Poll::Ready(false);
            }
            if self.queue.borrow().is_empty() {
                self.idle_flights.set(Some(context.waker().clone()));
                return Poll::Pending;
            }
            Poll::Ready(true)
        })
        .await
    }

    /// `None` before the first attempt to connect has ended.
    pub fn link(&self) -> Option<Result<Rc<Link>, StoreError>> {
        match &*self.breaker.borrow() {
            Breaker::Untried => None,
            Breaker::Closed(link) => Some(Ok(link.clone())),
            Breaker::Open(fault, _) => Some(Err(*fault)),
            Breaker::Retired => Some(Err(StoreError::Unreachable)),
        }
    }

    pub fn is_sick(&self) -> bool {
        matches!(*self.breaker.borrow(), Breaker::Open(..))
    }

    /// Scripts in flight are still awaited. The caller takes over the queue.
    pub fn retire(&self) {
        self.retired.cancel();
        self.breaker.replace(Breaker::Retired);
    }

    pub fn open_breaker(&self, failure: &Failure) {
        if self.retired.is_cancelled() {
            return;
        }
        if let Breaker::Open(fault, outage) = &mut *self.breaker.borrow_mut() {
            *fault = failure.fault();
            return outage.update(failure);
        }
        self.breaker.replace(Breaker::Open(failure.fault(), Outage::begin(self.health.clone(), failure)));
        for job in self.queue.borrow_mut().take_all() {
            self.refuse(&job, failure.fault());
        }
        self.report_queue();
        self.core.map_in_doubt.notify_one();
        self.core.changed.notify_waiters();
    }

    pub fn close_breaker(&self, link: Rc<Link>) {
        if self.retired.is_cancelled() {
            return;
        }
        if let Breaker::Open(_, outage) = self.breaker.replace(Breaker::Closed(link)) {
            outage.recover();
        }
        self.core.changed.notify_waiters();
    }

    pub fn report_queue(&self) {
        let length = self.queue.borrow().len();
        self.health.count_queued(self.reported_length.replace(length), length);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.health.count_queued(self.reported_length.get(), 0);
    }
}
