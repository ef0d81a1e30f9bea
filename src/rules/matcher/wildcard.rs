//! Matches wildcard values, in which `*` stands for any run of bytes.

use memchr::memmem;

use super::affix::Affixes;
use super::{Found, NodeId};

/// The most wildcards with one prefix and suffix that still count as a short scan.
const SHORT_SCAN: usize = 64;

pub fn is_wildcard(value: &str) -> bool {
    value.contains('*')
}

/// The wildcard values of sibling nodes.
#[derive(Default)]
pub(super) struct Wildcards {
    groups: Affixes<Vec<Wildcard>>,
    longest_group: usize,
}

/// One wildcard, without the prefix and suffix that its group has matched.
struct Wildcard {
    /// The literal parts between the first star and the last.
    inner: Box<[memmem::Finder<'static>]>,
    node: NodeId,
}

impl Wildcards {
    pub fn add(&mut self, pattern: &str, node: NodeId) {
        let (prefix, inner, suffix) = split(pattern);
        let group = self.groups.group(prefix, suffix);
        group.push(Wildcard { inner: inner.map(memmem::Finder::into_owned).collect(), node });
        self.longest_group = self.longest_group.max(group.len());
    }

    /// The matching nodes, in file order.
    pub fn find(&self, value: &[u8]) -> Found {
        let mut found = Found::new();
        self.groups.find(value, |group, middle| {
            found.extend(group.iter().filter(|wildcard| has_in_order(middle, &wildcard.inner)).map(|hit| hit.node));
        });
        found.sort_unstable();
        found.dedup();
        found
    }

    pub fn is_quick(&self) -> bool {
        self.longest_group <= SHORT_SCAN
    }
}

/// Whether one value or wildcard of a rule matches `value`.
pub(super) fn matches(pattern: &str, value: &str) -> bool {
    if !is_wildcard(pattern) {
        return pattern == value;
    }
    let (prefix, inner, suffix) = split(pattern);
    let middle = value.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
    middle.is_some_and(|middle| has_in_order(middle.as_bytes(), &inner.collect::<Vec<_>>()))
}

fn split(pattern: &str) -> (&str, impl Iterator<Item = memmem::Finder<'_>>, &str) {
    let mut parts = pattern.split('*');
    let (prefix, suffix) = (parts.next().unwrap_or_default(), parts.next_back().unwrap_or_default());
    (prefix, parts.filter(|part| !part.is_empty()).map(memmem::Finder::new), suffix)
}

fn has_in_order(text: &[u8], parts: &[memmem::Finder<'_>]) -> bool {
    parts.iter().try_fold(text, |rest, part| Some(&rest[part.find(rest)? + part.needle().len()..])).is_some()
}
