//! The decision script's arguments and reply. `decide.lua` documents their layout.

use std::hash::BuildHasher;

use bytes::{Buf, BufMut, Bytes};
use hashbrown::HashTable;

use crate::bucket::{Charge, Decision, Key, Limit, Outcome, Reading, Record, Role, Shape, Taking};

pub const SOURCE: &str = include_str!("decide.lua");

const DECIDED: u8 = 2;
const REPEATED: u8 = 3;
const LATE: u8 = 4;

/// Decisions that go to Redis in one run of the script. Their keys must share a slot.
#[derive(Default)]
pub struct Batch {
    keys: Vec<Key>,
    /// Positions in `keys`.
    seen: HashTable<usize>,
    hasher: foldhash::fast::RandomState,
    limits: Vec<u8>,
    body: Vec<u8>,
    takes: Vec<u8>,
    decisions: usize,
    charges: usize,
}

/// `EVALSHA <sha> <keys.len()> <keys…> <argument>`; the reply is one bulk string.
pub struct Invocation {
    pub keys: Vec<Key>,
    pub argument: Bytes,
}

pub struct Reply {
    /// Redis's clock during the run.
    pub now: i64,
    /// Keys that held a value which was not a bucket's, and were started afresh.
    pub damaged: u64,
    /// One for each decision, in order; `None` if its deadline had passed, so that it did nothing.
    pub outcomes: Vec<Option<Outcome>>,
}

impl Batch {
    /// `deadline` is in microseconds on Redis's clock. A batch with no decision only reads the clock.
    pub fn push(&mut self, decision: &Decision, deadline: Option<i64>) {
        let record = match &decision.record {
            None => 0,
            Some(Record::Keep(key)) => self.number(key, None) as i32,
            Some(Record::Forget(key)) => -(self.number(key, None) as i32),
        };
        self.body.put_f64_le(deadline.map_or(f64::INFINITY, |deadline| deadline as f64));
        self.body.put_u32_le(decision.charges.len() as u32);
        self.body.put_i32_le(record);
        self.body.put_u32_le(0);
        let start = self.body.len();
        for charge in &decision.charges {
            self.push_charge(charge);
        }
        self.body.append(&mut self.takes);
        let length = (self.body.len() - start) as u32;
        self.body[start - 4..start].copy_from_slice(&length.to_le_bytes());
        self.decisions += 1;
        self.charges += decision.charges.len();
    }

    pub fn decisions(&self) -> usize {
        self.decisions
    }

    pub fn charges(&self) -> usize {
        self.charges
    }

    /// Leaves the batch empty, with its buffers kept for the next one.
    pub fn finish(&mut self) -> Invocation {
        let invocation = Invocation {
            keys: self.keys.drain(..).collect(),
            argument: [&self.limits[..], &self.body].concat().into(),
        };
        self.seen.clear();
        self.limits.clear();
        self.body.clear();
        (self.decisions, self.charges) = (0, 0);
        invocation
    }

    fn push_charge(&mut self, charge: &Charge) {
        let key = self.number(&charge.key, Some(&charge.limit));
        let role = match charge.role {
            Role::Veto => 0,
            Role::Quota => 1,
            Role::Shadow => 2,
            Role::Alone => 3,
        };
        let taking = match charge.taking {
            Taking::IfAdmitted => 0,
            Taking::Always => 4,
            Taking::UpTo => 8,
        };
        self.body.put_u32_le(key);
        self.body.put_u8(role);
        self.body.put_f64_le(if charge.need == 0 { f64::INFINITY } else { charge.most_used() as f64 });
        self.takes.put_u32_le(key);
        self.takes.put_u8(role + taking);
        self.takes.put_f64_le(charge.take as f64);
        if charge.taking == Taking::UpTo || matches!(charge.limit.shape(), Shape::Log { .. }) {
            self.takes.put_f64_le(charge.limit.capacity() as f64);
            self.takes.put_f64_le(charge.most_used() as f64);
            self.takes.put_u64_le(charge.slot);
        }
    }

    /// The key's place in `KEYS`. A bucket is stepped by the first limit that names it; a record has none.
    fn number(&mut self, key: &Key, limit: Option<&Limit>) -> u32 {
        let Batch { keys, seen, hasher, limits, .. } = self;
        let entry = seen.entry(hasher.hash_one(key), |&at| keys[at] == *key, |&at| hasher.hash_one(&keys[at]));
        let at = *entry.or_insert(keys.len()).get();
        if at == keys.len() {
            keys.push(key.clone());
            let (shape, first, second) = limit.map_or((0, 0, 0), |limit| limit.shape().numbers());
            limits.put_u32_le(limit.map_or(0, Limit::stamp));
            limits.put_u8(shape);
            for number in [first, second, limit.map_or(0, Limit::ceiling)] {
                limits.put_f64_le(number as f64);
            }
        }
        at as u32 + 1
    }
}

impl Reply {
    /// `None` if the bytes are not a reply of the script.
    pub fn parse(mut bytes: &[u8]) -> Option<Reply> {
        let now = integer(&mut bytes)?;
        let damaged = bytes.try_get_u32_le().ok()?.into();
        let (mut outcomes, mut readings) = (Vec::new(), Vec::new());
        while let Some(&tag) = bytes.first() {
            if tag < DECIDED {
                readings.push(reading(&mut bytes)?);
                continue;
            }
            bytes.advance(1);
            outcomes.push(match tag {
                DECIDED => Some(Outcome { now, readings: std::mem::take(&mut readings), repeated: false }),
                REPEATED => {
                    let count = bytes.try_get_u32_le().ok()?;
                    let now = integer(&mut bytes)?;
                    let readings = (0..count).map(|_| reading(&mut bytes)).collect::<Option<_>>()?;
                    Some(Outcome { now, readings, repeated: true })
                }
                LATE => None,
                _ => return None,
            });
        }
        readings.is_empty().then_some(Reply { now, damaged, outcomes })
    }
}

fn reading(bytes: &mut &[u8]) -> Option<Reading> {
    Some(Reading {
        had_room: bytes.try_get_u8().ok()? == 1,
        taken: integer(bytes)?,
        used: integer(bytes)?,
        detail: [integer(bytes)?, integer(bytes)?],
    })
}

/// Clamped, because a damaged log or record can put any number here.
fn integer(bytes: &mut &[u8]) -> Option<i64> {
    Some((bytes.try_get_f64_le().ok()? as i64).clamp(-1 << 53, 1 << 53))
}
