//! Has Redis drop short-lived keys as they expire, a few at a time.
//!
//! A quiet tenant's token bucket is full again within milliseconds, so under a spread load nearly every call leaves a
//! key to expire. Redis collects those ten times a second, and answers nobody for the milliseconds that it takes.
//! Looking an expired key up deletes it for the same work, without the stall.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::Bytes;

use super::link::Command;
use super::script::expiry_millis;
use crate::bucket::{Charge, Reading, Shape};

/// A key that lives longer is likely to be written again.
const LONGEST_MILLIS: u64 = 2000;
/// Past this, keys are left to Redis.
const MAX_KEYS: usize = 65_536;
/// Fewer are not worth a command, and more would be a stall of their own.
const KEYS_A_COMMAND: std::ops::Range<usize> = 48..256;

pub struct Reaper {
    epoch: Instant,
    /// By the millisecond at which they have expired.
    expiring: BTreeMap<u64, Vec<Bytes>>,
    expired: Vec<Bytes>,
    held: usize,
}

impl Reaper {
    pub fn new() -> Reaper {
        Reaper { epoch: Instant::now(), expiring: BTreeMap::new(), expired: Vec::new(), held: 0 }
    }

    /// Notes the token buckets that were full before a script which has just answered.
    pub fn note<'a>(&mut self, charged: impl Iterator<Item = (&'a Charge, &'a Reading)>, now: Instant) {
        let now = self.millis(now);
        for (charge, reading) in charged.filter(|(_, reading)| reading.taken > 0 && reading.taken == reading.used) {
            let Shape::Refill { tokens, micros } = charge.limit.shape() else { continue };
            let lasts = expiry_millis(reading.used as f64 * micros as f64 / tokens as f64);
            if lasts <= LONGEST_MILLIS && self.held < MAX_KEYS {
                self.expiring.entry(now + lasts + 2).or_default().push(charge.key.0.clone());
                self.held += 1;
            }
        }
    }

    pub fn command(&mut self, now: Instant) -> Option<Command> {
        let now = self.millis(now);
        while let Some(mut due) = self.expiring.first_entry().filter(|due| *due.key() <= now) {
            self.expired.append(due.get_mut());
            due.remove();
        }
        let count = Some(self.expired.len().min(KEYS_A_COMMAND.end)).filter(|&count| count >= KEYS_A_COMMAND.start)?;
        self.held -= count;
        Some(self.expired.drain(self.expired.len() - count..).fold(Command::new("EXISTS"), Command::arg))
    }

    fn millis(&self, instant: Instant) -> u64 {
        instant.duration_since(self.epoch).as_millis() as u64
    }
}
