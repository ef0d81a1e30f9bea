//! The HTTP port.

use serde_json::{Value, json};

use super::{RULES, post, service};
use crate::support::{Tidegate, http};

#[test]
fn a_check_is_allowed_and_then_refused_with_its_wait() {
    let server = service().start();
    let check = |body: Value| post(&server, "/v1/check", body);
    let login = json!({"tenant_id": "acme", "route_id": "/login"});
    let first = check(login.clone());
    let rule = &first.json()["rule_id"];
    assert!(rule.as_str().unwrap().contains("login"), "{first:?}");
    let expected =
        json!({"allowed": true, "remaining": 0, "retry_after_ms": 0, "rule_id": rule, "applied_rule_version": 7});
    assert_eq!((first.status, first.json(), first.header("retry-after")), (200, expected, None));

    let second = check(login);
    let body = second.json();
    assert_eq!((second.status, &body["allowed"], &body["rule_id"]), (429, &json!(false), rule));
    let wait = body["retry_after_ms"].as_u64().unwrap();
    assert!((86_000_000..=86_400_001).contains(&wait), "{body}");
    assert_eq!(second.header("retry-after"), Some(&*wait.div_ceil(1000).to_string()));

    assert_eq!(check(json!({"tenant_id": "acme", "cost": 0})).json()["remaining"], 2);
    assert_eq!(server.grpc().check("api", "tenant=acme").remaining(), 1, "gRPC draws on the same bucket");
}

#[test]
fn cost_request_id_and_a_cost_that_can_never_fit() {
    let server = service().start();
    let check = |body: Value| post(&server, "/v1/check", body);
    let remaining = |cost: u64, id: &str| {
        check(json!({"tenant_id": "acme", "cost": cost, "request_id": id, "rule_version": 9})).json()["remaining"]
            .clone()
    };
    assert_eq!([remaining(2, "order-1"), remaining(2, "order-1"), remaining(1, "")], [1, 1, 0]);
    assert_eq!(check(json!({"tenant_id": "acme", "cost": 1, "request_id": ""})).status, 429);

    let never = check(json!({"tenant_id": "globex", "cost": u64::MAX}));
    assert_eq!((never.status, never.header("retry-after")), (429, None));
    assert_eq!((&never.json()["retry_after_ms"], &never.json()["reason"]), (&Value::Null, &json!("exceeds_capacity")));
}

#[test]
fn the_domain_gives_the_entry_keys_and_must_be_named_if_there_are_several() {
    let other = "domain: shop\ntenant_key: org\nroute_key: path\ndescriptors:
  - {key: org, descriptors: [{key: path, limits: [{rate: 5/day}]}]}";
    let server = Tidegate::with_rules(&format!("{RULES}---\n{other}")).start();
    let check = |body: Value| post(&server, "/v1/check", body);
    assert_eq!(check(json!({"domain": "shop", "tenant_id": "a", "route_id": "/"})).json()["remaining"], 4);
    let unlimited = check(json!({"domain": "shop", "tenant_id": "a"})).json();
    assert_eq!((&unlimited["allowed"], &unlimited["remaining"]), (&json!(true), &Value::Null));
    for body in [json!({"tenant_id": "a"}), json!({"tenant_id": "a", "domain": "shp"})] {
        let response = check(body);
        assert!(response.status == 400 && response.body.contains("shop"), "{response:?}");
    }
}

#[test]
fn a_bad_request_is_told_the_cause_and_charged_nothing() {
    let server = service().start();
    let cases = [
        ("/v1/check", "", "send JSON such as"),
        ("/v1/check", "tenant_id=acme", "send JSON such as"),
        ("/v1/check", "{}", "missing field `tenant_id`"),
        ("/v1/check", r#"{"tenant": "acme"}"#, "unknown field `tenant`"),
        ("/v1/check", r#"{"tenant_id": "acme", "cost": -1}"#, "integer `-1`"),
        ("/json", r#"{"descriptors": [{}]}"#, "domain must not be empty"),
        ("/json", r#"{"domain": "api", "descriptor": []}"#, "unknown field `descriptor`"),
        ("/json", r#"{"domain": "api", "hitsAddend": 4294967296}"#, "fits u32"),
        ("/json", r#"{"domain": "api", "descriptors": [{"limit": {"unit": "AEON"}}]}"#, "needs a unit"),
    ];
    for (path, body, cause) in cases {
        let response = post(&server, path, body);
        assert!(response.status == 400 && response.json()["error"].as_str().unwrap().contains(cause), "{response:?}");
    }
    let wrong_method = http::get(&server.http_url("/v1/check"));
    assert_eq!((wrong_method.status, wrong_method.header("allow")), (405, Some("POST")));
    assert_eq!(http::get(&server.http_url("/check")).status, 404);
    assert_eq!(post(&server, "/v1/check", "\u{feff}{\"tenant_id\": \"acme\"}\r\n").json()["remaining"], 2);
}

#[test]
fn json_answers_as_proto3_does() {
    let server = service().start();
    let request = json!({"domain": "api", "descriptors": [{"entries": [{"key": "user", "value": "ann"}]}, {}]});
    let first = post(&server, "/json", &request);
    let reset = &first.json()["statuses"][0]["durationUntilReset"];
    assert!(reset.as_str().unwrap().strip_suffix('s').unwrap().parse::<u32>().is_ok());
    let limit = json!({"name": "yearly", "requestsPerUnit": 1, "unit": "YEAR"});
    let expected = json!({
        "overallCode": "OK",
        "statuses": [{"code": "OK", "currentLimit": limit, "durationUntilReset": reset}, {"code": "OK"}],
        "dynamicMetadata": {"rule_version": 7},
    });
    assert_eq!((first.status, first.json()), (200, expected));

    let second = http::request("GET", &server.http_url("/json"), &[], request.to_string());
    let body = second.json();
    assert_eq!((second.status, &body["overallCode"]), (429, &json!("OVER_LIMIT")));
    assert_eq!(body["responseHeadersToAdd"][0]["key"], "retry-after");
    assert!(body["rawBody"].as_str().unwrap().starts_with("eyJ"), "base64 of a JSON object: {body}");
}

#[test]
fn json_takes_either_spelling_and_every_form_of_a_number() {
    let server = service().start();
    let remaining = |request: Value, mut descriptor: Value| {
        descriptor["entries"] = json!([{"key": "anything", "value": null}]);
        let mut request = request;
        request["domain"] = json!("api");
        request["descriptors"] = json!([descriptor]);
        post(&server, "/json", request).json()["statuses"][0]["limitRemaining"].clone()
    };
    let camel = json!({"requestsPerUnit": "100", "unit": "YEAR"});
    let snake = json!({"requests_per_unit": 1e2, "unit": 6});
    assert_eq!(remaining(json!({"hitsAddend": 2}), json!({"limit": camel})), 98);
    assert_eq!(remaining(json!({"hits_addend": "3"}), json!({"limit": snake})), 95);
    assert_eq!(remaining(json!({"hits_addend": null}), json!({"limit": camel, "hitsAddend": "10"})), 85);
    assert_eq!(remaining(json!({}), json!({"limit": snake, "hits_addend": 5, "is_negative_hits": true})), 90);
}

#[test]
fn metrics_are_served_on_the_http_port_and_on_the_prometheus_one() {
    let builder = service().env("USE_PROMETHEUS", "true").env("PROMETHEUS_PATH", "/stats");
    let server = builder.env("PROMETHEUS_ADDR", "127.0.0.1:0").start();
    server.grpc().check("api", "tenant=acme");
    let prometheus = server.address("prometheus");
    for url in [server.http_url("/metrics"), format!("http://{prometheus}/stats")] {
        let scrape = http::get(&url);
        assert_eq!(scrape.header("content-type"), Some("text/plain; version=0.0.4; charset=utf-8"));
        assert!(scrape.body.contains(r#"outcome="allowed""#), "{}", scrape.body);
    }
    assert_eq!(http::get(&format!("http://{prometheus}/v1/check")).status, 404);
}
