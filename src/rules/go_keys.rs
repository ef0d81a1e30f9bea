//! Builds the keys under which envoyproxy/ratelimit counts, so that its counts can be carried over.

use super::{Domain, Entry, Rule};
use crate::bucket::Key;

impl Domain {
    /// How the keys of its counters begin.
    pub fn go_key_prefix(&self) -> &str {
        &self.keys.go_prefix
    }

    /// The counter of these entries under `rule`, for the window that starts at this Unix time. Nothing is escaped.
    pub fn go_key(&self, rule: &Rule, entries: &[Entry<'_>], window_start: i64) -> Key {
        let mut key = self.go_key_prefix().as_bytes().to_vec();
        for (depth, entry) in entries.iter().enumerate() {
            let sharing = rule.path.get(depth).filter(|selector| selector.shared.is_some());
            let pattern = sharing.and_then(|selector| selector.matcher.first());
            key.extend([entry.key, b"_", pattern.as_ref().map_or(entry.value, |it| it.as_bytes()), b"_"].concat());
        }
        key.extend(window_start.to_string().bytes());
        Key(key.into())
    }
}
