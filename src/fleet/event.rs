//! Defines the events that replicas tell each other through their heartbeats, and keeps those that Redis did not take.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::keys::FleetKeys;
use crate::store::StoreError;

/// The most events that the log in Redis holds, and the most that wait in a replica to be sent.
pub(super) const MAX_EVENTS: usize = 4096;

/// Something that every replica should act on. It is stored as JSON, and a release skips kinds that it does not know.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Event {
    /// The keys of this domain have changed, so replicas should poll it.
    DomainChanged(String),
    /// The bucket with this key was refilled by the replica or command `by`.
    BucketReset { key: String, by: String },
}

/// Sends events to one Redis, and keeps them for the next heartbeat if that fails.
#[derive(Default)]
pub(super) struct Outbox(Mutex<BTreeSet<Event>>);

impl Outbox {
    /// Sends `events` together with any that are waiting. Returns the last one's position in the log, or 0 for none.
    pub async fn send(&self, keys: &FleetKeys<'_>, events: impl IntoIterator<Item = Event>) -> Result<i64, StoreError> {
        let waiting = std::mem::take(&mut *self.0.lock());
        let events: Vec<_> = waiting.into_iter().chain(events).collect();
        if events.is_empty() {
            return Ok(0);
        }
        keys.announce(&events).await.inspect_err(|_| self.keep(events))
    }

    pub fn keep(&self, events: impl IntoIterator<Item = Event>) {
        let mut waiting = self.0.lock();
        let room = MAX_EVENTS.saturating_sub(waiting.len());
        waiting.extend(events.into_iter().take(room));
    }
}
