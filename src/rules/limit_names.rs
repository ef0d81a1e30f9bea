//! How an override or a grant names a rule, and which entries it can use to pick that rule's buckets.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::tree::Node;
use super::{Entry, Rule};

impl Rule {
    /// The rule's id, and its name if that is not ambiguous.
    #[inline]
    pub fn control_names(&self) -> impl Iterator<Item = &str> {
        self.name.as_deref().filter(|_| !self.has_ambiguous_name).into_iter().chain([self.id.as_str()])
    }

    /// Those of a descriptor's entries whose own value is part of the bucket's key.
    #[inline]
    pub fn keyed_entries<'e>(&self, entries: &[Entry<'e>]) -> impl Iterator<Item = Entry<'e>> {
        self.template.entries().map(|position| entries[position])
    }

    /// The keys of those entries. Each comes with the values that it matches, if the rule lists them and none is redacted.
    pub fn keyed_keys(&self) -> impl Iterator<Item = (&str, Option<&[String]>)> {
        let selectors = self.template.entries().map(|position| &self.path[position]);
        selectors.map(|selector| (selector.key.as_str(), selector.matcher.exact().filter(|_| !selector.redact)))
    }

    /// What tells the rule's buckets apart: each entry key, with whether its values share one bucket. The last item
    /// says whether the rule is global.
    fn bucket_layout(&self) -> (BTreeSet<(&str, bool)>, bool) {
        let keyed = self.path.iter().filter(|selector| selector.keyed);
        (keyed.map(|selector| (selector.key.as_str(), selector.shared.is_some())).collect(), self.global)
    }
}

/// Marks the names that rules with different kinds of bucket share. An override of 100 under such a name could mean 100
/// for each user in one rule, and 100 for each address in another.
pub(super) fn mark_ambiguous(nodes: &mut [Node]) {
    let (mut first, mut ambiguous) = (HashMap::new(), HashSet::new());
    for rule in nodes.iter().flat_map(Node::rules) {
        if let Some(name) = &rule.name
            && *first.entry(name).or_insert_with(|| rule.bucket_layout()) != rule.bucket_layout()
        {
            ambiguous.insert(name.clone());
        }
    }
    for rule in nodes.iter_mut().flat_map(Node::rules_mut) {
        rule.has_ambiguous_name = rule.name.as_ref().is_some_and(|name| ambiguous.contains(name));
    }
}
