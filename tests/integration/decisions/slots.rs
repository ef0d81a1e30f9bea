//! `concurrent` limits.

use super::*;
use crate::support::eventually;

const SLOTS: &str = "
domain: api
descriptors:
  - key: tenant
    limits:
      - {name: requests, rate: 6/day}
      - {name: in-flight, concurrent: 2, timeout: 1h}
  - {key: job, limits: [{concurrent: 1, timeout: 1s}]}
  - key: plain
    descriptors: [{key: slot, limits: [{rate: 1/day}]}]
";

fn take(grpc: &Grpc, slot: &str) -> bool {
    grpc.send(&call("tenant=a").entry("slot", slot)).allowed()
}

fn free(grpc: &Grpc, slot: &str) {
    assert!(grpc.send(&call("tenant=a").entry("slot", slot).refund(1)).allowed());
}

#[test]
fn a_release_frees_its_own_slot_once() {
    on_both_stores(SLOTS, |grpc| {
        assert_eq!(["1", "2", "3"].map(|slot| take(grpc, slot)), [true, true, false]);
        free(grpc, "1");
        free(grpc, "1");
        assert_eq!(["4", "5"].map(|slot| take(grpc, slot)), [true, false]);
    });
}

#[test]
fn the_release_of_a_refused_or_unnamed_request_frees_nothing() {
    on_both_stores(SLOTS, |grpc| {
        assert_eq!(grpc.admitted(&call("tenant=a"), 3), 2);
        assert!(!take(grpc, "refused"));
        free(grpc, "refused");
        grpc.send(&call("tenant=a").refund(1));
        assert!(!take(grpc, "next"));
    });
}

#[test]
fn a_release_gives_nothing_back_to_the_rate_limit() {
    on_both_stores(SLOTS, |grpc| {
        let take_and_free = |slot: &String| {
            let taken = take(grpc, slot);
            free(grpc, slot);
            taken
        };
        assert_eq!((0..9).map(|slot| slot.to_string()).filter(take_and_free).count(), 6);
    });
}

#[test]
fn a_request_refused_by_another_limit_holds_no_slot() {
    on_both_stores(SLOTS, |grpc| {
        assert!(grpc.send(&call("plain=a, slot=x")).allowed());
        assert!(!grpc.send(&call("tenant=a, slot=1").and("plain=a, slot=x")).allowed());
        assert_eq!(["2", "3"].map(|slot| take(grpc, slot)), [true, true]);
    });
}

#[test]
fn a_slot_that_is_never_freed_expires_under_continuous_traffic() {
    on_both_stores(SLOTS, |grpc| {
        assert!(grpc.send(&call("job=a, slot=leaked")).allowed());
        eventually("the named slot expires", || grpc.send(&call("job=a")).allowed());
        eventually("the unnamed slot expires", || grpc.send(&call("job=a, slot=next")).allowed());
    });
}

#[test]
fn slot_is_an_ordinary_key_where_no_concurrent_limit_applies() {
    on_both_stores(SLOTS, |grpc| {
        assert_eq!(grpc.admitted(&call("plain=a, slot=1"), 2), 1);
        assert_eq!(grpc.admitted(&call("plain=a, slot=2"), 2), 1);
    });
}
