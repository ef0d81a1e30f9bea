//! One domain's counts over a short time.

use std::cmp::Reverse;

use hashbrown::HashMap;

use super::{BucketActivity, Counts};
use crate::bucket::Key;

#[derive(Default)]
pub(super) struct Tally {
    pub rules: HashMap<String, Counts>,
    pub buckets: HashMap<Key, BucketActivity>,
}

impl Tally {
    pub fn absorb(&mut self, other: Tally) {
        for (id, counts) in other.rules {
            *self.rules.entry(id).or_default() += counts;
        }
        for (key, bucket) in other.buckets {
            self.buckets.entry(key).and_modify(|sum| sum.counts += bucket.counts).or_insert(bucket);
        }
    }

    /// Keeps the leading `rows` buckets of each of the three rankings. The rules' counts stay whole.
    pub fn trim(&mut self, rows: usize) {
        if self.buckets.len() <= rows {
            return;
        }
        let all: Vec<_> = std::mem::take(&mut self.buckets).into_iter().collect();
        let kept =
            leaders(&all.iter().map(|(_, bucket)| (bucket.rule.as_str(), bucket.counts)).collect::<Vec<_>>(), rows);
        self.buckets = all.into_iter().zip(kept).filter_map(|(bucket, kept)| kept.then_some(bucket)).collect();
    }
}

/// Which of these buckets or rules, each given by its rule and counts, are among the first `rows` of a ranking.
pub(super) fn leaders(buckets: &[(&str, Counts)], rows: usize) -> Vec<bool> {
    let ranking = |measure: fn(&Counts) -> u64| {
        let counted = buckets.iter().enumerate().map(|(index, (_, counts))| (Reverse(measure(counts)), index));
        let mut order: Vec<_> = counted.filter(|(count, _)| count.0 > 0).collect();
        order.sort_unstable();
        order.into_iter().map(|(_, index)| index)
    };
    // Shadow rules take turns, so that a noisy one does not hide whom another would refuse.
    let mut turns = HashMap::<&str, usize>::new();
    let mut take_turn = |index: usize| *turns.entry(buckets[index].0).and_modify(|turn| *turn += 1).or_default();
    let mut shadow: Vec<_> = ranking(|counts| counts.shadow_refused).map(|index| (take_turn(index), index)).collect();
    shadow.sort_by_key(|&(turn, _)| turn);

    let mut kept = vec![false; buckets.len()];
    let hottest = ranking(|counts| counts.requests).take(rows);
    let refused = ranking(|counts| counts.refused).take(rows);
    for index in hottest.chain(refused).chain(shadow.into_iter().map(|(_, index)| index).take(rows)) {
        kept[index] = true;
    }
    kept
}
