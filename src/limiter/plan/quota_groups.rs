//! Sorts a request's quota descriptors into groups, as envoyproxy/ratelimit does for Envoy AI Gateway.
//!
//! A group is spent when any of its descriptors is over its limit, and the request is refused when every group is.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use crate::limiter::Descriptor;
use crate::rules::Entry;

/// What the descriptors of one group have in common.
#[derive(PartialEq, Eq)]
enum GroupKey<'a> {
    Backend([Entry<'a>; 2]),
    Entries(&'a [Entry<'a>]),
}

impl Hash for GroupKey<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let entries = match self {
            GroupKey::Backend(entries) => &entries[..],
            GroupKey::Entries(entries) => entries,
        };
        entries.iter().for_each(|entry| (entry.key, entry.value).hash(state));
    }
}

/// The quota groups of one request. It allocates nothing until the first quota descriptor.
#[derive(Default)]
pub struct QuotaGroups<'a> {
    numbers: HashMap<GroupKey<'a>, u16, foldhash::fast::RandomState>,
    /// For each group, whether it has a limit that can refuse.
    can_be_spent: Vec<bool>,
}

impl<'a> QuotaGroups<'a> {
    /// Returns the number of the descriptor's group, counted from 0.
    pub fn add(&mut self, descriptor: &'a Descriptor<'a>) -> u16 {
        let key = descriptor.backend().map_or(GroupKey::Entries(&descriptor.entries), GroupKey::Backend);
        *self.numbers.entry(key).or_insert_with(|| {
            self.can_be_spent.push(false);
            self.can_be_spent.len() as u16 - 1
        })
    }

    pub fn note_enforced_limit(&mut self, group: u16) {
        self.can_be_spent[usize::from(group)] = true;
    }

    /// Whether some group can never be spent, in which case the others cannot refuse.
    pub fn one_always_has_room(&self) -> bool {
        self.can_be_spent.contains(&false)
    }
}
