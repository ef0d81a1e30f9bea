//! Quota descriptors that name a backend and a model, as Envoy AI Gateway sends them.

use serde_json::{Value, json};

use super::*;
use crate::support::RedisCluster;

const RULES: &str = "
domain: api
descriptors:
  - key: backend_name
    quota_mode: true
    rate_limit: {unit: year, requests_per_unit: 1}
    descriptors:
      - key: model_name_override
        quota_mode: true
        rate_limit: {unit: year, requests_per_unit: 5}
        metadata: {of_model: true}
        descriptors:
          - {key: tenant, quota_mode: true, rate_limit: {unit: month, requests_per_unit: 2}}
          - {key: shadow, quota_mode: true, shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 0}}
          - {key: staff, quota_mode: true, rate_limit: {unlimited: true}}
  - {key: anywhere, quota_mode: true, rate_limit: {unit: year, requests_per_unit: 3}}
  - {key: plain, rate_limit: {unit: year, requests_per_unit: 100}}
";

const ECHO: &[(&str, &str)] = &[("RESPONSE_DYNAMIC_METADATA", "true")];

/// A descriptor for a backend's model `m`, with more entries if `rest` has any.
fn model(backend: &str, rest: &str) -> String {
    format!("backend_name={backend}, model_name_override=m{rest}")
}

/// The model's quota and the tenant's, on each backend. The members of a group are not next to each other.
fn on_backends(backends: &[&str], tenant: &str) -> Call {
    let tenants = backends.iter().map(|backend| model(backend, &format!(", tenant={tenant}")));
    let all = backends.iter().map(|backend| model(backend, "")).chain(tenants);
    all.fold(call("plain=x"), |call, descriptor| call.and(&descriptor))
}

fn passed(answer: &Answer) -> Value {
    answer.metadata()["passedBackends"].take()
}

fn assert_groups_decide(grpc: &Grpc) {
    assert_eq!(grpc.admitted(&on_backends(&["a"], "acme"), 4), 2, "the tenant's quota refuses by itself");
    assert_eq!((left(grpc, &model("a", "")), left(grpc, "plain=x")), (3, 98));

    let both = on_backends(&["a", "b"], "acme");
    let answer = grpc.send(&both);
    assert_eq!((answer.allowed(), over(&answer)), (true, vec![false, false, false, true, false]));
    assert_eq!(grpc.admitted(&both, 3), 1);
    assert_eq!([model("a", ""), model("b", "")].map(|descriptor| left(grpc, &descriptor)), [1, 3]);
    assert_eq!(grpc.admitted(&on_backends(&["a"], "globex"), 3), 1, "the model's quota refuses by itself");
}

#[test]
fn a_group_is_spent_with_any_member_and_a_call_is_refused_with_every_group() {
    on_both_stores(RULES, assert_groups_decide);
}

#[test]
fn groups_decide_the_same_across_cluster_slots_and_in_an_outage() {
    let cluster = RedisCluster::start(3);
    let builder = Tidegate::with_rules(RULES).env("REDIS_URL", cluster.url());
    let tidegate = builder.env("ON_FAILURE", "error").start();
    let grpc = tidegate.grpc();
    assert_eq!(grpc.admitted(&on_backends(&["a"], "acme"), 4), 2);
    crate::support::eventually("the refused calls are undone", || left(&grpc, &model("a", "")) == 3);
    assert!(grpc.send(&on_backends(&["a", "b"], "acme")).allowed());

    let mut redis = RedisServer::start();
    let tidegate = Tidegate::with_rules(RULES).env("REDIS_URL", redis.url()).start();
    redis.kill();
    assert_groups_decide(&tidegate.grpc());
}

#[test]
fn a_refusal_waits_for_the_slowest_member_of_the_quickest_group() {
    let rules = "
domain: api
descriptors:
  - key: backend_name
    descriptors:
      - {key: daily, rate_limit: {name: daily, unit: day, requests_per_unit: 1}}
      - {key: yearly, rate_limit: {name: yearly, unit: year, requests_per_unit: 1}}
      - {key: never, rate_limit: {name: never, unit: year, requests_per_unit: 0}}
      - {key: roomy, rate_limit: {name: roomy, unit: day, requests_per_unit: 9}}";
    on_both_stores_with(rules, &[("QUOTA_MODE", "true")], |_, grpc| {
        let first = call("backend_name=a, daily=x").and("backend_name=a, never=x");
        let both = first.and("backend_name=b, yearly=x").and("backend_name=b, roomy=x");
        assert!(grpc.send(&both).allowed());
        assert_eq!(grpc.send(&both).problem()["name"], "yearly");
        assert!(!grpc.send(&both.and("backend_name=c, report=usage")).allowed(), "a report is no group");
    });
}

#[test]
fn what_forms_a_group() {
    on_both_stores(RULES, |grpc| {
        let spent = on_backends(&["a"], "acme");
        grpc.admitted(&spent, 2);
        let with = |descriptor: &str| grpc.admitted(&spent.clone().and(descriptor), 5);
        assert_eq!(with(&model("a", ", shadow=x")), 0, "a shadow member does not rescue its group");
        assert_eq!(with(&model("b", ", staff=x")), 0, "an unlimited descriptor is in no group");
        assert_eq!(with("backend_name=a"), 1, "a backend alone is another group");
        assert_eq!(with("anywhere=x"), 3, "a descriptor that names no backend is a group of its own");
        assert_eq!(with(&model("b", ", shadow=x")), 5, "a group in shadow always has room");
    });
}

#[test]
fn the_metadata_lists_the_backends_that_have_room() {
    on_both_stores_with(RULES, ECHO, |_, grpc| {
        let pair = |backend, model| json!({"backend_name": backend, "model_name_override": model});
        let answer = grpc.send(&on_backends(&["b", "a"], "acme").and("backend_name=c").and(&model("d", ", staff=x")));
        assert_eq!(passed(&answer), json!([pair("b", "m"), pair("a", "m"), pair("c", "")]));
        assert_eq!(answer.metadata()["metadata"], json!({"of_model": true}));

        grpc.send(&on_backends(&["a"], "acme"));
        assert_eq!(passed(&grpc.send(&on_backends(&["a", "b"], "acme"))), json!([pair("b", "m")]));
        let refusal = grpc.send(&on_backends(&["a", "b"], "acme"));
        assert_eq!((passed(&refusal), &refusal.metadata()["metadata"]), (Value::Null, &Value::Null));

        let unmatched = call("other=x, model_name_override=old, model_name_override=new");
        assert_eq!(passed(&grpc.send(&unmatched)), Value::Null, "the call has no group");
        assert_eq!(passed(&grpc.send(&unmatched.and("anywhere=x"))), json!([pair("", "new")]));
    });
}
