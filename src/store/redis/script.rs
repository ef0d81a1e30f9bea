//! The decision script's arguments and reply.

use bytes::Bytes;

use crate::bucket::{Decision, Key, Outcome};

pub const SOURCE: &str = "";

/// Decisions that go to Redis in one run of the script. Their keys must share a slot.
#[derive(Default)]
pub struct Batch {}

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
    pub fn push(&mut self, _decision: &Decision, _deadline: Option<i64>) {
        todo!()
    }

    pub fn decisions(&self) -> usize {
        todo!()
    }

    pub fn charges(&self) -> usize {
        todo!()
    }

    /// Leaves the batch empty, with its buffers kept for the next one.
    pub fn finish(&mut self) -> Invocation {
        todo!()
    }
}

impl Reply {
    /// `None` if the bytes are not a reply of the script.
    pub fn parse(_bytes: &[u8]) -> Option<Reply> {
        todo!()
    }
}
