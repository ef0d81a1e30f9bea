use super::*;
use crate::rules::Policy;

#[test]
fn siblings_are_tried_by_kind_then_file_order() {
    let rules = rules(
        "
- {key: k, limits: [{rate: 1/s}]}
- {key: k, cidr: 10.0.0.0/8, limits: [{rate: 2/s}]}
- {key: k, cidr: [10.1.0.0/16, '2001:db8::/32'], limits: [{rate: 3/s}]}
- {key: k, regex: '10\\.1\\.[12]\\..*', limits: [{rate: 4/s}]}
- {key: k, regex: '10\\.1\\.2\\.\\d+', limits: [{rate: 5/s}]}
- {key: k, value: '*.9', limits: [{rate: 6/s}]}
- {key: k, value: '10.1.1.*', limits: [{rate: 7/s}]}
- {key: k, values: [10.1.1.9, 'x*y*z'], limits: [{rate: 8/s}]}",
    );
    let expected = [
        ("11.0.0.1", 1),
        ("xzy", 1),
        ("10.2.0.1", 2),
        ("::ffff:10.2.0.1", 2),
        ("10.1.0.1", 3),
        ("2001:DB8::1", 3),
        ("10.1.2.1", 4),
        ("10.1.2.9", 6),
        ("10.1.1.19.9", 6),
        ("10.1.1.1", 7),
        ("10.1.1.9", 8),
        ("xyz", 8),
    ];
    for (value, count) in expected {
        assert_eq!(counts(&rules, &format!("k={value}")), [count], "{value}");
    }
}

#[test]
fn a_wildcards_own_text_reaches_it_before_an_earlier_one() {
    let rules =
        rules("- {key: k, value: 'a*', limits: [{rate: 1/s}]}\n- {key: k, value: 'ab*', limits: [{rate: 2/s}]}");
    assert_eq!((counts(&rules, "k=abc"), counts(&rules, "k=ab*")), (vec![1], vec![2]));
}

#[test]
fn a_regex_matches_whole_values_whatever_their_bytes() {
    let rules = rules("- {key: k, regex: '/a/[^/]+/b|/c.', limits: [{rate: 1/s}]}");
    let matches = |value: &[u8]| !enforced_keys(&rules, &[Entry { key: b"k", value }]).is_empty();
    assert!(matches(b"/a/\xff/b") && matches(b"/c\xff") && matches("/cé".as_bytes()));
    assert!(!matches(b"/a/x/b/") && !matches(b"x/c1"));
}

#[test]
fn limits_look_through_less_specific_branches() {
    let rules = rules(
        "
- key: tenant
  on_failure: allow
  limits: [{rate: 1000/s}]
  descriptors:
  - {key: route, limits: [{rate: 100/s}]}
  - {key: route, value: /export, cost: 5, on_failure: deny, limits: [{rate: 50/min}]}
  - {key: route, value: /health, limits: []}
- {key: tenant, value: acme, cost: 2, limits: [{rate: 5000/s}]}
- {key: tenant, value: globex, descriptors: [{key: route, limits: [{rate: 7/s}]}]}",
    );
    assert_eq!(counts(&rules, "tenant=acme route=/export"), [5000, 50]);
    assert_eq!(counts(&rules, "tenant=globex route=/export"), [1000, 7]);
    assert_eq!(counts(&rules, "tenant=x route=/health"), [1000]);
    assert_eq!(counts(&rules, "tenant=x route=/a method=GET"), [1000, 100]);
    assert_eq!(counts(&rules, &"tenant=x ".repeat(64)), [1000]);
    assert!(counts(&rules, "route=/a tenant=x").is_empty() && counts(&rules, "").is_empty());
    let settings = |descriptor| (lookup(&rules, descriptor).cost, lookup(&rules, descriptor).on_failure);
    assert_eq!(settings("tenant=acme route=/export"), (5, Some(Policy::Deny)));
    assert_eq!(settings("tenant=acme route=/a"), (2, Some(Policy::Allow)));
    assert_eq!(settings("other=1"), (1, None));
}

#[test]
fn a_rate_limit_is_found_where_the_descriptor_ends_with_no_backtracking() {
    let rules = rules(
        "
- key: a
  rate_limit: {unit: second, requests_per_unit: 1}
  descriptors: [{key: b, rate_limit: {unit: second, requests_per_unit: 2}}]
- {key: a, value: listed}
- {key: a, value: muted, shadow_mode: true}",
    );
    assert_eq!((window_count(&rules, "a=x"), window_count(&rules, "a=x b=y")), (Some(1), Some(2)));
    for descriptor in ["a=listed", "a=muted", "a=listed b=y", "a=x c=y", "a=x b=y c=z"] {
        assert_eq!(window_count(&rules, descriptor), None, "{descriptor}");
    }
}

#[test]
fn a_last_slot_entry_names_a_slot_unless_a_rule_has_that_key() {
    let rules = rules(
        "
- {key: a, limits: [{concurrent: 3}], rate_limit: {unit: second, requests_per_unit: 9}}
- {key: b, descriptors: [{key: slot, limits: [{rate: 4/s}]}]}",
    );
    assert!(lookup(&rules, "a=1 slot=7").names_slot && !lookup(&rules, "b=1 slot=7").names_slot);
    assert_eq!(enforced_keys(&rules, &entries("a=1 slot=7")), ["rl:{a=1}:api:cc", "rl:{a=1}:api:rl/1s"]);
    assert_eq!(counts(&rules, "b=1 slot=7"), [4]);
}

#[test]
fn a_last_report_entry_is_a_mark_unless_a_matching_path_goes_on_with_that_key() {
    let rules = rules(
        "
- {key: a, descriptors: [{key: report, value: sales, limits: [{rate: 4/s}]}]}
- {key: a, value: exact, limits: [{rate: 5/s}]}
- {key: b, limits: [{rate: 6/s}]}",
    );
    for descriptor in ["a=1 report=sales", "a=1 report=other", "a=exact report=sales", "b=1 report=x c=1"] {
        assert!(!lookup(&rules, descriptor).marks_report, "{descriptor}");
    }
    for descriptor in ["b=1 report=sales", "a=1 c=1 report=sales", "report="] {
        assert!(lookup(&rules, descriptor).marks_report, "{descriptor}");
    }
}

#[test]
fn a_masked_address_matches_the_longest_range_that_holds_all_of_it() {
    let rules = rules(
        "
- {key: k, cidr: [198.51.0.0/16, '2001:db8::/32'], limits: [{rate: 16/s}]}
- {key: k, cidr: 198.51.100.0/24, limits: [{rate: 24/s}]}",
    );
    let inside = [("198.51.100.7/32", 24), ("198.51.100.0/24", 24), ("198.51.100.0/22", 16), ("2001:db8:1::/64", 16)];
    for (value, count) in inside.into_iter().chain([("::ffff:198.51.100.0/120", 24)]) {
        assert_eq!(counts(&rules, &format!("k={value}")), [count], "{value}");
    }
    for value in ["198.51.0.0/15", "0.0.0.0/0", "2001:db8::/31", "198.51.100.7/33", "198.51.100.7/"] {
        assert!(counts(&rules, &format!("k={value}")).is_empty(), "{value}");
    }
}

#[test]
fn the_deepest_tree_that_loads_matches() {
    let nested = |depth| {
        let leaf = "{key: k, cost: 2, limits: [{rate: 1/s}], rate_limit: {unit: day, requests_per_unit: 3}}".to_owned();
        (1..depth).fold(leaf, |inner, _| format!("{{key: k, descriptors: [{inner}]}}"))
    };
    let (rules, descriptor) = (rules(&format!("- {}", nested(32))), "k=v ".repeat(32));
    assert_eq!((counts(&rules, &descriptor), window_count(&rules, &descriptor)), (vec![1], Some(3)));
    assert!(errors(&format!("domain: d\ndescriptors: [{}]", nested(33)))[0].message.contains("32 deep"));
}

#[test]
fn each_of_many_siblings_is_found() {
    let kinds = |n: usize| {
        [
            (format!("value: v{n}"), format!("v{n}")),
            (format!("value: '/w/*/{n}'"), format!("/w/x/{n}")),
            (format!("regex: '/r{n}/[0-9]+'"), format!("/r{n}/77")),
            (format!("regex: '[a-z]/{n}/[a-z]'"), format!("s/{n}/t")),
            (format!("cidr: 10.{}.{}.0/24", n / 256, n % 256), format!("10.{}.{}.9", n / 256, n % 256)),
        ]
    };
    let cases: Vec<_> = (0..300).flat_map(kinds).zip(1..).collect();
    let nodes =
        cases.iter().map(|((matcher, _), count)| format!("- {{key: k, {matcher}, limits: [{{rate: {count}/s}}]}}\n"));
    let rules = rules(&nodes.collect::<String>());
    for ((_, value), count) in cases {
        assert_eq!(counts(&rules, &format!("k={value}")), [count], "{value}");
    }
}
