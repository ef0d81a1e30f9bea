//! Finds out whether a block refuses a request.

use std::time::Duration;

use smallvec::SmallVec;

use super::hits::HitKind;
use crate::controls::DomainControls;
use crate::limiter::{Reason, Request};
use crate::rules::Matches;

/// The blocks that refuse a request.
pub struct Blocked {
    /// The descriptors that they cover, or that have too many combinations of values to be searched.
    pub descriptors: SmallVec<[usize; 2]>,
    pub reason: Reason,
    /// The time until the last of them ends, if they all do.
    pub ends_in: Option<Duration>,
}

/// A request that only releases, refunds or reports is never blocked. `found` has each descriptor's matches.
pub fn find(controls: &DomainControls<'_>, request: &Request<'_>, found: &[Matches<'_>]) -> Option<Box<Blocked>> {
    let (mut descriptors, mut end, mut reason) = (SmallVec::new(), Some(0), Reason::TooManyCombinations);
    for (index, descriptor) in request.descriptors.iter().enumerate() {
        let Ok(blocks) = controls.blocks(&descriptor.entries) else {
            // A block may cover it, so padding a descriptor must not get it through.
            descriptors.push(index);
            end = None;
            continue;
        };
        if !blocks.is_empty() {
            descriptors.push(index);
            reason = Reason::Blocked;
        }
        end = blocks.iter().fold(end, |end, block| Some(end?.max(block.until?)));
    }
    let mut kinds = request.descriptors.iter().zip(found).map(|(it, matches)| HitKind::of(it, request.hits, matches).0);
    (!descriptors.is_empty() && kinds.any(HitKind::asks_for_admission)).then(|| {
        let ends_in = end.map(|end| Duration::from_micros((end - controls.now()).max(1) as u64));
        Box::new(Blocked { descriptors, reason, ends_in })
    })
}
