//! Files as people save them.

use super::*;

const CLEAN: &str = "domain: api
descriptors:
  - key: port
    value: '443'
    shadow_mode: true
    rate_limit:
      unit: minute
      requests_per_unit: 1000
";

#[test]
fn every_way_to_write_a_file_gives_the_same_rules() {
    let variants = [
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "  # note\n"),
        format!("---\n# nothing\n---\nname: listener\n{CLEAN}    descriptors: null\n---\n"),
        CLEAN.replace("'443'", "443"),
        CLEAN.replace("1000", "\"1000\""),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", "0x3e8"),
        CLEAN.replace("minute", "MINUTE"),
        CLEAN.replace("true", "Yes"),
        CLEAN.replace("unit: minute", "<<: [{unit: minute, requests_per_unit: 5}, {unit: hour}]"),
        "{\n\t\"domain\": \"api\",\n\t\"descriptors\": [{\"key\": \"port\", \"value\": 443, \"shadow_mode\": true,
            \"rate_limit\": {\"unit\": \"minute\", \"requests_per_unit\": 1000}}]\n}"
            .into(),
    ];
    for text in variants {
        let rules = RuleSet::parse(&text).unwrap_or_else(|error| panic!("{error} in {text}"));
        let expected = "api.port_443: unit=MINUTE requests_per_unit=1000, shadow_mode: true, quota_mode: false\n";
        assert_eq!(rules.dump(), expected, "{text}");
        assert!(rules.warnings().is_empty());
    }
}

#[test]
fn values_are_kept_as_typed() {
    for value in ["007", "1.10", "true", "True", "no", "0x10", "1e3", "2020-01-01", "1_000"] {
        let rules = rules(&format!("- {{key: k, value: {value}, limits: [{{rate: 1/s}}]}}"));
        assert_eq!(counts(&rules, &format!("k={value}")), [1], "{value}");
        assert!(counts(&rules, "k=7").is_empty());
    }
    for any in ["null", "~", "''", ""] {
        assert_eq!(counts(&rules(&format!("- key: k\n  value: {any}\n  limits: [{{rate: 1/s}}]")), "k=7"), [1]);
    }
}

#[test]
fn anchors_and_several_documents_are_read() {
    let text = "domain: b
descriptors:
- &first {key: k, value: x, limits: &usual [{rate: 3/s}]}
- {<<: *first, value: y}
- {key: j, limits: *usual}
---
domain: a";
    let rules = RuleSet::parse(text).unwrap();
    let [a, b] = rules.domains() else { panic!("two domains") };
    let ids: Vec<_> = b.rules().map(|rule| rule.id.as_str()).collect();
    assert_eq!((&*a.name, ids), ("a", vec!["k=x:tb/1s", "k=y:tb/1s", "j:tb/1s"]));
    let indexes: Vec<_> = [&a.override_rule].into_iter().chain(b.rules()).map(|rule| rule.index).collect();
    assert_eq!(indexes, [0, 1, 2, 3]);
}

#[test]
fn an_alias_takes_the_latest_anchor_of_its_name() {
    let rules = rules(
        "
- {key: a, value: 'p &x', limits: [{rate: 9/s}]}
- {key: a, limits: &y [{rate: 1/s}]}
- {key: b, limits: *y}
- {key: c, limits: &y [{rate: 2/s}]}
# - {key: c, limits: &y [{rate: 5/s}]}
- {key: d, limits: *y}
- {key: e, value: 'q &x', limits: &z [{rate: 3/s}]}",
    );
    assert_eq!((counts(&rules, "b=1"), counts(&rules, "d=1")), (vec![1], vec![2]));
    assert!(rules.dump().contains("api.e_q &x: 3/1s"));
}

#[test]
fn metadata_keeps_its_types() {
    let rules = rules("- {key: k, rate_limit: {unlimited: true}, metadata: {a: 1.5, b: [true, '2', null], 3: {c: d}}}");
    let metadata = lookup(&rules, "k=1").rate_limit.unwrap().metadata.clone().unwrap();
    assert_eq!(
        serde_json::Value::Object(metadata),
        serde_json::json!({"a": 1.5, "b": [true, "2", null], "3": {"c": "d"}})
    );
}

#[test]
fn a_count_may_pass_32_bits() {
    let rules = rules("- {key: k, rate_limit: {unit: year, requests_per_unit: 5000000000}}");
    assert_eq!(window_count(&rules, "k=1"), Some(5_000_000_000));
}

#[test]
fn the_digest_follows_the_rules_and_not_the_comments() {
    let digest = |text: &str| RuleSet::parse(text).unwrap().domains()[0].digest.clone();
    assert_eq!(digest(CLEAN), digest(&format!("# note\n\n{CLEAN}")));
    assert_ne!(digest(CLEAN), digest(&CLEAN.replace("1000", "1001")));
}

#[test]
fn a_block_scalar_may_end_the_file() {
    for (block, value) in [("|-\n    x", "x"), ("|\n    x", "x"), (">\n    x", "x"), ("|\n    x\n", "x\n")] {
        let rules = rules(&format!("- key: k\n  limits: [{{rate: 1/s}}]\n  value: {block}"));
        assert!(rules.dump().starts_with(&format!("api.k_{value}: ")), "{block}");
    }
}

#[test]
fn brackets_need_no_indentation() {
    let text = "domain: api\ndescriptors: [\n{key: k, value: !!str null, limits: [{rate: 1/s}]}\n]";
    assert_eq!(counts(&RuleSet::parse(text).unwrap(), "k=null"), [1]);
}
