//! Hits, `cost`, probes, refunds and `charge: after`.

use super::*;

const COSTS: &str = "
domain: api
descriptors:
  - key: tenant
    limits: [{rate: 100/year}]
    descriptors:
      - {key: route, value: /export, cost: 5, limits: [{rate: 50/year}]}
      - {key: route, value: /search, cost: 3}
  - {key: tenant, value: heavy, cost: 2}
";

const BUDGET: &str = "
domain: api
descriptors:
  - key: tenant
    limits:
      - {name: requests, rate: 5/day}
      - {name: tokens, rate: 1000/year, charge: after}
";

#[test]
fn hits_are_the_descriptors_else_the_requests_else_one() {
    on_both_stores(COSTS, |grpc| {
        let answer = grpc.send(&call("tenant=a").hits(7).and("tenant=b").request_hits(3));
        assert_eq!((answer.statuses[0].limit_remaining, answer.statuses[1].limit_remaining), (93, 97));
        assert_eq!(grpc.send(&call("tenant=c")).remaining(), 99);
        assert_eq!(grpc.send(&call("tenant=c").hits(0).request_hits(3)).remaining(), 99);
    });
}

#[test]
fn the_deepest_cost_multiplies_the_hits_on_every_bucket() {
    on_both_stores(COSTS, |grpc| {
        assert_eq!(grpc.send(&call("tenant=a, route=/export").hits(2)).remaining(), 40);
        assert_eq!(left(grpc, "tenant=a"), 90);
        assert_eq!(grpc.send(&call("tenant=heavy")).remaining(), 98);
        assert_eq!(grpc.send(&call("tenant=heavy, route=/search")).remaining(), 95);
        assert_eq!(grpc.send(&call("tenant=a, route=/export").refund(1)).remaining(), 45);
    });
}

#[test]
fn a_bucket_that_several_descriptors_reach_is_charged_once_at_the_largest_cost() {
    on_both_stores(COSTS, |grpc| {
        grpc.send(
            &call("tenant=a").and("tenant=a, route=/export").and("tenant=a, route=/search").and("tenant=a").hits(0),
        );
        assert_eq!(left(grpc, "tenant=a"), 95);
    });
}

#[test]
fn a_cost_beyond_any_integer_is_refused_and_spends_nothing() {
    on_both_stores(COSTS, |grpc| {
        for hits in [1 << 53, 1 << 63, u64::MAX / 5 + 1, u64::MAX] {
            let answer = grpc.send(&call("tenant=a, route=/export").hits(hits));
            assert_eq!(answer.problem()["reason"], "exceeds_capacity", "{hits}");
        }
        assert_eq!(grpc.send(&call("tenant=a").hits(1)).remaining(), 99);
        assert_eq!(grpc.send(&call("tenant=a").refund(u64::MAX)).remaining(), 100);
    });
}

#[test]
fn a_probe_spends_nothing_and_is_refused_with_less_than_one_token_left() {
    on_both_stores(&rule_per_algorithm(3), |grpc| {
        for descriptor in algorithm_descriptors("x") {
            let probe = call(&descriptor).hits(0);
            assert!(grpc.send(&call(&descriptor).hits(2)).allowed(), "{descriptor}");
            assert_eq!(grpc.admitted(&probe, 4), 4, "{descriptor}");
            assert_eq!(grpc.admitted(&call(&descriptor), 2), 1, "{descriptor}");
            assert!(!grpc.send(&probe).allowed(), "{descriptor}");
        }
    });
}

#[test]
fn a_refund_gives_tokens_back_and_never_lifts_a_bucket_above_full() {
    on_both_stores(&rule_per_algorithm(5), |grpc| {
        for descriptor in algorithm_descriptors("x") {
            assert!(grpc.send(&call(&descriptor).refund(3)).allowed(), "{descriptor}");
            assert_eq!(grpc.admitted(&call(&descriptor), 7), 5, "{descriptor}");
            assert!(grpc.send(&call(&descriptor).refund(2)).allowed(), "{descriptor}");
            assert_eq!(grpc.admitted(&call(&descriptor), 4), 2, "{descriptor}");
            assert_eq!(grpc.send(&call(&descriptor).refund(50)).remaining(), 5, "{descriptor}");
            assert_eq!(grpc.admitted(&call(&descriptor), 7), 5, "{descriptor}");
        }
    });
}

#[test]
fn a_refund_is_applied_even_when_its_request_is_refused() {
    on_both_stores(COSTS, |grpc| {
        grpc.send(&call("tenant=a").hits(50).and("tenant=b").hits(100));
        assert_eq!(over(&grpc.send(&call("tenant=a").refund(20).and("tenant=b"))), [false, true]);
        assert_eq!(left(grpc, "tenant=a"), 70);
    });
}

#[test]
fn admission_counts_one_hit_with_no_hits_or_zero() {
    on_both_stores(BUDGET, |grpc| {
        assert_eq!(grpc.send(&call("tenant=a")).remaining(), 4);
        assert_eq!(grpc.send(&call("tenant=a").hits(0)).remaining(), 3);
        grpc.send(&call("tenant=a").hits(999));
        assert_eq!(grpc.admitted(&call("tenant=a"), 5), 3, "admission spends nothing of the one token left");
    });
}

#[test]
fn usage_and_its_refunds_go_to_the_after_limits_alone() {
    on_both_stores(BUDGET, |grpc| {
        assert_eq!(grpc.admitted(&call("tenant=a"), 2), 2);
        assert_eq!(grpc.send(&call("tenant=a").hits(300)).remaining(), 700);
        assert_eq!(grpc.send(&call("tenant=a").request_hits(200)).remaining(), 500);
        assert_eq!(grpc.send(&call("tenant=a").refund(100)).remaining(), 600);
        assert_eq!(grpc.admitted(&call("tenant=a"), 5), 3);
        assert_eq!(grpc.send(&call("tenant=a").hits(100)).remaining(), 500, "usage counts with no requests left");
    });
}

#[test]
fn usage_runs_a_budget_into_debt_which_must_be_paid_off() {
    on_both_stores(&BUDGET.replace("1000/year", "1000/day"), |grpc| {
        grpc.send(&call("tenant=a").hits(2500));
        grpc.send(&call("tenant=a").hits(499));
        let problem = grpc.send(&call("tenant=a")).problem();
        assert_eq!((&problem["reason"], &problem["name"]), (&"rate_limited".into(), &"tokens".into()));
        assert_wait(problem["retry_after_ms"].as_i64().unwrap() / 1000, 2 * DAY);

        grpc.send(&call("tenant=a").refund(1900));
        assert!(!grpc.send(&call("tenant=a")).allowed());
        grpc.send(&call("tenant=a").refund(200));
        assert_eq!(grpc.admitted(&call("tenant=a"), 7), 5, "the refused admissions spent no requests");
    });
}

#[test]
fn usage_is_charged_even_when_its_request_is_refused() {
    on_both_stores(BUDGET, |grpc| {
        assert_eq!(grpc.admitted(&call("tenant=b"), 5), 5);
        assert!(!grpc.send(&call("tenant=a").hits(400).and("tenant=b")).allowed());
        assert_eq!(grpc.send(&call("tenant=a").hits(1)).remaining(), 599);
    });
}

#[test]
fn every_algorithm_carries_debt() {
    on_both_stores(&rule_per_algorithm(10).replace("rate:", "charge: after, rate:"), |grpc| {
        for descriptor in algorithm_descriptors("x") {
            grpc.send(&call(&descriptor).hits(25));
            grpc.send(&call(&descriptor).refund(15));
            assert!(!grpc.send(&call(&descriptor)).allowed(), "{descriptor}");
            grpc.send(&call(&descriptor).refund(3));
            assert_eq!(grpc.send(&call(&descriptor)).remaining(), 3, "{descriptor}");
        }
    });
}

#[test]
fn a_refund_and_a_charge_on_one_bucket_both_count() {
    on_both_stores(COSTS, |grpc| {
        grpc.send(&call("tenant=a").hits(50));
        assert!(grpc.send(&call("tenant=a").refund(20).and("tenant=a").hits(5)).allowed());
        assert_eq!(left(grpc, "tenant=a"), 65);
    });
}
