//! The settings that shape a gRPC answer.

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use serde_json::json;

use super::service;
use crate::support::Call;

#[test]
fn limit_headers_are_added_only_when_enabled_and_under_the_names_given() {
    let plain = service().start();
    assert_eq!(plain.grpc().check("api", "team=a").response_headers_to_add, []);

    let server = service().env("LIMIT_RESPONSE_HEADERS_ENABLED", "1").env("LIMIT_RESET_HEADER", "X-Reset").start();
    let grpc = server.grpc();
    for (allowed, remaining) in [(true, "1"), (true, "0"), (false, "0")] {
        let answer = grpc.check("api", "team=a");
        assert_eq!(answer.allowed(), allowed);
        assert_eq!(answer.header("RateLimit-Limit"), Some("2"));
        assert_eq!(answer.header("RateLimit-Remaining"), Some(remaining));
        let reset = answer.statuses[0].duration_until_reset.as_ref().unwrap().seconds;
        assert_eq!(answer.header("X-Reset"), Some(&*reset.to_string()));
    }
    assert_eq!(grpc.check("api", "unmatched=a").response_headers_to_add, []);
}

#[test]
fn dynamic_metadata_describes_the_request_only_when_enabled() {
    let plain = service().start();
    assert_eq!(plain.grpc().check("api", "user=ann").metadata(), json!({"rule_version": 7}));

    let server = service().env("RESPONSE_DYNAMIC_METADATA", "True").start();
    let expected = json!({
        "rule_version": 7, "domain": "api", "descriptors": [{"entries": ["user=ann"]}], "metadata": {"plan": "free"},
    });
    assert_eq!(server.grpc().check("api", "user=ann").metadata(), expected);
}

#[test]
fn retry_after_and_the_body_can_be_left_to_envoy() {
    let refusal = |server: &crate::support::Tidegate| server.grpc().send(&Call::new("api", "tenant=a").and("user=a"));
    let server = service().start();
    refusal(&server);
    let answer = refusal(&server);
    assert!(answer.header("retry-after").is_some());
    assert_eq!(answer.problem()["name"], "yearly");

    let server = service().env("RETRY_AFTER_HEADER", "false").env("REFUSAL_BODY", "false").start();
    refusal(&server);
    let answer = refusal(&server);
    assert!(!answer.allowed() && answer.response_headers_to_add.is_empty() && answer.raw_body.is_empty(), "{answer:?}");
}

#[test]
fn shadow_mode_changes_only_the_overall_code() {
    for builder in [service().env("SHADOW_MODE", "true"), service().args(&["--shadow"])] {
        let server = builder.start();
        let grpc = server.grpc();
        assert_eq!(grpc.check("api", "user=ann").statuses[0].code(), Code::Ok);
        let over = grpc.check("api", "user=ann");
        assert!(over.allowed());
        assert_eq!(over.statuses[0].code(), Code::OverLimit);
        assert_eq!(over.metadata()["shadow"], true);
        assert_eq!(over.header("retry-after"), None);
    }
}

#[test]
fn quota_mode_refuses_only_when_every_descriptor_is_over() {
    let both = Call::new("api", "user=ann").and("team=a");
    let plain = service().start();
    assert_eq!(plain.grpc().admitted(&both, 4), 1);

    let server = service().env("QUOTA_MODE", "true").start();
    assert_eq!(server.grpc().admitted(&both, 4), 2);
    assert!(server.grpc().send(&both.and("unmatched=a")).allowed());
}
