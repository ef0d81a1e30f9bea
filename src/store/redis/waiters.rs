//! The callers of one core that wait for Redis. Waiting allocates nothing, and one timer serves all their deadlines.

use std::cell::{Cell, RefCell};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use tokio::sync::Notify;

use crate::bucket::Outcome;
use crate::store::StoreError;

#[derive(Default)]
pub struct Waiters {
    seats: RefCell<Vec<Seat>>,
    free: RefCell<Vec<usize>>,
    last_serial: Cell<u64>,
    /// No deadline is earlier than this.
    due: Cell<Option<Instant>>,
    due_sooner: Notify,
}

/// The serial tells a seat's present caller from an earlier one, whose reply may still come.
#[derive(Clone, Copy)]
pub struct Ticket {
    seat: usize,
    serial: u64,
}

enum Seat {
    Free,
    Waiting { serial: u64, until: Instant, waker: Option<Waker> },
    Answered(Result<Outcome, StoreError>),
}

impl Seat {
    fn is_waiting_for(&self, ticket: Ticket) -> bool {
        matches!(self, Seat::Waiting { serial, .. } if *serial == ticket.serial)
    }

    fn answer(&mut self, result: Result<Outcome, StoreError>) {
        if let Seat::Waiting { waker: Some(waker), .. } = std::mem::replace(self, Seat::Answered(result)) {
            waker.wake();
        }
    }
}

impl Waiters {
    /// The seat is held until [`Waiters::leave`].
    pub fn enter(&self, until: Instant) -> Ticket {
        if self.due.get().is_none_or(|due| until < due) {
            self.due.set(Some(until));
            self.due_sooner.notify_one();
        }
        let serial = self.last_serial.get() + 1;
        self.last_serial.set(serial);
        let mut seats = self.seats.borrow_mut();
        let seat = self.free.borrow_mut().pop().unwrap_or_else(|| {
            seats.push(Seat::Free);
            seats.len() - 1
        });
        seats[seat] = Seat::Waiting { serial, until, waker: None };
        Ticket { seat, serial }
    }

    pub fn leave(&self, ticket: Ticket) {
        self.seats.borrow_mut()[ticket.seat] = Seat::Free;
        self.free.borrow_mut().push(ticket.seat);
    }

    pub fn is_waiting(&self, ticket: Ticket) -> bool {
        self.seats.borrow().get(ticket.seat).is_some_and(|seat| seat.is_waiting_for(ticket))
    }

    /// Does nothing if the caller has been answered, or has left.
    pub fn answer(&self, ticket: Ticket, result: Result<Outcome, StoreError>) {
        if let Some(seat) = self.seats.borrow_mut().get_mut(ticket.seat).filter(|seat| seat.is_waiting_for(ticket)) {
            seat.answer(result);
        }
    }

    pub fn poll(&self, ticket: Ticket, context: &Context<'_>) -> Poll<Result<Outcome, StoreError>> {
        match &mut self.seats.borrow_mut()[ticket.seat] {
            Seat::Answered(result) => return Poll::Ready(std::mem::replace(result, Err(StoreError::Timeout))),
            Seat::Waiting { waker: Some(waker), .. } => waker.clone_from(context.waker()),
            Seat::Waiting { waker, .. } => *waker = Some(context.waker().clone()),
            Seat::Free => {}
        }
        Poll::Pending
    }

    /// Answers callers as their deadlines pass. While Redis is quick, it wakes about once for each timeout's length.
    pub async fn keep_deadlines(&self) {
        loop {
            let sooner = self.due_sooner.notified();
            let Some(due) = self.due.get() else {
                sooner.await;
                continue;
            };
            if tokio::time::timeout_at(due.into(), sooner).await.is_err() {
                // If this core was held up, a reply that came meanwhile goes first.
                tokio::task::yield_now().await;
                self.expire(Instant::now());
            }
        }
    }

    fn expire(&self, now: Instant) {
        let (mut seats, mut free) = (self.seats.borrow_mut(), self.free.borrow_mut());
        let mut due: Option<Instant> = None;
        for seat in seats.iter_mut() {
            match *seat {
                Seat::Waiting { until, .. } if until <= now => seat.answer(Err(StoreError::Timeout)),
                Seat::Waiting { until, .. } => due = Some(due.map_or(until, |due| due.min(until))),
                _ => {}
            }
        }
        self.due.set(due);
        // So that the seats of a past burst are not scanned for ever.
        if free.len() == seats.len() {
            seats.clear();
            free.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn poll(waiters: &Waiters, ticket: Ticket) -> Poll<Result<Outcome, StoreError>> {
        waiters.poll(ticket, &Context::from_waker(Waker::noop()))
    }

    #[test]
    fn a_late_reply_does_not_reach_the_seats_next_caller() {
        let (waiters, now) = (Waiters::default(), Instant::now());
        let first = waiters.enter(now);
        waiters.leave(first);
        waiters.expire(now);
        waiters.answer(first, Ok(Outcome::default()));
        let second = waiters.enter(now);
        waiters.answer(first, Ok(Outcome::default()));
        assert_eq!((second.seat, poll(&waiters, second)), (first.seat, Poll::Pending));
    }

    #[test]
    fn only_callers_past_their_deadline_expire() {
        let (waiters, now) = (Waiters::default(), Instant::now());
        let later = now + Duration::from_millis(5);
        let (patient, hasty) = (waiters.enter(later), waiters.enter(now));
        assert_eq!(waiters.due.get(), Some(now));
        waiters.expire(now);
        assert_eq!(poll(&waiters, hasty), Poll::Ready(Err(StoreError::Timeout)));
        assert_eq!((poll(&waiters, patient), waiters.due.get()), (Poll::Pending, Some(later)));
    }
}
