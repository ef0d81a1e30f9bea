//! Tracks the callers that wait for Redis. Waiting allocates nothing, and one timer serves all their deadlines.

use std::cell::{Cell, RefCell};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokio::sync::Notify;

use crate::bucket::Outcome;
use crate::store::StoreError;

/// One thread's waiting callers, each in a reusable slot.
#[derive(Default)]
pub struct Waiters {
    slots: RefCell<Vec<WaiterSlot>>,
    free: RefCell<Vec<usize>>,
    last_serial: Cell<u64>,
    /// No deadline is earlier than this.
    due: Cell<Option<Instant>>,
    due_sooner: Notify,
}

/// Identifies a caller. The serial number keeps a late reply from reaching the slot's next caller.
#[derive(Clone, Copy)]
pub struct WaiterId {
    slot: usize,
    serial: u64,
}

/// Where a caller's result is left for it.
enum WaiterSlot {
    Free,
    Waiting { serial: u64, until: Instant, waker: Option<Waker> },
    Answered(Result<Outcome, StoreError>),
}

impl WaiterSlot {
    fn is_waiting_for(&self, waiter: WaiterId) -> bool {
        matches!(self, WaiterSlot::Waiting { serial, .. } if *serial == waiter.serial)
    }

    fn answer(&mut self, result: Result<Outcome, StoreError>) {
        if let WaiterSlot::Waiting { waker: Some(waker), .. } = std::mem::replace(self, WaiterSlot::Answered(result)) {
            waker.wake();
        }
    }
}

impl Waiters {
    /// Registers a caller, which holds its slot until [`Waiters::leave`].
    pub fn enter(&self, until: Instant) -> WaiterId {
        if self.due.get().is_none_or(|due| until < due) {
            self.due.set(Some(until));
            self.due_sooner.notify_one();
        }
        let serial = self.last_serial.get() + 1;
        self.last_serial.set(serial);
        let mut slots = self.slots.borrow_mut();
        let slot = self.free.borrow_mut().pop().unwrap_or_else(|| {
            slots.push(WaiterSlot::Free);
            slots.len() - 1
        });
        slots[slot] = WaiterSlot::Waiting { serial, until, waker: None };
        WaiterId { slot, serial }
    }

    pub fn leave(&self, waiter: WaiterId) {
        self.slots.borrow_mut()[waiter.slot] = WaiterSlot::Free;
        self.free.borrow_mut().push(waiter.slot);
    }

    pub fn is_waiting(&self, waiter: WaiterId) -> bool {
        self.slots.borrow().get(waiter.slot).is_some_and(|slot| slot.is_waiting_for(waiter))
    }

    /// Does nothing if the caller has been answered, or has left.
    pub fn answer(&self, waiter: WaiterId, result: Result<Outcome, StoreError>) {
        if let Some(slot) = self.slots.borrow_mut().get_mut(waiter.slot).filter(|slot| slot.is_waiting_for(waiter)) {
            slot.answer(result);
        }
    }

    pub fn poll(&self, waiter: WaiterId, context: &Context<'_>) -> Poll<Result<Outcome, StoreError>> {
        match &mut self.slots.borrow_mut()[waiter.slot] {
            WaiterSlot::Answered(result) => return Poll::Ready(std::mem::replace(result, Err(StoreError::Timeout))),
            WaiterSlot::Waiting { waker: Some(waker), .. } => waker.clone_from(context.waker()),
            WaiterSlot::Waiting { waker, .. } => *waker = Some(context.waker().clone()),
            WaiterSlot::Free => {}
        }
        Poll::Pending
    }

    /// Times callers out as their deadlines pass. While Redis is fast, it wakes about once per timeout period.
    pub async fn expire_on_time(&self) {
        loop {
            let sooner = self.due_sooner.notified();
            let Some(due) = self.due.get() else {
                sooner.await;
                continue;
            };
            if tokio::time::timeout_at(due.into(), sooner).await.is_err() {
                // If this thread was stalled, replies that arrived meanwhile are delivered first.
                tokio::task::yield_now().await;
                self.expire(Instant::now());
            }
        }
    }

    fn expire(&self, now: Instant) {
        let (mut slots, mut free) = (self.slots.borrow_mut(), self.free.borrow_mut());
        let mut due: Option<Instant> = None;
        for slot in slots.iter_mut() {
            match *slot {
                WaiterSlot::Waiting { until, .. } if until <= now => slot.answer(Err(StoreError::Timeout)),
                WaiterSlot::Waiting { until, .. } => due = Some(due.map_or(until, |due| due.min(until))),
                _ => {}
            }
        }
        self.due.set(due);
        // Shrinks the table when it is idle, so that the slots of a past burst are not scanned for ever.
        if free.len() == slots.len() {
            slots.clear();
            free.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn poll(waiters: &Waiters, waiter: WaiterId) -> Poll<Result<Outcome, StoreError>> {
        waiters.poll(waiter, &Context::from_waker(Waker::noop()))
    }

    #[test]
    fn a_late_reply_does_not_reach_the_slots_next_caller() {
        let (waiters, now) = (Waiters::default(), Instant::now());
        let first = waiters.enter(now);
        waiters.leave(first);
        waiters.expire(now);
        waiters.answer(first, Ok(Outcome::default()));
        let second = waiters.enter(now);
        waiters.answer(first, Ok(Outcome::default()));
        assert_eq!((second.slot, poll(&waiters, second)), (first.slot, Poll::Pending));
    }

    #[test]
    fn only_callers_past_their_deadline_expire() {
        let (waiters, now) = (Waiters::default(), Instant::now());
        let later = now + Duration::from_millis(5);
        let (long, short) = (waiters.enter(later), waiters.enter(now));
        assert_eq!(waiters.due.get(), Some(now));
        waiters.expire(now);
        assert_eq!(poll(&waiters, short), Poll::Ready(Err(StoreError::Timeout)));
        assert_eq!((poll(&waiters, long), waiters.due.get()), (Poll::Pending, Some(later)));
    }
}
