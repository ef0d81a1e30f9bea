//! Rules from a source that has no files.

use super::*;
use crate::bucket::Period;
use crate::rules::model::{Descriptor, DomainConfig, LimitItem, RateLimitBlock};
use crate::rules::{Capabilities, Findings, LiveRules, LoadError, Origin, RuleSettings, UNITS};

fn compile(node: Descriptor) -> Result<RuleSet, LoadError> {
    let origin = Origin::whole("listener".as_ref());
    let descriptors = vec![Descriptor { key: "route".into(), descriptors: vec![node], ..Default::default() }];
    let config = DomainConfig { origin, domain: "api".into(), descriptors, ..Default::default() };
    RuleSet::compile(vec![config], &RuleSettings::default(), Capabilities::ALL, Findings::default())
}

fn user(unit: Option<Period>) -> Descriptor {
    let rate_limit = Some(RateLimitBlock { unit, requests_per_unit: 7, ..Default::default() });
    Descriptor { key: "user".into(), rate_limit, ..Default::default() }
}

#[test]
fn the_model_compiles_to_the_same_rules_as_yaml() {
    let built = compile(user(Some(UNITS[1].1))).unwrap();
    let read = rules("- {key: route, descriptors: [{key: user, rate_limit: {unit: minute, requests_per_unit: 7}}]}");
    assert_eq!(window_count(&built, "route=a user=b"), Some(7));
    assert!(built.changes_from(&read).is_empty());
}

#[test]
fn the_model_is_validated_and_errors_name_the_descriptor() {
    let limit = LimitItem { rate: Some((1, Period::Micros(0))), ..Default::default() };
    let cases = [
        (user(None), "listener: error: `unit` is missing, in descriptor `route.user`"),
        (Descriptor { key: "k".into(), limits: Some(vec![limit]), ..Default::default() }, "out of range"),
        (Descriptor { key: "k".repeat(9000), ..Default::default() }, "`key` is longer than 8192 bytes"),
        (
            (0..40).fold(Descriptor::default(), |below, _| Descriptor {
                descriptors: vec![below],
                cost: Some(2),
                ..user(Some(UNITS[0].1))
            }),
            "32 deep",
        ),
    ];
    for (node, expected) in cases {
        let error = compile(node).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn live_rules_start_empty_and_keep_the_last_good_set() {
    let live = LiveRules::pending(&RuleSettings::default());
    assert!(live.current().domains().is_empty() && live.report().loaded_at.is_none());
    live.publish(rules("- {key: k, limits: [{rate: 1/s}]}"));
    live.report_failure("bad snapshot".into());
    let report = live.report();
    assert_eq!((report.successes, report.failures, report.error.as_deref()), (1, 1, Some("bad snapshot")));
    assert_eq!(counts(&live.current(), "k=1"), [1]);
    live.publish(rules("- {key: k, limits: [{rate: 2/s}]}"));
    assert_eq!((counts(&live.current(), "k=1"), live.report().error), (vec![2], None));
}
