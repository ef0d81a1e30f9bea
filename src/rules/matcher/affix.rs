//! Groups patterns by the literal text that they start and end with.

use super::Table;

/// An index of groups of patterns, by literal prefix and then by literal suffix.
#[derive(Default)]
pub(super) struct Affixes<T> {
    by_prefix: ByLength<ByLength<T>>,
}

/// A table that knows the lengths of its keys, so that a value is only cut where a key could match.
#[derive(Default)]
struct ByLength<T> {
    /// Ascending.
    lengths: Vec<usize>,
    table: Table<T>,
}

impl<T: Default> Affixes<T> {
    pub fn group(&mut self, prefix: &str, suffix: &str) -> &mut T {
        self.by_prefix.entry(prefix).entry(suffix)
    }

    /// Visits each group whose prefix and suffix `value` has, with what lies between them.
    #[inline]
    pub fn find(&self, value: &[u8], mut visit: impl FnMut(&T, &[u8])) {
        for (prefix, rest) in self.by_prefix.lengths.iter().map_while(|&length| value.split_at_checked(length)) {
            let Some(by_suffix) = self.by_prefix.table.get(prefix) else { continue };
            for cut in by_suffix.lengths.iter().map_while(|&length| rest.len().checked_sub(length)) {
                if let Some(group) = by_suffix.table.get(&rest[cut..]) {
                    visit(group, &rest[..cut]);
                }
            }
        }
    }

    pub fn groups_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.by_prefix.table.values_mut().flat_map(|by_suffix| by_suffix.table.values_mut())
    }
}

impl<T: Default> ByLength<T> {
    fn entry(&mut self, key: &str) -> &mut T {
        if let Err(position) = self.lengths.binary_search(&key.len()) {
            self.lengths.insert(position, key.len());
        }
        self.table.entry(key.as_bytes().into()).or_default()
    }
}
