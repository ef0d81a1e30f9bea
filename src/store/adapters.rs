//! Redis and the embedded store as implementations of [`Store`].

use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{FutureExt, LocalBoxFuture};

use super::memory::MemoryStore;
use super::redis::RedisStore;
use super::{Deadline, Reply, Store, StoreError};
use crate::bucket::{Decision, Key, Outcome};
use crate::clock::Clock;

const DELETE_TIMEOUT: Duration = Duration::from_secs(2);

impl Store for RedisStore {
    fn first_contact(&self) -> LocalBoxFuture<'_, ()> {
        self.settled().boxed_local()
    }

    fn partition(&self, key: &Key) -> u64 {
        RedisStore::partition(self, key)
    }

    fn decide(&self, decision: Rc<Decision>, deadline: Deadline) -> Reply {
        RedisStore::decide(self, decision, deadline).boxed_local()
    }

    fn delete<'a>(&'a self, key: &'a Key) -> LocalBoxFuture<'a, Result<(), StoreError>> {
        let command = vec![Bytes::from_static(b"DEL"), key.0.clone()];
        self.command(key, command, DELETE_TIMEOUT).map(|reply| reply.map(drop)).boxed_local()
    }
}

/// Buckets in this process, with the clock that they refill by.
#[derive(Clone)]
pub struct EmbeddedStore {
    pub(super) memory: Arc<MemoryStore>,
    pub(super) clock: Clock,
}

impl EmbeddedStore {
    pub fn apply(&self, decision: &Decision) -> Outcome {
        self.memory.decide(decision, || self.clock.now())
    }

    pub fn remove(&self, key: &Key) {
        self.memory.remove(key);
    }
}

impl Store for EmbeddedStore {
    fn first_contact(&self) -> LocalBoxFuture<'_, ()> {
        ready(()).boxed_local()
    }

    fn partition(&self, _key: &Key) -> u64 {
        0
    }

    fn decide_now(&self, decision: &Decision) -> Option<Outcome> {
        Some(self.apply(decision))
    }

    fn decide(&self, decision: Rc<Decision>, _deadline: Deadline) -> Reply {
        ready(Ok(self.apply(&decision))).boxed_local()
    }

    fn delete<'a>(&'a self, key: &'a Key) -> LocalBoxFuture<'a, Result<(), StoreError>> {
        self.remove(key);
        ready(Ok(())).boxed_local()
    }
}
