//! Says which keys may share a script, and which node owns them.

use std::hash::BuildHasher;
use std::rc::Rc;

use crate::bucket::{Decision, Key};
use crate::store::redis::node::{Node, keys_of};
use crate::store::redis::protocol::slot_of;

/// The routing table. A key's partition is 0 on a plain server, its tag's hash behind a proxy, and its cluster slot.
pub enum Routes {
    Unknown,
    Plain(Rc<Node>),
    /// Also used until a server has been identified, since keys with one hash tag can share a script anywhere.
    Proxy(Rc<Node>),
    Cluster(Vec<Option<Rc<Node>>>),
}

impl Routes {
    pub fn partition(&self, key: &Key) -> u64 {
        match self {
            Self::Plain(_) => 0,
            Self::Cluster(_) => slot_of(&key.0).into(),
            Self::Unknown | Self::Proxy(_) => foldhash::quality::FixedState::default().hash_one(key.tag()),
        }
    }

    /// `None` if the keys may not share a script, as when the topology has changed since the caller grouped them.
    pub fn common_partition(&self, decision: &Decision) -> Option<u64> {
        let mut keys = keys_of(decision);
        let Some(first) = keys.next().filter(|_| !matches!(self, Self::Plain(_))) else { return Some(0) };
        let (tag, partition) = (first.tag(), self.partition(first));
        keys.all(|key| key.tag() == tag || self.partition(key) == partition).then_some(partition)
    }

    pub fn node(&self, partition: u64) -> Option<&Rc<Node>> {
        match self {
            Self::Unknown => None,
            Self::Plain(node) | Self::Proxy(node) => Some(node),
            Self::Cluster(owners) => owners[partition as usize].as_ref(),
        }
    }
}
