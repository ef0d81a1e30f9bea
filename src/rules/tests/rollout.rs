use super::*;

#[test]
fn a_shadow_node_runs_beside_the_enforced_one_and_leaves_its_children_enforced() {
    let rules = rules(
        "
- {key: tenant, limits: [{rate: 100/s}], rate_limit: {unit: hour, requests_per_unit: 9}}
- {key: tenant, value: a, shadow_mode: true, cost: 3, on_failure: deny, limits: [{rate: 10/s}, {rate: 20/min}]}
- {key: tenant, value: b, shadow_mode: true, descriptors: [{key: route, limits: [{rate: 5/s}]}]}",
    );
    let matches = lookup(&rules, "tenant=a");
    assert_eq!((counts(&rules, "tenant=a"), window_count(&rules, "tenant=a")), (vec![100], Some(9)));
    assert_eq!((matches.cost, matches.shadow_cost, matches.on_failure), (1, 3, None));
    assert_eq!(shadow_keys(&rules, &entries("tenant=a")), ["rl:{a}:api:tb/1s!shadow", "rl:{a}:api:tb/1min"]);
    assert_eq!(counts(&rules, "tenant=b route=/"), [100, 5]);
}

#[test]
fn a_trial_keeps_its_future_key_unless_another_limit_reaches_it() {
    let beside = |other: &str| {
        let trial = "- {key: route, value: /a, limits: [{rate: 1/s, shadow_mode: true}]}";
        let rules = rules(&format!("{trial}\n- {{key: route, {other}, limits: [{{rate: 2/s}}]}}"));
        shadow_keys(&rules, &entries("route=/a")).concat()
    };
    for other in ["value: /b", "value: '/b*'", "regex: '/b.*'", "cidr: 10.0.0.0/8", "value: '*', share_threshold: true"]
    {
        assert_eq!(beside(other), "rl:{route=/a}:api:tb/1s", "{other}");
    }
    for other in ["keyed: true", "value: '/*'", "regex: '/.'"] {
        assert_eq!(beside(other), "rl:{route=/a}:api:tb/1s!shadow", "{other}");
    }
}

#[test]
fn a_node_can_try_a_new_count_beside_the_old() {
    let rules = rules("- {key: tenant, limits: [{rate: 5/s, shadow_mode: true}, {rate: 9/s}]}");
    let ids: Vec<_> = rules.domains()[0].rules().map(|rule| rule.id.as_str()).collect();
    assert_eq!(ids, ["tenant:tb/1s!shadow", "tenant:tb/1s"]);
    assert_eq!(shadow_keys(&rules, &entries("tenant=a")), ["rl:{a}:api:tb/1s!shadow"]);
}

#[test]
fn a_shadow_rate_limit_takes_the_place_of_its_siblings() {
    let rules = rules(
        "
- {key: k, rate_limit: {unit: second, requests_per_unit: 9}}
- key: k
  value: a
  shadow_mode: true
  rate_limit: {unit: second, requests_per_unit: 1}
- key: t
  rate_limit: {unit: second, requests_per_unit: 9}
  descriptors: [{key: plan, keyed: false, shadow_mode: true, rate_limit: {unit: second, requests_per_unit: 1}}]",
    );
    assert_eq!(window_count(&rules, "k=a"), Some(1));
    assert_eq!(enforced_keys(&rules, &entries("k=a")), ["rl:{k=a}:api:rl/1s"]);
    assert_eq!(enforced_keys(&rules, &entries("t=a plan=p")), ["rl:{t=a}:api:rl/1s!shadow"]);
}

#[test]
fn a_canary_rate_limit_leaves_the_older_one_to_those_not_chosen() {
    let rules = rules(
        "
- {key: route, rate_limit: {unit: second, requests_per_unit: 9}}
- {key: route, value: /a, enforce: {tenants: [acme]}, rate_limit: {unit: minute, requests_per_unit: 1}}",
    );
    let reached = |tenant: &str| {
        let matches = rules.domains()[0].lookup(&entries("route=/a"), Some(tenant.as_bytes()));
        let count = |rule: Option<&crate::rules::Rule>| rule.map(|rule| rule.limit.count());
        (count(matches.rate_limit.and_then(|limit| limit.rule.as_ref())), count(matches.unenforced_rate_limit))
    };
    assert_eq!((reached("acme"), reached("globex")), ((Some(1), None), (Some(9), Some(1))));
    // All tenants meet in a route's bucket, so the others' trial must stay out of acme's.
    assert_eq!(shadow_keys(&rules, &entries("route=/a")), ["rl:{route=/a}:api:rl/1min!shadow"]);
}

fn chosen(key: &str, percent: u32, rest: &str) -> Vec<usize> {
    let rules = rules(&format!("- {{key: {key}, limits: [{{rate: 1/s, enforce: {{percent: {percent}}}}}]}}"));
    (0..2000).filter(|n| !counts(&rules, &format!("{key}=t{n} {rest}")).is_empty()).collect()
}

#[test]
fn a_canary_takes_its_share_and_grows_by_adding() {
    for key in ["tenant", "remote_address"] {
        let (tenth, half) = (chosen(key, 10, ""), chosen(key, 50, ""));
        assert!((160..240).contains(&tenth.len()) && (920..1080).contains(&half.len()));
        assert!(tenth.iter().all(|tenant| half.contains(tenant)));
        assert_eq!(tenth, chosen(key, 10, "route=/a"));
        assert_eq!((chosen(key, 0, "").len(), chosen(key, 100, "").len()), (0, 2000));
    }
}

#[test]
fn every_release_chooses_the_same_tenants() {
    assert_eq!(chosen("tenant", 10, "")[..6], [2, 13, 30, 33, 43, 44]);
}
