//! Tests of callers' results and fates.

use std::time::Duration;

use super::*;

const TIMED_OUT: Poll<Result<Outcome, StoreError>> = Poll::Ready(Err(StoreError::Timeout));

fn enter(waiters: &Rc<Waiters>, wait_until: Instant, apply_by: ApplyBy) -> (PendingDecision, Responder) {
    waiters.enter(Deadline { wait_until, apply_by })
}

fn result(pending: &mut PendingDecision) -> Poll<Result<Outcome, StoreError>> {
    Pin::new(pending).poll(&mut Context::from_waker(Waker::noop()))
}

fn fate(pending: &mut PendingDecision) -> Poll<Fate> {
    pending.poll_fate(&mut Context::from_waker(Waker::noop()))
}

fn timed_out(apply_by: ApplyBy, is_in_flight: bool) -> (PendingDecision, Responder) {
    let (waiters, now) = (Rc::default(), Instant::now());
    let (mut pending, mut responder) = enter(&waiters, now, apply_by);
    responder.set_in_flight(is_in_flight);
    waiters.expire(now);
    assert_eq!(result(&mut pending), TIMED_OUT);
    (pending, responder)
}

#[test]
fn a_late_reply_does_not_reach_the_slots_next_caller() {
    let (waiters, now) = (Rc::default(), Instant::now());
    let (_, first) = enter(&waiters, now, ApplyBy::CallerTimeout);
    let (mut second, _responder) = enter(&waiters, now, ApplyBy::CallerTimeout);
    assert_eq!(first.slot, second.slot);
    first.applied(Outcome::default());
    assert_eq!(result(&mut second), Poll::Pending);
}

#[test]
fn only_callers_past_their_deadline_expire() {
    let (waiters, now) = (Rc::default(), Instant::now());
    let later = now + Duration::from_millis(5);
    let [mut long, mut short] = [later, now].map(|until| enter(&waiters, until, ApplyBy::CallerTimeout));
    assert_eq!(waiters.due.get(), Some(now));
    waiters.expire(now);
    assert_eq!(result(&mut short.0), TIMED_OUT);
    assert_eq!((result(&mut long.0), waiters.due.get()), (Poll::Pending, Some(later)));
}

#[test]
fn a_decision_that_timed_out_in_the_queue_is_known_at_once_not_to_be_applied() {
    let (mut pending, responder) = timed_out(ApplyBy::CallerTimeout, false);
    assert_eq!((fate(&mut pending), responder.is_awaited()), (Poll::Ready(Fate::NotApplied), false));
}

#[test]
fn a_decision_that_may_still_be_applied_is_followed() {
    for (apply_by, is_in_flight, if_lost) in
        [(ApplyBy::CallerTimeout, true, Fate::Unknown), (ApplyBy::AnyTime, false, Fate::NotApplied)]
    {
        let (mut pending, responder) = timed_out(apply_by, is_in_flight);
        assert_eq!(fate(&mut pending), Poll::Pending);
        responder.applied(Outcome::default());
        assert_eq!(fate(&mut pending), Poll::Ready(Fate::Applied(Outcome::default())));

        let (mut pending, _) = timed_out(apply_by, is_in_flight);
        assert_eq!(fate(&mut pending), Poll::Ready(if_lost));
    }
}
