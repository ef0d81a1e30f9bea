//! Periods and numbers in the JSON endpoints.

use serde_json::{Value, json};

use super::*;
use crate::support::http::post_json;

const RULES: &str = "
domain: api
descriptors:
  - {key: tenant, limits: [{rate: 10000/year}]}
  - {key: period, value: 15min, limits: [{rate: 5/15min}]}
  - {key: period, value: 90s, limits: [{rate: 5/90s}]}
  - {key: period, value: 60min, limits: [{rate: 5/60min}]}
  - {key: period, value: quarter, limits: [{rate: 5/3month, algorithm: fixed_window}]}
  - {key: period, value: 1500ms, limits: [{rate: 5/1500ms}]}
  - {key: period, value: slots, limits: [{concurrent: 5, timeout: 2min}]}
";

fn first_status(tidegate: &Tidegate, descriptor: Value) -> Value {
    let response = post_json(&tidegate.http_url("/json"), &json!({"domain": "api", "descriptors": [descriptor]}));
    response.json()["statuses"][0].take()
}

#[test]
fn a_period_is_stated_as_a_unit_and_a_multiplier() {
    let tidegate = Tidegate::with_rules(RULES).start();
    let periods = [
        ("15min", json!(["MINUTE", 15])),
        ("90s", json!(["SECOND", 90])),
        ("60min", json!(["HOUR", null])),
        ("quarter", json!(["MONTH", 3])),
        ("1500ms", json!([null, null])),
        ("slots", json!([null, null])),
    ];
    for (value, expected) in periods {
        let limit = &first_status(&tidegate, json!({"entries": [{"key": "period", "value": value}]}))["currentLimit"];
        assert_eq!((&limit["requestsPerUnit"], json!([limit["unit"], limit["unitMultiplier"]])), (&json!(5), expected));
    }
}

#[test]
fn an_overrides_multiplier_gives_it_a_window_of_its_own() {
    on_both_stores_with(RULES, &[], |tidegate, _| {
        let with =
            |limit: &Value| first_status(tidegate, json!({"entries": [{"key": "k", "value": "v"}], "limit": limit}));
        let weeks = json!({"requestsPerUnit": 5, "unit": "WEEK", "unitMultiplier": 50});
        let status = with(&weeks);
        assert_eq!((&status["currentLimit"], &status["limitRemaining"]), (&weeks, &json!(4)));
        assert_eq!(
            with(&json!({"requests_per_unit": 5, "unit": "DAY", "unit_multiplier": "350"}))["limitRemaining"],
            3
        );
        assert_eq!(with(&json!({"requestsPerUnit": 5, "unit": "WEEK"}))["limitRemaining"], 4);
    });
}

#[test]
fn a_check_takes_a_whole_number_in_any_form_and_no_other() {
    let tidegate = Tidegate::with_rules(RULES).start();
    let check = |cost: Value| {
        let body = json!({"tenant_id": cost.to_string(), "cost": cost, "rule_version": "3"});
        post_json(&tidegate.http_url("/v1/check"), &body)
    };
    for cost in [json!(1200), json!(1200.0), json!("1200"), json!("1200.0"), json!("1.2e3")] {
        assert_eq!(check(cost).json()["remaining"], 8800);
    }
    for cost in [json!(1200.5), json!("-1"), json!(""), json!("NaN"), json!(1e30), json!("18446744073709551616")] {
        let response = check(cost);
        assert!(response.status == 400 && response.body.contains("a whole number"), "{response:?}");
    }
}
