use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::bucket::{Algorithm, Charge, Limit, Period};

const SECOND: i64 = 1_000_000;
const NOW: i64 = 1_800_000_000 * SECOND;

fn charge(algorithm: Algorithm, name: impl ToString, tokens: i64) -> Charge {
    let limit = Limit::new(algorithm, 1000, Period::Micros(1000 * SECOND as u64), None);
    Charge::new(Key::from(name.to_string().as_str()), limit, tokens)
}

fn passes(store: &MemoryStore, charges: Vec<Charge>, now: i64) -> bool {
    store.decide(&Decision { charges, record: None }, || now).readings.iter().all(|reading| reading.had_room)
}

#[test]
fn threads_admit_exactly_the_burst_whichever_way_they_order_their_buckets() {
    let (store, admitted) = (MemoryStore::new(1_000_000), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for order in [["a", "b", "c"], ["c", "b", "a"], ["b", "a", "c"], ["c", "a", "b"]] {
            let (store, admitted) = (&store, &admitted);
            scope.spawn(move || {
                let request = || order.map(|name| charge(Algorithm::TokenBucket, name, 1)).to_vec();
                admitted.fetch_add((0..1000).filter(|_| passes(store, request(), NOW)).count(), Ordering::Relaxed);
            });
        }
    });
    assert_eq!(admitted.into_inner(), 1000);
}

#[test]
fn only_refilled_buckets_are_swept() {
    let store = MemoryStore::new(100_000);
    for tokens in 1..=100 {
        passes(&store, vec![charge(Algorithm::TokenBucket, tokens, tokens)], NOW);
    }
    store.sweep(NOW + 60 * SECOND + 1, || ());
    assert_eq!((store.stats().buckets, store.stats().evicted), (41, 0));
}

#[test]
fn a_full_store_drops_the_buckets_nearest_to_full_and_counts_them() {
    let store = MemoryStore::new(1000);
    (0..100).for_each(|name| assert!(passes(&store, vec![charge(Algorithm::TokenBucket, name, 1000)], NOW)));
    (100..20_000).for_each(|name| assert!(passes(&store, vec![charge(Algorithm::TokenBucket, name, 1)], NOW)));
    let stats = store.stats();
    assert!(stats.buckets <= 1000 && stats.buckets + stats.evicted == 20_000, "{stats:?}");
    assert!((0..100).all(|name| !passes(&store, vec![charge(Algorithm::TokenBucket, name, 1)], NOW)));
}

#[test]
fn logs_count_towards_the_bound_by_their_length() {
    let store = MemoryStore::new(2000);
    (0..500).for_each(|name| assert!(passes(&store, vec![charge(Algorithm::SlidingLog, name, 400)], NOW)));
    assert!(store.stats().buckets <= 21, "{:?}", store.stats());
}

#[test]
fn long_logs_evict_nothing_while_the_store_has_room() {
    let store = MemoryStore::new(1_000_000);
    let limit = Limit::new(Algorithm::SlidingLog, 10_000, Period::Micros(SECOND as u64), None);
    for name in 0..300 {
        assert!(passes(&store, vec![Charge { limit, ..charge(Algorithm::SlidingLog, name, 10_000) }], NOW));
    }
    assert_eq!((store.stats().buckets, store.stats().evicted), (300, 0));
}

#[test]
fn the_rule_that_fills_the_store_loses_buckets_and_no_other() {
    let store = MemoryStore::new(20_000);
    let of_rule = |rule, name: String, tokens| vec![Charge { rule, ..charge(Algorithm::TokenBucket, name, tokens) }];
    for name in 0..12_000 {
        assert!(passes(&store, of_rule(1, format!("quota {name}"), 1), NOW));
    }
    for name in 0..100_000 {
        assert!(passes(&store, of_rule(2, format!("flood {name}"), 1000), NOW));
    }
    assert!(store.stats().buckets <= 20_000);
    assert!((0..12_000).all(|name| !passes(&store, of_rule(1, format!("quota {name}"), 1000), NOW)));
}

#[test]
fn a_rule_can_grow_in_a_store_that_another_has_filled() {
    let store = MemoryStore::new(2000);
    let of_rule = |rule, name: String| vec![Charge { rule, ..charge(Algorithm::TokenBucket, name, 600) }];
    (0..5000).for_each(|name| assert!(passes(&store, of_rule(1, format!("flood {name}")), NOW)));
    (0..400).for_each(|name| assert!(passes(&store, of_rule(2, format!("login {name}")), NOW)));
    assert!((0..400).all(|name| !passes(&store, of_rule(2, format!("login {name}")), NOW)));
}
