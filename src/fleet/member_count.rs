//! Counts the replicas, or the regions, that share a limit.

use std::time::{Duration, Instant};

/// How long the count is kept from falling after an outage, while the other members reconnect.
const HOLD: Duration = Duration::from_secs(15);

/// The number of live members. It does not fall during or just after an outage, which would raise each one's share.
#[derive(Default)]
pub(super) struct MemberCount {
    count: u32,
    heartbeat_failed: bool,
    held_until: Option<Instant>,
}

impl MemberCount {
    /// It is 0 until the members have been counted once.
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn record_failure(&mut self) {
        self.heartbeat_failed = true;
    }

    /// Records a heartbeat's count. If Redis had to add this member anew, it may have lost the others too.
    pub fn observe(&mut self, members: u32, added: bool, now: Instant) {
        if (std::mem::take(&mut self.heartbeat_failed) || added) && self.count > 0 {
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
    fn follows_the_members_while_redis_is_healthy() {
        let (mut counter, now) = (MemberCount::default(), Instant::now());
        counter.record_failure();
        assert_eq!(counter.count(), 0);
        counter.observe(3, true, now);
        assert_eq!(counter.count(), 3);
        counter.observe(2, false, now);
        assert_eq!(counter.count(), 2);
    }

    #[test]
    fn is_held_for_a_while_after_an_outage_of_any_length() {
        let (mut counter, start) = (MemberCount::default(), Instant::now());
        counter.observe(3, true, start);
        counter.record_failure();
        assert_eq!(counter.count(), 3);
        let back = start + Duration::from_secs(3600);
        counter.observe(1, false, back);
        counter.observe(2, false, back + HOLD / 2);
        assert_eq!(counter.count(), 3);
        counter.observe(2, false, back + HOLD);
        assert_eq!(counter.count(), 2);
    }

    #[test]
    fn is_held_when_redis_was_emptied_unnoticed_and_may_still_grow() {
        let (mut counter, now) = (MemberCount::default(), Instant::now());
        counter.observe(3, true, now);
        counter.observe(1, true, now);
        assert_eq!(counter.count(), 3);
        counter.observe(4, false, now);
        assert_eq!(counter.count(), 4);
    }
}
