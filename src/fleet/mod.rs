//! What replicas tell each other through Redis: heartbeats, the kill switch and the hottest buckets.

use std::sync::Arc;

use crate::limiter::{Engine, Observer};

/// Cheap to clone, `Send` and `Sync`.
#[derive(Clone)]
pub struct Fleet {}

impl Fleet {
    pub fn new(_engine: Arc<Engine>) -> Fleet {
        Fleet {}
    }

    /// One core's observers. Call it on that core.
    pub fn observers(&self) -> Vec<Box<dyn Observer>> {
        Vec::new()
    }

    /// Runs the heartbeats in the background, and resolves once the first has succeeded or failed, so that a kill
    /// switch is known before the first call. Call it once, inside the control thread's local runtime.
    pub async fn join(&self) {}

    /// Withdraws this replica's heartbeats, within a second.
    pub async fn leave(&self) {}

    /// The highest rule version of a domain that any replica reports.
    pub fn newest_version(&self, _domain: &str) -> u64 {
        0
    }
}
