//! Envoy's reports and releases, where only one model has a budget and slots.

use super::production::{Production, Run};
use super::*;

const RULES: &str = "
domain: api
descriptors:
  - key: tenant
    limits: [{name: requests, rate: 3/day}]
    descriptors:
      - {key: model, value: big, limits: [{name: tokens, rate: 5000/day, charge: after}, {concurrent: 1}]}
";

const TENANT: &str = "request_headers: {header_name: x-tenant-id, descriptor_key: tenant}";
const MODEL: &str = "- request_headers: {header_name: x-model, descriptor_key: model}";

/// The status of a request, and the name of the limit that refused it.
fn ask(run: &Run<'_>, model: &str) -> (u16, Value) {
    let response = run.get("/", &[("x-model", model), ("x-reply-x-usage-tokens", "4000")], 2);
    (response.status, if response.status == 429 { response.json()["name"].clone() } else { Value::Null })
}

fn passes_then_refusals(passes: usize, refusals: usize, limit: &str) -> Vec<(u16, Value)> {
    [vec![(200, Value::Null); passes], vec![(429, limit.into()); refusals]].concat()
}

/// Adds an action after the line that holds `after`, at the depth of the examples' actions.
fn with_model(envoy: EnvoyBuilder, after: &str) -> EnvoyBuilder {
    envoy.replace(after, &format!("{after}\n{:32}{MODEL}", ""))
}

#[test]
fn a_release_for_a_model_with_no_slots_refunds_nothing() {
    let production = Production::start(with_model(Envoy::example("envoy/concurrency/envoy.yaml"), TENANT), RULES);
    for model in ["small", "big"] {
        let seen = production.run_on_time(|run| [(); 5].map(|()| ask(run, model)));
        assert_eq!(seen.to_vec(), passes_then_refusals(3, 2, "requests"), "{model}");
    }
}

#[test]
fn a_report_for_a_model_with_no_budget_charges_nothing() {
    let envoy = with_model(with_model(Envoy::example("envoy/token-budget/envoy.yaml"), TENANT), "- *tenant");
    let production = Production::start(envoy, &RULES.replace(", {concurrent: 1}", ""));
    let ask_until_refused = |model, passes| {
        production.run_on_time(|run| {
            let mut seen: Vec<_> = (0..passes).map(|_| ask(run, model)).collect();
            let last = run.get("/", &[("x-model", model)], 1);
            seen.push((
                last.status,
                serde_json::from_str(&last.body).map_or(Value::Null, |body: Value| body["name"].clone()),
            ));
            seen
        })
    };
    assert_eq!(ask_until_refused("small", 3), passes_then_refusals(3, 1, "requests"));
    assert_eq!(ask_until_refused("big", 2), passes_then_refusals(2, 1, "tokens"));

    // A report that fitted the request limit would be spent from it, where one of 4,000 is merely refused.
    let small_usage = [("x-model", "small"), ("x-reply-x-usage-tokens", "1")];
    let seen = production.run_on_time(|run| [2, 2, 2, 1].map(|calls| run.get("/", &small_usage, calls).status));
    assert_eq!(seen, [200, 200, 200, 429]);
}

#[test]
fn an_unmarked_call_with_zero_hits_takes_no_slot() {
    let zero_hits = format!("{TENANT}\n{:30}hits_addend: {{number: 0}}", "");
    let envoy = Envoy::example("envoy/token-budget/envoy.yaml").replace(TENANT, &zero_hits);
    let rules = "{domain: api, descriptors: [{key: tenant, limits: [{rate: 9/day, charge: after}, {concurrent: 2}]}]}";
    let production = Production::start(envoy, rules);
    let seen = production.run_on_time(|run| [(); 4].map(|()| run.get("/", &[], 1).status));
    assert_eq!(seen, [200; 4]);
}
