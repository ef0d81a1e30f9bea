//! Refills, charges and saves one bucket. `decide.lua` does the same in Redis, and a property test holds the two equal.

use std::collections::VecDeque;

use jiff::{Timestamp, civil, tz::TimeZone};

use super::limit::EXACT;
use super::{Charge, Limit, MAX_LOG_ENTRIES, MAX_TOKENS, Reading, Shape, Taking, WaitBasis};

/// No bucket is kept longer than a hundred years, however deep its debt.
pub(super) const LONGEST_MICROS: i64 = 100 * 365 * 86_400_000_000;

/// Added to the stamp of a bucket that is written with an excess.
const LOWERED: u32 = 256;

/// A bucket as it is stored. It holds what was used, not what is left, so that editing a limit does not reset it.
///
/// A token bucket with an excess has `LOWERED` added to its stamp. Its `used` is the whole usage, which any other limit
/// reads as usual, and its `extra` is the part that counts under its own. `written_at` is moved back by the time that
/// the refilled part of the next token took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    /// [`Limit::stamp`] of the limit that wrote it.
    pub stamp: u32,
    pub used: i64,
    pub written_at: i64,
    /// The state that depends on the limit's shape:
    /// - `Refill`: the refilled part of the next token, in units of 2^-52.
    /// - `Window`: the time at which the window ends.
    /// - `Sliding`: the previous window's usage.
    /// - `Log`: the log's own clock, which never steps back.
    pub extra: i64,
}

/// When each token in use was taken, on the log's own clock, and its slot. Oldest first.
pub type Log = VecDeque<(i64, u64)>;

/// A bucket brought up to one instant, at which every algorithm is just a count of tokens in use.
#[derive(Debug)]
pub struct Bucket {
    shape: Shape,
    stamp: u32,
    pub(super) used: i64,
    /// The usage below which a refund cannot go. In a sliding window it is the previous window's weighted usage.
    least: i64,
    extra: i64,
    /// Its last `used` entries are in use. Expired ones stay until the bucket changes, as they do in Redis.
    pub log: Log,
    /// Whether it must be written back.
    pub changed: bool,
    /// Whether another limit wrote it, or this one with an excess.
    edited: bool,
    /// A token bucket's usage above a lowered limit. It counts again if the limit is raised. Until then it refuses
    /// nothing, and is paid off by the refills and refunds that a full bucket has no room for.
    excess: i64,
}

impl Bucket {
    pub fn load(limit: &Limit, stored: Option<Stored>, mut log: Log, now: i64) -> Bucket {
        let edited = stored.is_some_and(|stored| stored.stamp != limit.stamp());
        let Stored { stamp, mut used, written_at, mut extra } =
            stored.unwrap_or(Stored { written_at: now, ..Stored::default() });
        // A clock that stepped back needs a new starting point.
        let mut changed = now < written_at;
        let elapsed = (now - written_at).max(0);
        let (mut least, mut excess) = (0, 0);
        match limit.shape() {
            Shape::Refill { tokens, micros } => {
                let counted = if stamp == limit.stamp().wrapping_add(LOWERED) { extra } else { limit.ceiling() };
                if edited && used > counted {
                    (used, extra, excess) = (counted, 0, used - counted);
                }
                let part = elapsed % micros * tokens + (extra / (EXACT / micros)).min(micros - 1);
                used = used.saturating_sub((elapsed / micros).saturating_mul(tokens)).saturating_sub(part / micros);
                excess = (excess + used.min(0)).max(0);
                (used, extra) = if used > 0 { (used, part % micros) } else { (0, 0) };
                if excess > 0 {
                    // The part of a token is then stored as whole microseconds.
                    extra -= extra % tokens;
                }
            }
            Shape::Window { micros, months } => {
                let end_of = |at| if months == 0 { at - at % micros + micros } else { calendar_end(at, months) };
                let end = end_of(now);
                if now >= extra || (edited && now >= end_of(written_at)) {
                    used = 0;
                }
                // Usage that moves into a longer window must outlast the one that it was stored in.
                changed |= end > extra && used > 0;
                extra = end;
            }
            Shape::Sliding { micros, tick } => {
                (used, extra) = match now / micros - written_at / micros {
                    ..=0 => (used, extra),
                    1 => (0, used),
                    _ => (0, 0),
                };
                let steps = micros / tick;
                let weight = ((micros - now % micros + tick - 1) / tick).min(steps);
                least = extra / steps * weight + (extra % steps * weight + steps - 1) / steps;
                used += least;
            }
            Shape::Log { micros } => {
                extra += elapsed;
                let expired = log.partition_point(|&(taken_at, _)| taken_at + micros <= extra);
                used = (log.len() - expired) as i64;
                log.drain(..if changed { expired } else { 0 });
            }
            Shape::Pool { .. } => least = -MAX_TOKENS,
        }
        Bucket { shape: limit.shape(), stamp: limit.stamp(), used, least, extra, log, changed, edited, excess }
    }

    /// Whether its expiry may only move later, because the limit that wrote it may come back. Unless the bucket has
    /// changed too, the stored value stays as it is.
    pub fn extends_expiry(&self) -> bool {
        self.edited && if self.changed { self.excess > 0 } else { self.used != 0 }
    }

    /// Applies a charge that is due, and returns the tokens really taken.
    pub(super) fn take(&mut self, charge: &Charge) -> i64 {
        let mut before = self.used;
        let take = if charge.taking == Taking::UpTo {
            charge.take.min(charge.most_used() + 1 - before).max(0)
        } else {
            charge.take
        };
        if !matches!(self.shape, Shape::Log { .. }) {
            self.used = (before + take).clamp(self.least, MAX_TOKENS - self.excess);
            let repaid = self.excess.min(self.least - before - take).max(0);
            (before, self.excess) = (before + repaid, self.excess - repaid);
            if self.used == 0 && matches!(self.shape, Shape::Refill { .. }) {
                self.extra = 0;
            }
        } else if take > 0 || (take < 0 && before > 0 && self.holds(charge.slot)) {
            self.log.drain(..self.log.len() - before as usize);
            if take > 0 {
                // Only the newest `most` entries can affect a decision, so older ones are dropped.
                let most = MAX_LOG_ENTRIES as usize;
                self.log.extend(std::iter::repeat_n((self.extra, charge.slot), (take as usize).min(most)));
                self.log.drain(..self.log.len().saturating_sub(most));
                self.changed = true;
            } else if charge.slot != 0 {
                self.log.retain(|&(_, slot)| slot != charge.slot);
            } else {
                self.log.truncate((before + take).max(0) as usize);
            }
            self.used = self.log.len() as i64;
        }
        self.changed |= self.used != before;
        self.used - before
    }

    /// Whether a refund that names this slot, or none, has an entry to free.
    fn holds(&self, slot: u64) -> bool {
        slot == 0 || self.log.range(self.log.len() - self.used as usize..).any(|entry| entry.1 == slot)
    }

    pub(super) fn wait_basis(&self, charge: &Charge) -> WaitBasis {
        let Shape::Log { micros } = self.shape else { return [self.extra, self.least] };
        let until_free = |nth: i64| match nth {
            1.. if nth <= self.used => {
                self.log[self.log.len() - 1 - (self.used - nth) as usize].0 + micros - self.extra
            }
            _ => 0,
        };
        [until_free(self.used - charge.most_used()), until_free(self.used)]
    }

    /// Returns the value to write, and roughly how long until the bucket is full again and can be dropped.
    pub fn store(&self, now: i64) -> (Stored, i64) {
        let (mut used, mut extra) = (self.used, self.extra);
        let lifetime = match self.shape {
            Shape::Refill { tokens, micros } => {
                extra *= EXACT / micros;
                (used as f64 * micros as f64 / tokens as f64) as i64
            }
            Shape::Window { .. } => extra - now,
            Shape::Sliding { micros, .. } => {
                used -= self.least;
                2 * micros - now % micros
            }
            Shape::Log { .. } if used == 0 => 0,
            Shape::Log { micros } | Shape::Pool { micros } => micros,
        };
        let mut stored = Stored { stamp: self.stamp, used, written_at: now, extra };
        if let Shape::Refill { tokens, .. } = self.shape
            && self.excess > 0
        {
            (stored.stamp, stored.written_at) = (self.stamp.wrapping_add(LOWERED), now - self.extra / tokens);
            (stored.used, stored.extra) = (used + self.excess, used);
        }
        (stored, lifetime.min(LONGEST_MICROS))
    }
}

impl Limit {
    /// The time after which tokens that were used `at` that time can no longer be charged. A token bucket has none.
    pub fn counts_until(&self, at: i64) -> Option<i64> {
        match self.shape() {
            Shape::Refill { .. } => None,
            Shape::Window { micros, months: 0 } | Shape::Sliding { micros, .. } => Some(at - at % micros + micros),
            Shape::Window { months, .. } => Some(calendar_end(at, months)),
            Shape::Log { micros } | Shape::Pool { micros } => Some(at + micros),
        }
    }
}

impl Reading {
    /// The bucket that this reading was taken from at `now`. For a log, `extra` is the wait that the reading gave.
    pub fn to_stored(&self, limit: &Limit, now: i64) -> Stored {
        let (used, extra) = match (limit.shape(), self.wait_basis) {
            (Shape::Refill { micros, .. }, [refilled, _]) => (self.used, refilled.saturating_mul(EXACT / micros)),
            (Shape::Sliding { .. }, [previous, previous_weighted]) => (self.used - previous_weighted, previous),
            (_, [extra, _]) => (self.used, extra),
        };
        Stored { stamp: limit.stamp(), used, written_at: now, extra }
    }
}

/// The end of the window of `months` UTC calendar months, counted from 1970, that holds `now`.
fn calendar_end(now: i64, months: i64) -> i64 {
    let end = || -> Result<i64, jiff::Error> {
        let today = TimeZone::UTC.to_datetime(Timestamp::from_microsecond(now)?);
        let month = (i64::from(today.year()) - 1970) * 12 + i64::from(today.month()) - 1;
        let next = month - month % months + months;
        let first = civil::Date::new((1970 + next / 12) as i16, (next % 12 + 1) as i8, 1)?;
        Ok(TimeZone::UTC.to_timestamp(first.into())?.as_microsecond())
    };
    end().unwrap_or(now + LONGEST_MICROS)
}
