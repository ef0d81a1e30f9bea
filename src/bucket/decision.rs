//! What a store is asked, and what it answers.

use super::{Key, Limit, MAX_TOKENS};

/// How long the outcome of an idempotent decision is kept.
pub const RECORD_SECONDS: i64 = 60;

/// Charges that are checked together and then applied together.
#[derive(Clone, Debug, Default)]
pub struct Decision {
    pub charges: Vec<Charge>,
    pub record: Option<IdempotencyRecord>,
}

/// The one primitive of every algorithm and every kind of cost.
#[derive(Clone, Debug)]
pub struct Charge {
    pub key: Key,
    pub limit: Limit,
    /// Tokens that must be left for the charge to have room. 0 always has room.
    pub need: i64,
    /// Tokens to take, or to give back if negative.
    pub take: i64,
    pub taking: Taking,
    pub role: Role,
    /// Names the entries of a log, so that a refund frees just those. 0 names none. Redis keeps the low 48 bits.
    pub slot: u64,
}

impl Charge {
    /// An ordinary charge: it needs and takes `tokens`, and refuses without them.
    pub fn new(key: Key, limit: Limit, tokens: i64) -> Charge {
        Charge { key, limit, need: tokens, take: tokens, taking: Taking::IfAdmitted, role: Role::Veto, slot: 0 }
    }

    /// Gives `tokens` back to the same bucket.
    pub fn refund(&self, tokens: i64) -> Charge {
        Charge { need: 0, take: -tokens, taking: Taking::Always, role: Role::Veto, ..self.clone() }
    }

    /// Whether it only tells the bucket of something that has happened: a refund or a usage report.
    pub fn is_report(&self) -> bool {
        self.need == 0 && self.taking == Taking::Always
    }

    /// The highest usage at which the charge has room.
    pub fn most_used(&self) -> i64 {
        if self.need == 0 { MAX_TOKENS } else { self.limit.capacity() as i64 - self.need }
    }
}

/// When a charge's tokens are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taking {
    IfAdmitted,
    /// Whatever the verdict: refunds, usage reports and `rate_limit` hits above one.
    Always,
    /// If admitted, as much of `take` as is left: a lease. Its `need` is 1.
    UpTo,
}

/// What it means for the decision when a charge has no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It refuses.
    Veto,
    /// It refuses only if no other quota charge has room.
    Quota,
    /// It refuses nothing, but stops the other shadow charges, as it would if they were all enforced.
    Shadow,
    /// It never refuses the request. With no room, only this charge is skipped.
    Advisory,
}

/// Makes a decision idempotent. The key is in the same slot as the charges.
#[derive(Clone, Debug)]
pub enum IdempotencyRecord {
    /// If the key exists, answer what it holds and charge nothing; else store an admitted outcome under it.
    Store(Key),
    /// Delete the key, because the admission that it holds has been undone.
    Delete(Key),
}

/// A bucket as one charge left it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub had_room: bool,
    /// Tokens really taken; negative if given back.
    pub taken: i64,
    pub used: i64,
    /// What waits are derived from. Its meaning depends on the limit's shape.
    pub detail: [i64; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The store's clock when the decision was made.
    pub now: i64,
    /// One for each charge, in order.
    pub readings: Vec<Reading>,
    /// Whether this is the recorded outcome of an earlier call.
    pub repeated: bool,
}
