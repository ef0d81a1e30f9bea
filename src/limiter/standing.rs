//! How one charge fared, whoever decided it.

use std::sync::Arc;
use std::time::Duration;

use super::lease::Holding;
use crate::bucket::{Charge, Outcome, Reading};
use crate::rules::Policy;
use crate::store::ApplyBy;
use crate::store::StoreError;

#[derive(Clone, Default)]
pub struct Standing {
    pub had_room: bool,
    pub taken: i64,
    /// `None` if a policy answered without a bucket.
    pub level: Option<Level>,
    /// Until the same charge would have room; `None` if it never will.
    pub wait: Option<Duration>,
    pub source: Source,
    pub failure: Option<(StoreError, Policy)>,
    pub repeated: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Level {
    pub used: u64,
    pub left: u64,
    pub until_full: Duration,
}

/// Where taken tokens go back to, if another part of the request refuses.
#[derive(Clone, Default)]
pub enum Source {
    #[default]
    Nowhere,
    /// A refund after the apply_by would land in another window, and free tokens that it never took.
    Redis(ApplyBy),
    GlobalRedis,
    ReplicaLease(Arc<Holding>),
    RegionPool(Arc<Holding>),
    /// The region's own bucket, which stands in while the global Redis cannot be reached.
    RegionFallback(Box<Charge>, Option<Arc<Holding>>),
}

impl Standing {
    pub fn read(charge: &Charge, reading: &Reading, outcome: &Outcome) -> Standing {
        let (limit, now) = (&charge.limit, outcome.now);
        Standing {
            had_room: reading.had_room,
            taken: reading.taken,
            level: Some(Level {
                used: reading.used.max(0) as u64,
                left: reading.left(limit),
                until_full: reading.until_full(limit, now),
            }),
            wait: reading.wait(charge, now),
            source: Source::Redis(
                reading.window_end(limit, now).map_or(ApplyBy::AnyTime, |end| ApplyBy::StoreTime(end - 1)),
            ),
            failure: None,
            repeated: outcome.repeated,
        }
    }

    pub fn all(charges: &[Charge], outcome: &Outcome) -> Vec<Standing> {
        charges
            .iter()
            .zip(&outcome.readings)
            .map(|(charge, reading)| Standing::read(charge, reading, outcome))
            .collect()
    }

    /// Has room, and says nothing of a bucket.
    pub fn passed() -> Standing {
        Standing { had_room: true, wait: Some(Duration::ZERO), ..Standing::default() }
    }

    /// Known to be empty for `wait`, without asking the bucket.
    pub fn empty(charge: &Charge, wait: Duration, until_full: Duration) -> Standing {
        let level = Level { used: charge.limit.capacity(), left: 0, until_full: until_full.max(wait) };
        Standing { level: Some(level), wait: (charge.most_used() >= 0).then_some(wait), ..Standing::default() }
    }
}
