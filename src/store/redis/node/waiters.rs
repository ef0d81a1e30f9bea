//! Tracks the callers that wait for Redis, and what became of their decisions. Waiting allocates nothing, and one
//! timer serves all their deadlines.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokio::sync::Notify;

use crate::bucket::Outcome;
use crate::store::{ApplyBy, Deadline, Fate, StoreError};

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

/// Where a caller's result is left for it. A free slot has the serial number 0.
#[derive(Default)]
struct WaiterSlot {
    serial: u64,
    /// The caller's deadline, until the caller has been answered.
    until: Option<Instant>,
    waker: Option<Waker>,
    result: Option<Result<Outcome, StoreError>>,
    /// What a caller that has got an error is told. It is `None` while the decision may yet be applied.
    fate: Option<Fate>,
}

impl WaiterSlot {
    fn answer(&mut self, result: Result<Outcome, StoreError>) {
        if self.until.take().is_some() {
            self.result = Some(result);
        }
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// The future result of a queued decision. Dropping it stops the wait.
pub struct PendingDecision {
    waiters: Rc<Waiters>,
    slot: usize,
}

impl PendingDecision {
    /// What became of the decision. Call it only after the future has resolved to an error. It always resolves.
    pub fn poll_fate(&mut self, context: &mut Context<'_>) -> Poll<Fate> {
        self.poll_slot(context, |slot| slot.fate.clone())
    }

    fn poll_slot<T>(&self, context: &Context<'_>, read: impl FnOnce(&mut WaiterSlot) -> Option<T>) -> Poll<T> {
        let slot = &mut self.waiters.slots.borrow_mut()[self.slot];
        if let Some(value) = read(slot) {
            return Poll::Ready(value);
        }
        match &mut slot.waker {
            Some(waker) => waker.clone_from(context.waker()),
            waker => *waker = Some(context.waker().clone()),
        }
        Poll::Pending
    }
}

impl Future for PendingDecision {
    type Output = Result<Outcome, StoreError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_slot(context, |slot| slot.result.take())
    }
}

impl Drop for PendingDecision {
    fn drop(&mut self) {
        self.waiters.slots.borrow_mut()[self.slot] = WaiterSlot::default();
        self.waiters.free.borrow_mut().push(self.slot);
    }
}

/// The way to answer one caller. If it is dropped unused, the caller still gets an error and a fate.
pub struct Responder {
    waiters: Rc<Waiters>,
    slot: usize,
    /// It keeps a late reply from reaching the slot's next caller, and is `None` once the caller has been answered.
    serial: Option<u64>,
    /// Whether the decision is still sent after its caller has timed out.
    outlives_caller: bool,
    is_in_flight: bool,
}

impl Responder {
    pub fn is_awaited(&self) -> bool {
        self.with_slot(|slot| slot.until.is_some()).unwrap_or(false)
    }

    /// Records that the decision has been written, or that Redis has turned it away without running it.
    pub fn set_in_flight(&mut self, is_in_flight: bool) {
        self.is_in_flight = is_in_flight;
        let may_be_applied = is_in_flight || self.outlives_caller;
        self.with_slot(|slot| {
            slot.fate = (!may_be_applied).then_some(Fate::NotApplied);
            if slot.until.is_none() {
                slot.wake();
            }
        });
    }

    pub fn applied(mut self, outcome: Outcome) {
        self.with_slot(|slot| {
            if slot.until.is_some() {
                return slot.answer(Ok(outcome));
            }
            slot.fate = Some(Fate::Applied(outcome));
            slot.wake();
        });
        self.serial = None;
    }

    pub fn not_applied(mut self, error: StoreError) {
        self.fail(error, Fate::NotApplied);
    }

    pub fn unknown(mut self, error: StoreError) {
        self.fail(error, Fate::Unknown);
    }

    fn fail(&mut self, error: StoreError, fate: Fate) {
        self.with_slot(|slot| {
            slot.fate = Some(fate);
            slot.answer(Err(error));
        });
        self.serial = None;
    }

    fn with_slot<T>(&self, change: impl FnOnce(&mut WaiterSlot) -> T) -> Option<T> {
        let serial = self.serial?;
        self.waiters.slots.borrow_mut().get_mut(self.slot).filter(|slot| slot.serial == serial).map(change)
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.serial.is_some() {
            self.fail(StoreError::Unreachable, if self.is_in_flight { Fate::Unknown } else { Fate::NotApplied });
        }
    }
}

impl Waiters {
    /// Registers a caller, which holds its slot until it drops the future.
    pub fn enter(self: &Rc<Self>, deadline: Deadline) -> (PendingDecision, Responder) {
        let until = deadline.wait_until;
        if self.due.get().is_none_or(|due| until < due) {
            self.due.set(Some(until));
            self.due_sooner.notify_one();
        }
        let serial = self.last_serial.get() + 1;
        self.last_serial.set(serial);
        let mut slots = self.slots.borrow_mut();
        let slot = self.free.borrow_mut().pop().unwrap_or_else(|| {
            slots.push(WaiterSlot::default());
            slots.len() - 1
        });
        let outlives_caller = deadline.apply_by != ApplyBy::CallerTimeout;
        let fate = (!outlives_caller).then_some(Fate::NotApplied);
        slots[slot] = WaiterSlot { serial, until: Some(until), waker: None, result: None, fate };
        let responder =
            Responder { waiters: self.clone(), slot, serial: Some(serial), outlives_caller, is_in_flight: false };
        (PendingDecision { waiters: self.clone(), slot }, responder)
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
            match slot.until {
                Some(until) if until <= now => slot.answer(Err(StoreError::Timeout)),
                Some(until) => due = Some(due.map_or(until, |due| due.min(until))),
                None => {}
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
mod tests;
