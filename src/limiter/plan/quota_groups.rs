//! Sorts a request's quota descriptors into groups, as envoyproxy/ratelimit does for Envoy AI Gateway.
//!
//! A group is spent when any of its descriptors is over its limit, and the request is refused when every group is.

use std::collections::HashMap;

use crate::limiter::Descriptor;

/// The quota groups of one request. It allocates nothing until the first quota descriptor.
#[derive(Default)]
pub struct QuotaGroups<'a> {
    /// The groups that are named by a backend and a model.
    named: HashMap<[&'a [u8]; 2], u16, foldhash::fast::RandomState>,
    /// For each group, whether it has a limit that can refuse.
    can_be_spent: Vec<bool>,
}

impl<'a> QuotaGroups<'a> {
    /// Returns the number of the descriptor's group, counted from 0. One that names no backend is a group by itself.
    pub fn add(&mut self, descriptor: &Descriptor<'a>) -> u16 {
        let mut new_group = || {
            self.can_be_spent.push(false);
            self.can_be_spent.len() as u16 - 1
        };
        match descriptor.backend() {
            Some(backend) => *self.named.entry(backend.map(|entry| entry.value)).or_insert_with(new_group),
            None => new_group(),
        }
    }

    pub fn note_enforced_limit(&mut self, group: u16) {
        self.can_be_spent[usize::from(group)] = true;
    }

    /// Whether some group can never be spent, in which case the others cannot refuse.
    pub fn one_always_has_room(&self) -> bool {
        self.can_be_spent.contains(&false)
    }
}
