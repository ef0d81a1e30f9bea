//! Finds out whether a block refuses a request.

use std::time::Duration;

use smallvec::SmallVec;

use super::hits::HitKind;
use crate::controls::DomainControls;
use crate::limiter::Request;
use crate::rules::Matches;

/// The blocks that refuse a request.
pub struct Blocked {
    /// The descriptors that they cover.
    pub descriptors: SmallVec<[usize; 2]>,
    /// The time until the last of them ends, if they all do.
    pub ends_in: Option<Duration>,
}

/// A request that only releases, refunds or reports is never blocked. `found` has each descriptor's matches.
pub fn find(controls: &DomainControls<'_>, request: &Request<'_>, found: &[Matches<'_>]) -> Option<Box<Blocked>> {
    let (mut descriptors, mut end) = (SmallVec::new(), Some(0));
    for (index, descriptor) in request.descriptors.iter().enumerate() {
        let blocks = controls.blocks(&descriptor.entries);
        descriptors.extend((!blocks.is_empty()).then_some(index));
        end = blocks.iter().fold(end, |end, block| Some(end?.max(block.until?)));
    }
    let mut kinds = request.descriptors.iter().zip(found).map(|(it, matches)| HitKind::of(it, request.hits, matches).0);
    (!descriptors.is_empty() && kinds.any(HitKind::asks_for_admission)).then(|| {
        let ends_in = end.map(|end| Duration::from_micros((end - controls.now()).max(1) as u64));
        Box::new(Blocked { descriptors, ends_in })
    })
}
