//! Holds a node's queue and circuit breaker.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use tokio_util::sync::CancellationToken;

use super::context::ThreadContext;
use super::queue::{Job, Queue};
use crate::bucket::Key;
use crate::store::StoreError;
use crate::store::redis::health::{NodeHealth, Outage};
use crate::store::redis::protocol::{Connection, Redirect, RedisError, Topology};
use crate::store::redis::settings::Address;

/// What a node reports to the router that started it.
pub trait NodeOwner {
    /// Whether redirects are followed. Outside a cluster they are errors.
    fn is_cluster(&self) -> bool;
    /// The handshake has found out what kind of server the configured address is.
    fn identified(self: Rc<Self>, topology: &Topology);
    /// Redis refused to start the script that held these jobs, so they can safely be sent again.
    fn resend(self: Rc<Self>, redirect: &Redirect, from: &Rc<Node>, jobs: Vec<Job>);
}

/// One Redis server, as one thread sees it.
pub struct Node {
    pub address: Address,
    pub(super) context: Rc<ThreadContext>,
    pub(super) owner: Weak<dyn NodeOwner>,
    pub health: Arc<NodeHealth>,
    pub queue: RefCell<Queue>,
    /// Cancelled when the node leaves the topology.
    pub retired: CancellationToken,
    /// When the topology or a redirect last mentioned this node.
    pub last_seen: Cell<Instant>,
    breaker: RefCell<Breaker>,
    idle_pipelines: Cell<Option<Waker>>,
    reported_length: Cell<usize>,
    /// The key of a recently failed decision. The write probe uses its slot and prefix, which the ACL is sure to allow.
    failed_key: Cell<Option<Key>>,
}

/// A node's circuit breaker. While it is open, decisions fail at once.
enum Breaker {
    /// Decisions wait for the first attempt to connect.
    Untried,
    Closed(Rc<Connection>),
    Open(StoreError, Outage),
    Retired,
}

impl Node {
    pub(super) fn new(address: Address, context: Rc<ThreadContext>, owner: Weak<dyn NodeOwner>) -> Node {
        Node {
            health: context.registry.health(address.to_string()),
            address,
            owner,
            queue: RefCell::default(),
            retired: context.stopped.child_token(),
            last_seen: Cell::new(Instant::now()),
            breaker: RefCell::new(Breaker::Untried),
            idle_pipelines: Cell::new(None),
            reported_length: Cell::new(0),
            failed_key: Cell::new(None),
            context,
        }
    }

    pub fn submit(&self, job: Job) {
        if let Breaker::Open(error, _) = *self.breaker.borrow() {
            return self.refuse(job, error);
        }
        self.queue.borrow_mut().push(job);
        if let Some(waker) = self.idle_pipelines.take() {
            waker.wake();
        }
    }

    pub(super) fn refuse(&self, job: Job, error: StoreError) {
        self.failed_key.set(self.failed_key.take().or_else(|| job.first_key().map(Key::detached)));
        job.responder.not_applied(error);
    }

    pub(super) fn take_failed_key(&self) -> Option<Key> {
        self.failed_key.take()
    }

    /// Waits for a queued job and returns `true`, or returns `false` if `ended` says that the session is over.
    pub(super) async fn has_work(&self, ended: impl Fn() -> bool) -> bool {
        poll_fn(|context| {
            if ended() {
                return Poll::Ready(false);
            }
            if self.queue.borrow().is_empty() {
                self.idle_pipelines.set(Some(context.waker().clone()));
                return Poll::Pending;
            }
            Poll::Ready(true)
        })
        .await
    }

    /// `None` before the first attempt to connect has ended.
    pub fn connection(&self) -> Option<Result<Rc<Connection>, StoreError>> {
        match &*self.breaker.borrow() {
            Breaker::Untried => None,
            Breaker::Closed(connection) => Some(Ok(connection.clone())),
            Breaker::Open(error, _) => Some(Err(*error)),
            Breaker::Retired => Some(Err(StoreError::Unreachable)),
        }
    }

    pub fn is_breaker_open(&self) -> bool {
        matches!(*self.breaker.borrow(), Breaker::Open(..))
    }

    /// Stops using the node. Scripts in flight are still awaited, and the caller must reroute the queued jobs.
    pub fn retire(&self) {
        self.retired.cancel();
        self.breaker.replace(Breaker::Retired);
    }

    pub(super) fn open_breaker(&self, failure: &RedisError) {
        if self.retired.is_cancelled() {
            return;
        }
        if let Breaker::Open(error, outage) = &mut *self.breaker.borrow_mut() {
            *error = failure.store_error();
            return outage.update(failure);
        }
        self.breaker.replace(Breaker::Open(failure.store_error(), Outage::begin(self.health.clone(), failure)));
        for job in self.queue.borrow_mut().take_all() {
            self.refuse(job, failure.store_error());
        }
        self.report_queue();
        self.context.refresh_topology.notify_one();
        self.context.changed.notify_waiters();
    }

    pub(super) fn close_breaker(&self, connection: Rc<Connection>) {
        if self.retired.is_cancelled() {
            return;
        }
        if let Breaker::Open(_, outage) = self.breaker.replace(Breaker::Closed(connection)) {
            outage.recover();
        }
        self.context.changed.notify_waiters();
    }

    pub(super) fn report_queue(&self) {
        let length = self.queue.borrow().len();
        self.health.count_queued(self.reported_length.replace(length), length);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.health.count_queued(self.reported_length.get(), 0);
    }
}
