//! Logs a collector's outage once when it starts and once when it ends, not on each attempt.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

/// Remembers whether the last attempt to send `what` failed.
#[derive(Debug)]
pub struct OutageLog {
    what: &'static str,
    down: AtomicBool,
}

impl OutageLog {
    pub fn new(what: &'static str) -> OutageLog {
        OutageLog { what, down: AtomicBool::new(false) }
    }

    pub fn report(&self, attempt: &Result<(), impl Display>) {
        match (self.down.swap(attempt.is_err(), Ordering::Relaxed), attempt) {
            (false, Err(error)) => tracing::warn!(%error, "cannot send {}", self.what),
            (true, Ok(())) => tracing::info!("sending {} again", self.what),
            _ => {}
        }
    }
}
