//! Anchors, aliases and `<<`, where YAML and envoyproxy/ratelimit can disagree.

use super::*;

const NODE: &str =
    "- &node {key: a, metadata: {x: 1}, rate_limit: &limit {name: n, unit: minute, requests_per_unit: 10}}";

/// The `/rlconfig` text of node `b`, and the warnings.
fn merged(node: &str) -> (String, Vec<String>) {
    let rules = rules(&format!("{NODE}\n{node}"));
    let dump = rules.dump();
    let limit = dump.lines().find_map(|line| line.strip_prefix("api.b: ")?.split(',').next()).unwrap();
    (limit.into(), rules.warnings().iter().map(Finding::to_string).collect())
}

#[test]
fn a_rate_limit_is_completed_from_the_merged_one() {
    let cases = [
        ("- {<<: *node, key: b, rate_limit: {unit: hour}}", "unit=HOUR requests_per_unit=10"),
        ("- {<<: *node, key: b, rate_limit: {requests_per_unit: 3}}", "unit=MINUTE requests_per_unit=3"),
        ("- {<<: [{rate_limit: {unit: day}}, *node], key: b}", "unit=DAY requests_per_unit=10"),
        (
            "- &c {<<: *node, key: c, rate_limit: {unit: day}}\n- {<<: *c, key: b, rate_limit: {name: m}}",
            "unit=DAY requests_per_unit=10",
        ),
    ];
    for (node, expected) in cases {
        assert_eq!(merged(node), (expected.into(), vec![]), "{node}");
    }
}

#[test]
fn metadata_is_completed_from_the_merged_one() {
    let rules = rules(&format!("{NODE}\n- {{<<: *node, key: b, metadata: {{y: 2}}}}"));
    let metadata = lookup(&rules, "b=1").rate_limit.unwrap().metadata.clone().unwrap();
    assert_eq!(serde_json::Value::Object(metadata), serde_json::json!({"x": 1, "y": 2}));
}

#[test]
fn a_merge_does_not_make_a_valid_rate_limit_invalid() {
    let cases = [
        ("- {<<: *node, key: b, rate_limit: {unlimited: true}}", "unit=UNKNOWN requests_per_unit=0"),
        (
            "- {<<: {rate_limit: {unlimited: true}}, key: b, rate_limit: {unit: day, requests_per_unit: 2}}",
            "unit=DAY requests_per_unit=2",
        ),
        ("- {<<: *node, key: b, rate_limit: {unit: day, replaces: [{name: n}]}}", "unit=DAY requests_per_unit=10"),
    ];
    for (node, expected) in cases {
        assert_eq!(merged(node), (expected.into(), vec![]), "{node}");
    }
}

#[test]
fn a_key_beats_a_later_merge_with_a_warning() {
    for node in [
        "- {key: b, rate_limit: {requests_per_unit: 100, <<: *limit}}",
        "- {rate_limit: {requests_per_unit: 100}, <<: *node, key: b}",
    ] {
        let (limit, warnings) = merged(node);
        assert_eq!(limit, "unit=MINUTE requests_per_unit=100");
        let expected =
            "rules.yaml:4: warning: this `requests_per_unit` applies, but envoyproxy/ratelimit takes `10` from";
        assert!(matches!(&warnings[..], [only] if only.starts_with(expected)), "{warnings:?}");
    }
    assert!(matches!(&merged("- {key: b, <<: *node}").1[..], [only] if only.contains("takes `a`")));
    assert!(merged("- {key: b, rate_limit: {unit: minute, <<: *limit}}").1.is_empty());
}

#[test]
fn text_that_looks_like_an_alias_stays_as_typed() {
    let rules = rules(
        "- {key: a, limits: &bot [{rate: 1/s}]}
- {key: b, limits: &bot [{rate: 2/s}]}
- {key: agent, value: \"Mozilla *bot\", limits: *bot}",
    );
    assert!(rules.dump().contains("api.agent_Mozilla *bot: 2/1s"), "{}", rules.dump());
}
