//! Chooses the buckets that a full shard drops. They belong to the rule that fills it.

use hashbrown::HashMap;

/// A rule that holds less than this part of a shard is not what fills it, however fast it grows.
const LEAST_SHARE: usize = 4;
/// A rule's lead in new buckets counts up to this, so that another can take over quickly.
const LONGEST_LEAD: u8 = 64;

/// The rule that has added most of a shard's recent buckets, by a running majority vote.
#[derive(Default)]
pub struct FastestGrowing {
    rule: u16,
    lead: u8,
}

impl FastestGrowing {
    pub fn count_new_bucket(&mut self, rule: u16) {
        match self.lead {
            0 => (self.rule, self.lead) = (rule, 1),
            _ if self.rule == rule => self.lead = (self.lead + 1).min(LONGEST_LEAD),
            _ => self.lead -= 1,
        }
    }

    /// The rule that loses buckets, given the rule and the weight of each bucket in the shard.
    pub fn rule_that_pays(&self, buckets: impl Iterator<Item = (u16, usize)>) -> u16 {
        let mut weights: HashMap<u16, usize> = HashMap::new();
        buckets.for_each(|(rule, weight)| *weights.entry(rule).or_default() += weight);
        let total: usize = weights.values().sum();
        if weights.get(&self.rule).is_some_and(|&weight| weight * LEAST_SHARE >= total) {
            return self.rule;
        }
        weights.into_iter().max_by_key(|&(rule, weight)| (weight, rule)).map_or(self.rule, |(rule, _)| rule)
    }
}
