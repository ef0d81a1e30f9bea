//! Calls whose last entry says that they are a usage report or a slot release.

use super::*;

const RULES: &str = "
domain: api
descriptors:
  - key: tenant
    limits: [{name: requests, rate: 9/year}]
    descriptors:
      - {key: model, value: big, limits: [{name: tokens, rate: 100/year, charge: after}, {concurrent: 2}]}
      - {key: model, value: new, limits: [{rate: 100/year, charge: after, shadow_mode: true}]}
  - {key: user, rate_limit: {unit: year, requests_per_unit: 3}}
  - {key: team, descriptors: [{key: report, limits: [{rate: 5/year}]}]}
";

#[test]
fn a_report_goes_to_budgets_alone_and_touches_nothing_with_zero_hits() {
    on_both_stores(RULES, |grpc| {
        let report = call("tenant=a, model=big, report=usage");
        assert_eq!(grpc.send(&report.clone().hits(60)).remaining(), 40);
        assert_eq!(grpc.admitted(&report.clone().hits(0), 3), 3);
        assert_eq!(grpc.send(&call("tenant=a, model=big, report=other").refund(10)).remaining(), 50);
        assert_eq!(grpc.send(&report.request_hits(5)).remaining(), 45);
        assert_eq!(left(grpc, "tenant=a"), 9);
        assert_eq!(grpc.admitted(&call("tenant=a, model=big"), 3), 2, "no report took a slot");
    });
}

#[test]
fn a_marked_call_that_reaches_no_limit_of_its_kind_does_nothing() {
    on_both_stores(RULES, |grpc| {
        for (descriptor, remaining) in [("tenant=a, model=small", 8), ("user=a", 2)] {
            assert_eq!(grpc.send(&call(descriptor).entry("slot", "1")).remaining(), remaining, "{descriptor}");
            let (release, report) = (call(descriptor).entry("slot", "1"), call(descriptor).entry("report", ""));
            for marked in [release.refund(1), report.clone().hits(2), report.clone().hits(4000), report.refund(1)] {
                assert!(grpc.send(&marked).allowed());
                assert_eq!(left(grpc, descriptor), remaining, "{marked:?}");
            }
        }
    });
}

#[test]
fn a_report_to_a_shadow_budget_leaves_the_enforced_limits_alone() {
    on_both_stores(RULES, |grpc| {
        for hits in [5, 200] {
            assert!(grpc.send(&call("tenant=a, model=new, report=usage").hits(hits)).allowed());
        }
        let answer = grpc.check("api", "tenant=a, model=new");
        assert_eq!((answer.remaining(), &answer.metadata()["shadow"]), (8, &true.into()));
    });
}

#[test]
fn report_is_an_ordinary_key_where_a_rule_has_it() {
    on_both_stores(RULES, |grpc| assert_eq!(grpc.admitted(&call("team=a, report=sales"), 7), 5));
}

#[test]
fn zero_hits_take_a_slot_only_if_they_name_it() {
    on_both_stores(RULES, |grpc| {
        let unnamed = call("tenant=a, model=big").hits(0);
        assert_eq!(grpc.admitted(&unnamed, 3), 3);
        let named = |slot| grpc.send(&unnamed.clone().entry("slot", slot)).allowed();
        assert_eq!(["1", "2", "3"].map(named), [true, true, false]);
        assert!(!grpc.send(&unnamed).allowed(), "it still needs a free slot");
    });
}
