//! How many replicas, or regions, share a limit.

use std::time::{Duration, Instant};

/// After an outage the others need this long to reconnect and be counted again.
const HOLD: Duration = Duration::from_secs(15);

/// A count that does not fall during an outage or just after one, when it would raise everybody's share.
#[derive(Default)]
pub(super) struct Census {
    count: u32,
    interrupted: bool,
    held_until: Option<Instant>,
}

impl Census {
    pub fn count(&self) -> u32 {
        self.count.max(1)
    }

    pub fn interrupt(&mut self) {
        self.interrupted = true;
    }

    /// `forgotten` says that Redis did not know us: it may have been emptied between two heartbeats.
    pub fn observe(&mut self, members: u32, forgotten: bool, now: Instant) {
        if (std::mem::take(&mut self.interrupted) || forgotten) && self.count > 0 {
            self.held_until = Some(now + HOLD);
        }
        let held = self.held_until.is_some_and(|until| now < until);
        self.count = if held { self.count.max(members) } else { members };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_members_while_redis_is_well() {
        let (mut census, now) = (Census::default(), Instant::now());
        assert_eq!(census.count(), 1);
        census.observe(3, true, now);
        assert_eq!(census.count(), 3);
        census.observe(2, false, now);
        assert_eq!(census.count(), 2);
    }

    #[test]
    fn is_held_for_a_while_after_an_outage_of_any_length() {
        let (mut census, start) = (Census::default(), Instant::now());
        census.observe(3, true, start);
        census.interrupt();
        assert_eq!(census.count(), 3);
        let back = start + Duration::from_secs(3600);
        census.observe(1, false, back);
        census.observe(2, false, back + HOLD / 2);
        assert_eq!(census.count(), 3);
        census.observe(2, false, back + HOLD);
        assert_eq!(census.count(), 2);
    }

    #[test]
    fn is_held_when_redis_was_emptied_unnoticed_and_may_still_grow() {
        let (mut census, now) = (Census::default(), Instant::now());
        census.observe(3, true, now);
        census.observe(1, true, now);
        assert_eq!(census.count(), 3);
        census.observe(4, false, now);
        assert_eq!(census.count(), 4);
    }
}
