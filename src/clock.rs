//! The wall clock, which tests and rehearsals replace with a clock of their own.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

/// A source of the time in microseconds since the Unix epoch. It is cheap to clone.
#[derive(Clone)]
pub struct Clock(Arc<dyn Fn() -> i64 + Send + Sync>);

impl Clock {
    pub fn new(now: impl Fn() -> i64 + Send + Sync + 'static) -> Clock {
        Clock(Arc::new(now))
    }

    pub fn system() -> Clock {
        Clock::new(|| SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64)
    }

    pub fn now(&self) -> i64 {
        (self.0)()
    }
}
