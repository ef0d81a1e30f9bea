//! A store for tests, behind a network that delays and fails as a test says. It runs on Tokio's clock, which a test
//! can pause.

use std::cell::{Cell, RefCell};
use std::future::ready;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{FutureExt, LocalBoxFuture};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout_at};

use super::memory::MemoryStore;
use super::{ApplyBy, Deadline, Reply, Store, StoreError};
use crate::bucket::{Decision, Key, Outcome};
use crate::clock::Clock;

/// A wall clock that follows Tokio's, and starts at 08:00 UTC on 15 January 2027.
pub fn paused_clock() -> Clock {
    let start = Instant::now();
    Clock::new(move || 1_800_000_000_000_000 + start.elapsed().as_micros() as i64)
}

/// The buckets that all connections share.
pub struct FakeServer {
    memory: MemoryStore,
    clock: Clock,
    /// How many decisions have been applied.
    pub decisions: Cell<u64>,
}

impl FakeServer {
    pub fn new(clock: Clock) -> Rc<FakeServer> {
        Rc::new(FakeServer { memory: MemoryStore::new(100_000), clock, decisions: Cell::new(0) })
    }

    pub fn apply(&self, decision: &Decision) -> Outcome {
        self.decisions.update(|count| count + 1);
        self.memory.decide(decision, || self.clock.now())
    }
}

/// What happens to one decision on the network.
#[derive(Clone, Copy)]
pub enum Trip {
    /// The decision and its reply each take this long.
    Delayed { request: Duration, reply: Duration },
    /// The decision fails at once, unsent.
    Refused,
}

impl Trip {
    pub fn millis(request: u64, reply: u64) -> Trip {
        Trip::Delayed { request: Duration::from_millis(request), reply: Duration::from_millis(reply) }
    }
}

type Network = Box<dyn FnMut(&Decision) -> Trip>;

/// One replica's connection to a [`FakeServer`]. Each hash tag is a partition, as in Redis Cluster.
pub struct FakeStore {
    server: Rc<FakeServer>,
    network: RefCell<Network>,
}

impl FakeStore {
    /// A round trip takes 2 ms until the test says otherwise.
    pub fn new(server: &Rc<FakeServer>) -> Rc<FakeStore> {
        Rc::new(FakeStore { server: server.clone(), network: RefCell::new(Box::new(|_| Trip::millis(1, 1))) })
    }

    pub fn set_network(&self, network: impl FnMut(&Decision) -> Trip + 'static) {
        *self.network.borrow_mut() = Box::new(network);
    }
}

impl Store for FakeStore {
    fn first_contact(&self) -> LocalBoxFuture<'_, ()> {
        ready(()).boxed_local()
    }

    fn partition(&self, key: &Key) -> u64 {
        foldhash::quality::FixedState::default().hash_one(key.tag())
    }

    fn decide(&self, decision: Rc<Decision>, deadline: Deadline) -> Reply {
        let Trip::Delayed { request, reply } = self.network.borrow_mut()(&decision) else {
            return ready(Err(StoreError::Unreachable)).boxed_local();
        };
        let (server, wait_until) = (self.server.clone(), Instant::from_std(deadline.wait_until));
        let trip = spawn_local(async move {
            sleep(request).await;
            let in_time = match deadline.apply_by {
                ApplyBy::CallerTimeout => Instant::now() <= wait_until,
                ApplyBy::AnyTime => true,
                ApplyBy::StoreTime(time) => server.clock.now() <= time,
            };
            let outcome = in_time.then(|| server.apply(&decision));
            sleep(reply).await;
            outcome
        });
        timeout_at(wait_until, trip)
            .map(|trip| trip.ok().and_then(Result::unwrap).ok_or(StoreError::Timeout))
            .boxed_local()
    }

    fn delete<'a>(&'a self, key: &'a Key) -> LocalBoxFuture<'a, Result<(), StoreError>> {
        self.server.memory.remove(key);
        ready(Ok(())).boxed_local()
    }
}
