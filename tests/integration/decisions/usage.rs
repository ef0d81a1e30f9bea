//! `entries` in a check, and `/v1/usage`.

use serde_json::{Value, json};

use crate::support::{Call, RedisServer, Tidegate, http};

const RULES: &str = "
domain: api
descriptors:
  - key: tenant
    limits:
      - {name: requests, rate: 10/year}
      - {name: shadow, rate: 2/day, shadow_mode: true}
      - {name: canary, rate: 2/week, enforce: {percent: 0}}
    descriptors:
      - key: model
        limits: [{name: tokens, rate: 100/year, charge: after}]
        rate_limit: {unit: year, requests_per_unit: 7}
";

fn post(server: &Tidegate, path: &str, body: Value) -> http::Response {
    http::post_json(&server.http_url(path), &body)
}

fn with_model() -> Value {
    json!({"entries": [{"key": "tenant", "value": "acme"}, {"key": "model", "value": "big"}]})
}

/// Each limit's name, count, usage and remainder.
fn usage(server: &Tidegate, body: Value) -> Value {
    let response = post(server, "/v1/usage", body);
    assert_eq!(response.status, 200, "{response:?}");
    let row = |limit: &Value| json!([limit["name"], limit["limit"], limit["used"], limit["remaining"]]);
    response.json()["limits"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn usage_lists_each_enforced_limit_and_spends_nothing() {
    let mut redis = RedisServer::start();
    let builder = Tidegate::with_rules(RULES).env("REDIS_URL", redis.url());
    let [checker, reader] = [(); 2].map(|()| builder.start());
    let unused = json!([["requests", 10, 0, 10], ["tokens", 100, 0, 100], [null, 7, 0, 7]]);
    assert_eq!(usage(&reader, with_model()), unused);
    assert_eq!(redis.keys("rl:{acme}*"), [""; 0]);

    assert_eq!(post(&checker, "/v1/check", with_model()).json()["remaining"], 6);
    checker.grpc().send(&Call::new("api", "tenant=acme, model=big, report=usage").hits(130));
    for _ in 0..2 {
        let used = json!([["requests", 10, 1, 9], ["tokens", 100, 130, 0], [null, 7, 1, 6]]);
        assert_eq!(usage(&reader, with_model()), used);
    }
    assert_eq!(usage(&reader, json!({"tenant_id": "acme", "cost": 5})), json!([["requests", 10, 1, 9]]));
    assert_eq!(usage(&reader, json!({"entries": [{"key": "other", "value": ""}]})), json!([]));

    let refusal = post(&checker, "/v1/check", with_model()).json();
    let limits = &post(&reader, "/v1/usage", with_model()).json()["limits"];
    assert_eq!((&refusal["allowed"], &refusal["rule_id"]), (&json!(false), &limits[1]["rule_id"]));
    let hours_until_full = limits[0]["reset_ms"].as_u64().unwrap().div_ceil(3_600_000);
    assert_eq!(hours_until_full, 365 * 24 / 10);

    redis.kill();
    assert_eq!(post(&reader, "/v1/usage", with_model()).status, 503);
}

#[test]
fn a_bad_descriptor_is_told_the_cause() {
    let server = Tidegate::with_rules(RULES).start();
    let entry = json!({"key": "tenant", "value": "acme"});
    let cases = [
        (json!({"entries": []}), "must not be empty"),
        (json!({"entries": [{"key": "tenant"}]}), "missing field `value`"),
        (json!({"entries": [entry], "tenant_id": "acme"}), "takes the place of"),
        (json!({"entries": [entry], "route_id": "/"}), "takes the place of"),
        (json!({"entries": vec![&entry; 1281]}), "at most 1280 entries"),
        (json!({"route_id": "/"}), "missing field `tenant_id`"),
        (json!({"entries": [entry], "domain": "shop"}), "api"),
    ];
    for path in ["/v1/check", "/v1/usage"] {
        for (body, cause) in &cases {
            let response = post(&server, path, body.clone());
            assert!(response.status == 400 && response.body.contains(cause), "{response:?}");
        }
        assert_eq!(post(&server, path, json!({"entries": vec![&entry; 64]})).status, 200);
        assert_eq!(http::get(&server.http_url(path)).status, 405);
    }
    assert_eq!(usage(&server, json!({"tenant_id": "acme"})), json!([["requests", 10, 1, 9]]));
}
