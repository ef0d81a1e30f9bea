//! The state of the way to a collector, so that an outage is one log line and not one for each attempt.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Debug)]
pub struct Link {
    what: &'static str,
    down: AtomicBool,
}

impl Link {
    pub fn new(what: &'static str) -> Link {
        Link { what, down: AtomicBool::new(false) }
    }

    pub fn report(&self, attempt: &Result<(), impl Display>) {
        match (self.down.swap(attempt.is_err(), Ordering::Relaxed), attempt) {
            (false, Err(error)) => tracing::warn!(%error, "cannot send {}", self.what),
            (true, Ok(())) => tracing::info!("sending {} again", self.what),
            _ => {}
        }
    }
}
