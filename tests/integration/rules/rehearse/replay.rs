//! What `tidegate replay` reports.

use serde_json::{Value, json};

use super::{Folder, START, TENANT, line, totals};

/// Tenant `tN` sends N requests at once, for each N up to 100.
fn ramp() -> String {
    (1..=100).map(|count| line(count * 10, &format!("t{count}")).repeat(count as usize)).collect()
}

fn columns(list: &Value, names: &[&str]) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| names.iter().map(|&name| item[name].clone()).collect::<Value>())
        .collect()
}

#[test]
fn shadow_limits_are_judged_as_enforced_and_sized_by_their_demand() {
    let folder = Folder::with_rules(
        "- {key: tenant, limits: [{rate: 500/min}, {rate: 98/min, shadow_mode: true}, {concurrent: 1}]}
- {key: unused, limits: [{rate: 1/s}]}",
    );
    let report = folder.report(ramp(), &[]);
    assert_eq!(totals(&report), [5050, 3, 0]);
    assert_eq!(columns(&report["tenants"], &["tenant", "refused"]), json!([["t100", 2], ["t99", 1]]));
    let limits = columns(&report["limits"], &["rule_id", "limit", "state", "refused"]);
    assert_eq!(limits, json!([["tenant:tb/1min", "98/1min token_bucket", "shadow", 3]]));
    let demand = &report["limits"][0]["demand"];
    assert_eq!([&demand["buckets"], &demand["p50"], &demand["p99"], &demand["p100"]], [100, 50, 99, 100]);
    let bars = json!([[1, 1], [2, 1], [4, 2], [8, 4], [16, 8], [32, 16], [64, 32], [100, 36]]);
    assert_eq!(columns(&demand["histogram"], &["to", "buckets"]), bars);
    let unjudged = json!([["tenant:tb/1min"], ["tenant:cc"], ["unused:tb/1s"]]);
    assert_eq!(columns(&report["not_judged"], &["rule_id"]), unjudged);

    let text = folder.replay(ramp(), &["--descriptor", TENANT, "--top", "1"]).stdout;
    for part in ["5050 requests, 3 refused (0.1%)", "\nt100 ", "and 1 more", "65-100       36       ####", "NOT JUDGED"]
    {
        assert!(text.contains(part), "{part}\n{text}");
    }
}

#[test]
fn against_shows_whom_enforcing_a_shadow_limit_newly_refuses() {
    let limits = "- {key: tenant, limits: [{rate: 99/hour}, {rate: 97/min, shadow_mode: true}]}";
    let folder = Folder::with_rules(&limits.replace(", shadow_mode: true", ""));
    let old = folder.write("old.yaml", format!("domain: api\ndescriptors:\n{limits}"));
    let report = folder.report(ramp(), &["--against", &old]);
    assert_eq!(report["against"], json!({"refused_before": 1, "newly_refused": 5, "newly_allowed": 0}));
    let tenants = columns(&report["tenants"], &["tenant", "refused_before", "refused"]);
    assert_eq!(tenants, json!([["t100", 1, 3], ["t99", 0, 2], ["t98", 0, 1]]));
    assert!(folder.replay(ramp(), &["--descriptor", TENANT, "--against", &old]).stdout.contains("NEWLY REFUSED"));
}

#[test]
fn tokens_are_charged_as_hits_or_reported_as_usage() {
    let line = |tokens: Value| format!("{}\n", json!({"start_time": START, "x_tenant": "a", "tokens": tokens}));
    let log = [json!(600), json!("600"), json!("-"), json!(300.0)].map(line).concat();

    let reserve = Folder::with_rules("- {key: tenant, limits: [{rate: 1000/day}]}");
    let own_hits = reserve.replay(&log, &["--json", "--descriptor", "tenant={x_tenant};hits={tokens}"]).json();
    assert_eq!((totals(&own_hits), &own_hits["limits"][0]["demand"]["p100"]), ([4, 1, 0], &json!(1500)));
    assert_eq!(reserve.report(&log, &["--hits", "tokens"]), own_hits);

    let budget = Folder::with_rules("- {key: tenant, limits: [{rate: 5/hour}, {rate: 1000/day, charge: after}]}");
    let report = budget.report(&log, &["--usage", "{tokens}"]);
    assert_eq!(columns(&report["limits"], &["rule_id", "refused"]), json!([["tenant:tb/1d", 2], ["tenant:tb/1h", 0]]));
    assert_eq!([0, 1].map(|at| report["limits"][at]["demand"]["p100"].clone()), [1500, 4]);
    assert!(budget.report(&log, &[])["not_judged"][0]["reason"].as_str().unwrap().contains("--usage"));
    let mistaken = budget.replay(&log, &["--descriptor", TENANT, "--hits", "tokens"]);
    assert!(mistaken.code == Some(1) && mistaken.stderr.contains("--usage"), "{mistaken:?}");
}

#[test]
fn redacted_values_and_terminal_commands_are_not_shown() {
    let log = line(0, "secret\u{1b}[2J").repeat(2);
    for (redact, shown) in [(true, "\n#"), (false, "\nsecret\\u{1b}[2J")] {
        let folder = Folder::with_rules(&format!("- {{key: tenant, redact: {redact}, limits: [{{rate: 1/s}}]}}"));
        let text = folder.replay(&log, &["--descriptor", TENANT]).stdout;
        assert!(text.contains(shown) && text.contains("secret") != redact && !text.contains('\u{1b}'), "{text}");
    }
}
