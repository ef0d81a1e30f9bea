//! How long a caller waits for a decision, and how late a store may still apply it.

use std::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    /// The caller gets `StoreError::Timeout` at this instant.
    pub wait_until: Instant,
    pub apply_by: ApplyBy,
}

/// The time after which a store must leave a decision unapplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ApplyBy {
    /// The time at which the caller stops waiting.
    CallerTimeout,
    /// There is no such time. Refunds and usage reports are applied even if the caller has gone.
    AnyTime,
    /// This time on the store's clock, whether or not the caller has gone.
    StoreTime(i64),
}
