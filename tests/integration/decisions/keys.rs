//! Which requests share a bucket, and what a bucket leaves in Redis.

use super::*;

const RULES: &str = "
domain: api
descriptors:
  - key: tenant
    limits: [{rate: 4/day}]
    descriptors: [{key: route, limits: [{rate: 2/day}]}]
  - {key: file, value: 'img/*', share_threshold: true, limits: [{rate: 2/day}]}
  - {key: token, redact: true, limits: [{rate: 2/day}]}
---
domain: other
descriptors: [{key: tenant, limits: [{rate: 4/day}]}]
";

#[test]
fn values_that_look_alike_have_buckets_of_their_own() {
    let long = "x".repeat(60_000);
    let values = ["", "a", "A", "a ", "{a}", "a}", "{", "}", "{}", "a:b", "a%3Ab", "a=b", "a}:api:route=/x", "\0", "é"];
    let values = values.map(String::from).into_iter().chain([format!("{long}1"), format!("{long}2")]);
    on_both_stores(RULES, |grpc| {
        for value in values.clone() {
            let call = call("").entry("tenant", &value);
            assert_eq!(grpc.admitted(&call.clone().entry("route", "/x"), 3), 2, "{value:.20}");
            assert_eq!(grpc.admitted(&call, 3), 2, "{value:.20}");
        }
        assert_eq!(grpc.admitted(&Call::new("other", "tenant=a"), 5), 4);
    });
}

#[test]
fn share_threshold_gives_a_wildcards_values_one_bucket() {
    on_both_stores(RULES, |grpc| {
        assert_eq!(
            ["file=img/a", "file=img/b", "file=img/c"].map(|file| grpc.check("api", file).allowed()),
            [true, true, false]
        );
    });
}

#[test]
fn keys_carry_the_tenant_as_their_hash_tag_and_no_redacted_value() {
    let redis = RedisServer::start();
    let tidegate = Tidegate::with_rules(RULES).env("REDIS_URL", redis.url()).start();
    let grpc = tidegate.grpc();
    grpc.check("api", "tenant=acme, route=/export");
    assert_eq!((redis.keys("rl:{acme}:api:*").len(), redis.keys("rl:{acme}:api:route=/export:*").len()), (2, 1));
    assert_eq!(grpc.admitted(&call("token=hunter2"), 3), 2);
    assert_eq!((redis.keys("*token*").len(), redis.keys("*hunter2*").len()), (1, 0));
}

#[test]
fn a_key_expires_soon_after_its_bucket_is_full_again() {
    // Each is charged 6. The windows' ends depend on the time of day.
    let cases = [
        ("rate: 24/day", DAY / 4..=DAY / 4),
        ("rate: 24/day, algorithm: leaky_bucket, burst: 12", DAY / 4..=DAY / 4),
        ("rate: 24/day, algorithm: fixed_window", 0..=DAY),
        ("rate: 24/day, algorithm: sliding_window", DAY..=2 * DAY),
        ("rate: 24/day, algorithm: sliding_log", DAY..=DAY),
        ("rate: 2/day, charge: after", 3 * DAY..=3 * DAY),
        ("concurrent: 10, timeout: 24h", DAY..=DAY),
    ];
    let node =
        |(index, (limit, _)): (usize, &(&str, _))| format!("{{key: tenant, value: t{index}, limits: [{{{limit}}}]}}");
    let nodes: Vec<_> = cases.iter().enumerate().map(node).collect();
    let redis = RedisServer::start();
    let rules = format!("{{domain: api, descriptors: [{}]}}", nodes.join(", "));
    let tidegate = Tidegate::with_rules(&rules).env("REDIS_URL", redis.url()).start();
    for (index, (limit, until_full)) in cases.iter().enumerate() {
        tidegate.grpc().send(&call(&format!("tenant=t{index}")).hits(6));
        let seconds = redis.command(&["TTL", &redis.keys(&format!("rl:{{t{index}}}*"))[0]]).integer();
        assert!(
            (0.max(until_full.start() - 120)..=until_full.end() * 5 / 4).contains(&seconds),
            "{limit}: {seconds} s"
        );
    }
}

#[test]
fn probes_refunds_and_refusals_create_no_key() {
    let redis = RedisServer::start();
    let tidegate = Tidegate::with_rules(RULES).env("REDIS_URL", redis.url()).start();
    let grpc = tidegate.grpc();
    for call in [call("tenant=acme").hits(0), call("tenant=acme").refund(1), call("tenant=acme, route=/x").hits(3)] {
        grpc.send(&call);
    }
    assert_eq!(redis.keys("rl:{acme}*"), Vec::<String>::new());
}
