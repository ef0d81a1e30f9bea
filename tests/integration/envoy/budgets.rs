//! `examples/envoy/token-budget/`, `reserve/` and `tiers/`.

use super::*;
use crate::support::Call;

/// An example with other rates: ones that a test can use up, and that do not refill meanwhile.
fn with_rates(name: &str, rates: &[(&str, &str)]) -> Stack {
    let rules = rates.iter().fold(example_rules(name), |rules, (from, to)| rules.replace(from, to));
    Stack::start(Envoy::example(&format!("envoy/{name}/envoy.yaml")), Tidegate::with_rules(&rules))
}

fn use_tokens(stack: &Stack, tokens: &str) -> Response {
    stack.envoy.get("/", &[("x-tenant-id", "acme"), ("x-reply-x-usage-tokens", tokens)])
}

#[test]
fn a_token_budget_is_charged_from_the_response_and_refuses_once_overspent() {
    let stack = Stack::example("token-budget");
    for calls in [2, 4] {
        assert_eq!(use_tokens(&stack, "75000").status, 200);
        stack.await_calls(calls);
    }
    let refusal = use_tokens(&stack, "1");
    assert_eq!((refusal.status, &refusal.json()["name"]), (429, &"tokens".into()));
    assert!((43_000..=43_201).contains(&number(&refusal, "retry-after")), "half a day's budget is owed: {refusal:?}");
    assert_eq!(stack.get("globex", "/").status, 200);
}

#[test]
fn usage_reports_do_not_move_the_tenants_rate_limit() {
    let stack = with_rates("token-budget", &[("1000/hour", "1000/year")]);
    let mut calls = 0;
    for (remaining, (tokens, reported)) in (0..1000).rev().zip([("300", 1), ("0", 1), ("", 0), ("1", 1), ("0", 1)]) {
        assert_eq!(number(&use_tokens(&stack, tokens), "x-ratelimit-remaining"), remaining);
        calls += 1 + reported;
        stack.await_calls(calls);
    }
    assert_eq!(number(&stack.get("acme", "/"), "x-ratelimit-remaining"), 994);
}

#[test]
fn an_estimate_is_reserved_and_the_unused_part_refunded() {
    let stack = with_rates("reserve", &[("100000/day", "9000/year")]);
    let leave = |tokens| stack.envoy.get("/", &[("x-tenant-id", "acme"), ("x-reply-x-unused-tokens", tokens)]);
    for (unused, while_reserved, calls) in [("3000", 5000, 2), ("0", 4000, 4), ("500", 0, 6)] {
        assert_eq!(number(&leave(unused), "x-ratelimit-remaining"), while_reserved);
        stack.await_calls(calls);
    }
    assert_eq!(leave("4000").status, 429);
    stack.await_calls(7);
    assert_eq!(stack.tidegate.grpc().send(&Call::new("api", "tenant=acme").hits(0)).remaining(), 500);
}

#[test]
fn an_upgrade_keeps_the_tenants_monthly_usage() {
    let stack = with_rates("tiers", &[("1000/month", "3/month"), ("1000000/month", "5/month")]);
    let on_plan = |plan| stack.envoy.get("/", &[("x-tenant-id", "acme"), ("x-plan", plan)]);
    assert_eq!(stack.get("acme", "/").status, 200, "no plan is the free plan");
    assert_eq!(["free"; 3].map(|plan| on_plan(plan).status), [200, 200, 429]);
    assert_eq!(["pro"; 3].map(|plan| on_plan(plan).status), [200, 200, 429]);
    assert_eq!(on_plan("pro").json()["name"], "monthly");
}
