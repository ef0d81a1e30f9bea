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

#[test]
fn the_slot_is_no_part_of_matching_or_keys_and_a_probe_takes_none() {
    let rules = "
domain: api
descriptors:
  - key: tenant
    limits: [{concurrent: 4, timeout: 1h}]
    descriptors: [{key: route, rate_limit: {unit: year, requests_per_unit: 3}}]
";
    on_both_stores(rules, |grpc| {
        assert_eq!(grpc.admitted(&call("tenant=a, slot=probe").hits(0), 6), 6);
        let on_route = |slot| grpc.send(&call("tenant=a, route=/x").entry("slot", slot)).allowed();
        assert_eq!(["1", "2", "3", "4"].map(on_route), [true, true, true, false]);
        grpc.send(&call("tenant=a, route=/x, slot=1").refund(1));
        assert_eq!((left(grpc, "tenant=a"), on_route("5")), (2, false));
    });
}

#[test]
fn slots_and_a_token_budget_work_on_one_descriptor() {
    let rules = "
domain: api
descriptors:
  - key: tenant
    limits: [{concurrent: 1, timeout: 1h}, {rate: 100/year, charge: after}]
";
    on_both_stores(rules, |grpc| {
        assert!(take(grpc, "1"));
        grpc.send(&call("tenant=a, slot=1").hits(60));
        assert!(!take(grpc, "2"), "a usage report frees no slot");
        free(grpc, "1");
        assert!(take(grpc, "3"));
        grpc.send(&call("tenant=a, slot=3").hits(40));
        free(grpc, "3");
        assert!(!take(grpc, "4"), "a release refunds no usage");
    });
}
