//! Which buckets a request draws on, and that it is charged to all of them or none.

use std::thread;

use super::*;

const HIERARCHY: &str = "
domain: api
descriptors:
  - key: tenant
    limits: [{rate: 10/day}]
    descriptors:
      - {key: route, limits: [{rate: 4/day}]}
      - {key: route, value: /health, limits: []}
  - {key: tenant, values: [acme, globex], limits: [{rate: 100/day}]}
  - {key: tenant, value: internal, limits: []}
  - {key: address, limits: [{rate: 2/day}]}
";

#[test]
fn a_request_refused_by_its_route_leaves_the_tenant_untouched() {
    on_both_stores(HIERARCHY, |grpc| {
        assert_eq!(grpc.admitted(&call("tenant=a, route=/x"), 9), 4);
        assert_eq!(left(grpc, "tenant=a"), 6);
    });
}

#[test]
fn a_request_refused_by_its_tenant_leaves_the_route_untouched() {
    on_both_stores(HIERARCHY, |grpc| {
        assert!(grpc.send(&call("tenant=a").hits(10)).allowed());
        assert_eq!(grpc.admitted(&call("tenant=a, route=/x"), 3), 0);
        grpc.send(&call("tenant=a").refund(10));
        assert_eq!(left(grpc, "tenant=a, route=/x"), 4);
    });
}

#[test]
fn one_refusing_descriptor_spares_the_others() {
    on_both_stores(HIERARCHY, |grpc| {
        let both = call("tenant=a").and("address=1");
        assert_eq!(grpc.admitted(&both, 5), 2);
        let refusal = grpc.send(&both);
        assert_eq!(over(&refusal), [false, true]);
        assert_eq!(refusal.remaining(), 8);
        assert_eq!(left(grpc, "tenant=a"), 8);
    });
}

#[test]
fn specific_nodes_replace_limits_at_their_own_depth_only() {
    on_both_stores(HIERARCHY, |grpc| {
        assert_eq!(grpc.admitted(&call("tenant=acme, route=/x"), 6), 4);
        assert_eq!((left(grpc, "tenant=acme"), left(grpc, "tenant=globex")), (96, 100));
        assert_eq!(grpc.admitted(&call("tenant=internal"), 20), 20);
        assert_eq!(grpc.admitted(&call("tenant=internal, route=/x"), 6), 4);
        assert_eq!(grpc.admitted(&call("tenant=a, route=/health"), 12), 10);
    });
}

#[test]
fn entries_past_the_last_rule_do_not_escape_its_limits() {
    on_both_stores(HIERARCHY, |grpc| {
        assert_eq!(grpc.admitted(&call("tenant=a, route=/x, method=GET"), 6), 4);
        assert_eq!(grpc.admitted(&call("tenant=a, other=1"), 9), 6);
    });
}

#[test]
fn every_algorithm_is_all_or_nothing_beside_the_others() {
    on_both_stores(&rule_per_algorithm(3), |grpc| {
        for empty in 0..ALGORITHMS.len() {
            let descriptors: Vec<_> = algorithm_descriptors(&empty.to_string()).collect();
            assert_eq!(grpc.admitted(&call(&descriptors[empty]), 4), 3, "{}", ALGORITHMS[empty]);
            let all = descriptors[1..].iter().fold(call(&descriptors[0]), |call, next| call.and(next));
            assert_eq!(grpc.admitted(&all, 2), 0);
            for (index, descriptor) in descriptors.iter().enumerate() {
                assert_eq!(left(grpc, descriptor), if index == empty { 0 } else { 3 }, "{descriptor}");
            }
        }
    });
}

#[test]
fn concurrent_callers_on_several_cores_spend_only_what_was_admitted() {
    let rules = HIERARCHY.replace("10/day", "1000/year").replace("4/day", "50/year");
    on_both_stores_with(&rules, &[], |tidegate, grpc| {
        let caller = |route| tidegate.grpc().admitted(&call(&format!("tenant=a, route={route}")), 60);
        let admitted: usize = thread::scope(|scope| {
            let callers = ["/x", "/y", "/x", "/y", "/x", "/y"].map(|route| scope.spawn(move || caller(route)));
            callers.map(|caller| caller.join().unwrap()).iter().sum()
        });
        assert_eq!((admitted, left(grpc, "tenant=a")), (100, 900));
    });
}

#[test]
fn a_leaky_bucket_admits_one_at_a_time_and_a_burst_sets_the_capacity() {
    let rules = "
domain: api
descriptors:
  - {key: paced, limits: [{rate: 24/day, algorithm: leaky_bucket}]}
  - {key: bursty, limits: [{rate: 2/day, burst: 7}]}
";
    on_both_stores(rules, |grpc| {
        assert_eq!(grpc.admitted(&call("paced=a"), 3), 1);
        assert_eq!(grpc.admitted(&call("bursty=a"), 9), 7);
    });
}

#[test]
fn the_largest_request_is_still_all_or_nothing() {
    on_both_stores(HIERARCHY, |grpc| {
        let largest = (1..1024).fold(call("address=1"), |call, tenant| call.and(&format!("tenant={tenant}, route=/x")));
        assert_eq!(grpc.admitted(&largest, 3), 2);
        assert_eq!((left(grpc, "tenant=1"), left(grpc, "tenant=1023, route=/x")), (8, 2));
    });
}
