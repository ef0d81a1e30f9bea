//! The limit headers for each unit, and those for the upstream.

use envoy_types::pb::envoy::config::core::v3::HeaderValue;
use serde_json::json;

use super::*;
use crate::support::http::post_json;

const RULES: &str = "
domain: api
descriptors:
  - {key: wide, rate_limit: {unit: year, requests_per_unit: 9}}
  - {key: narrow, rate_limit: {unit: year, requests_per_unit: 4}}
  - {key: login, limits: [{rate: 5/15min, algorithm: sliding_log}]}
  - {key: slots, limits: [{concurrent: 7}]}
";

fn lines(headers: &[HeaderValue]) -> Vec<String> {
    headers.iter().map(|header| format!("{}: {}", header.key, header.value)).collect()
}

#[test]
fn each_period_gets_a_pair_from_its_status_with_the_least_left() {
    let builder = Tidegate::with_rules(RULES).env("LIMIT_PER_UNIT_HEADERS_ENABLED", "true");
    let all = call("wide=a").and("login=a").and("slots=a").and("unmatched=a").and("narrow=a");
    let pairs = [
        "RateLimit-Limit-Years: 4",
        "RateLimit-Remaining-Years: 3",
        "RateLimit-Limit-15Minutes: 5",
        "RateLimit-Remaining-15Minutes: 4",
    ];
    let answer = builder.start().grpc().send(&all);
    assert_eq!(lines(&answer.response_headers_to_add), pairs);
    assert_eq!(answer.request_headers_to_add, []);

    let answer = builder.env("LIMIT_RESPONSE_HEADERS_ENABLED", "true").start().grpc().send(&all);
    assert_eq!(lines(&answer.response_headers_to_add)[..5], [&pairs[..], &["RateLimit-Limit: 4"]].concat());
}

#[test]
fn the_upstream_gets_three_headers_under_names_of_its_own() {
    let builder = Tidegate::with_rules(RULES).env("LIMIT_REQUEST_HEADERS_ENABLED", "true");
    let tidegate = builder.env("LIMIT_REQUEST_REMAINING_HEADER", "x-left").env("LIMIT_LIMIT_HEADER", "x-no").start();
    let answer = tidegate.grpc().send(&call("wide=a").and("login=a"));
    assert_eq!(lines(&answer.request_headers_to_add), ["RateLimit-Limit: 5", "x-left: 4", "RateLimit-Reset: 900"]);
    assert_eq!(answer.response_headers_to_add, []);
    assert_eq!(tidegate.grpc().check("api", "unmatched=a").request_headers_to_add, []);

    let body = json!({"domain": "api", "descriptors": [{"entries": [{"key": "login", "value": "a"}]}]});
    let answer = post_json(&tidegate.http_url("/json"), &body).json();
    assert_eq!(answer["requestHeadersToAdd"][1], json!({"key": "x-left", "value": "3"}));
}
