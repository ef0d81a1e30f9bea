//! Decisions on their way to Redis.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use super::waiters::{Ticket, Waiters};
use super::{ApplyBy, Deadline};
use crate::bucket::{Decision, Key};
use crate::store::StoreError;

/// A queue takes no more decisions once it holds this many charges.
const MAX_QUEUED_CHARGES: usize = 32_768;

pub struct Job {
    pub decision: Rc<Decision>,
    pub deadline: Deadline,
    pub ticket: Ticket,
    pub partition: u64,
    /// How often Redis has sent it back unrun.
    pub detours: u8,
    /// Its slot is moving, and the old owner has referred it to the new one.
    pub asking: bool,
    /// It gets a script to itself, because a moving slot takes several keys only if they are all on one side.
    pub alone: bool,
    /// The server did not have the script.
    pub with_source: bool,
}

impl Job {
    pub fn new(decision: Rc<Decision>, deadline: Deadline, ticket: Ticket) -> Job {
        Job { decision, deadline, ticket, partition: 0, detours: 0, asking: false, alone: false, with_source: false }
    }

    pub fn first_key(&self) -> Option<&Key> {
        keys(&self.decision).next()
    }

    /// Whether it is worth sending if its reply would come at `then`. If not, its caller is told so.
    pub fn is_due_by(&self, then: Instant, waiters: &Waiters) -> bool {
        let is_due = self.deadline.apply_by != ApplyBy::CallerTimeout
            || (then < self.deadline.wait_until && waiters.is_waiting(self.ticket));
        if !is_due {
            waiters.answer(self.ticket, Err(StoreError::Timeout));
        }
        is_due
    }

    pub fn weight(&self) -> usize {
        self.decision.charges.len().max(1)
    }
}

pub fn keys(decision: &Decision) -> impl Iterator<Item = &Key> {
    use crate::bucket::IdempotencyRecord::{Delete, Store};
    let record = decision.record.iter().map(|(Store(key) | Delete(key))| key);
    decision.charges.iter().map(|charge| &charge.key).chain(record)
}

#[derive(Default)]
pub struct Queue {
    jobs: VecDeque<Job>,
    charges: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// If the queue is full, the caller is told so.
    pub fn push(&mut self, job: Job, waiters: &Waiters) {
        while self.charges >= MAX_QUEUED_CHARGES {
            if self.jobs.front().is_some_and(|oldest| oldest.is_due_by(Instant::now(), waiters)) {
                return waiters.answer(job.ticket, Err(StoreError::QueueFull));
            }
            self.pop();
        }
        self.charges += job.weight();
        self.jobs.push_back(job);
    }

    pub fn pop(&mut self) -> Option<Job> {
        self.jobs.pop_front().inspect(|job| self.charges -= job.weight())
    }

    pub fn take_all(&mut self) -> VecDeque<Job> {
        std::mem::take(self).jobs
    }
}
