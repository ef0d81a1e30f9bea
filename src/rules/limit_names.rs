//! Says by which names an override or a grant reaches a rule, and which entries it may choose buckets by.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::tree::Node;
use super::{Entry, Rule};

impl Rule {
    /// Its id, and its name unless other rules with that name have other keys or another scope.
    #[inline]
    pub fn control_names(&self) -> impl Iterator<Item = &str> {
        self.name.as_deref().filter(|_| !self.has_ambiguous_name).into_iter().chain([self.id.as_str()])
    }

    /// Those of a descriptor's entries whose own value is part of the bucket's key.
    #[inline]
    pub fn keyed_entries<'e>(&self, entries: &[Entry<'e>]) -> impl Iterator<Item = Entry<'e>> {
        self.template.entries().map(|position| entries[position])
    }

    /// The keys of those entries, each with the only values that match it if the rule lists them and may show them.
    pub fn keyed_keys(&self) -> impl Iterator<Item = (&str, Option<&[String]>)> {
        let selectors = self.template.entries().map(|position| &self.path[position]);
        selectors.map(|selector| (selector.key.as_str(), selector.matcher.exact().filter(|_| !selector.redact)))
    }

    /// The keys in its buckets' names, each with whether its values share a bucket, and whether it is global.
    fn keying(&self) -> (BTreeSet<(&str, bool)>, bool) {
        let keyed = self.path.iter().filter(|selector| selector.keyed);
        (keyed.map(|selector| (selector.key.as_str(), selector.shared.is_some())).collect(), self.global)
    }
}

/// Marks the rules whose name covers differently keyed buckets, to which one count cannot mean one thing.
pub(super) fn mark_ambiguous(nodes: &mut [Node]) {
    let (mut first, mut ambiguous) = (HashMap::new(), HashSet::new());
    for rule in nodes.iter().flat_map(Node::rules) {
        if let Some(name) = &rule.name
            && *first.entry(name).or_insert_with(|| rule.keying()) != rule.keying()
        {
            ambiguous.insert(name.clone());
        }
    }
    for rule in nodes.iter_mut().flat_map(Node::rules_mut) {
        rule.has_ambiguous_name = rule.name.as_ref().is_some_and(|name| ambiguous.contains(name));
    }
}
