//! Where an operator or a client sees a control, and the narrower reset.

use super::*;

#[test]
fn explain_inspect_usage_and_the_metadata_show_the_control_that_applied() {
    let redis = RedisServer::start();
    let builder = on_redis(RULES, &redis.url());
    let replica = builder.start();
    run(&replica, "override set tenant=a --limit monthly --count 50 --reason contract");
    run(&replica, "grant tenant=a --limit monthly --count 5");
    let control = |tenant| replica.grpc().check("api", tenant).metadata()["control"].take();
    assert_eq!([control("tenant=a"), control("tenant=b")], [json!("override,grant"), Value::Null]);

    let kinds = |controls: &Value| controls.as_array().unwrap().iter().map(|it| it["kind"].clone()).collect::<Value>();
    for output in
        [run(&replica, "inspect tenant=a --json"), builder.cli(&["inspect", "tenant=a", "--json", "--direct"])]
    {
        let bucket = &output.json()["buckets"][0];
        assert_eq!((&bucket["remaining"], kinds(&bucket["controls"])), (&json!(54), json!(["override", "grant"])));
    }
    let ask = |path| http::post_json(&replica.http_url(path), &json!({"tenant_id": "a"})).json();
    let (usage, limit) = (ask("/v1/usage"), ask("/v1/usage")["limits"][0].take());
    assert_eq!(
        (&limit["limit"], &limit["control"], &usage["blocked"]),
        (&json!(55), &json!("override,grant"), &Value::Null)
    );
    assert!(!usage.to_string().contains("contract"), "a reason is not for the customer");

    run(&replica, "block tenant=a --reason unpaid");
    assert_eq!((&ask("/v1/usage")["blocked"], &ask("/v1/check")["reason"]), (&json!(true), &json!("blocked")));
    let refused = crate::support::eventually_some("top has a row", || {
        Some(attempt(&replica, "top --json").json()["most_refused"][0].take()).filter(|row| !row.is_null())
    });
    assert_eq!((&refused["rule"], &refused["descriptor"]), (&json!("block"), &json!("tenant=a")));
    let explained = run(&replica, "explain tenant=a --json").json();
    assert_eq!(kinds(&explained["controls"]), json!(["block", "override", "grant"]));
    for (command, code) in [("explain tenant=a", 0), ("inspect tenant=a", 3), ("inspect other=x tenant=a", 3)] {
        let output = attempt(&replica, command);
        assert!(output.code == Some(code) && output.stdout.contains("unpaid"), "{output:?}");
    }
}

#[test]
fn the_list_is_filtered_and_paged() {
    let replica = Tidegate::with_rules(RULES).start();
    succeeded(import(&replica, contracts(10..260, 50), &[]));
    run(&replica, "block tenant=t17 --reason abuse");
    let page = |filter: Value| {
        let report = post(&replica, "/api/controls", filter);
        let tenants = report["controls"].as_array().unwrap().iter().map(|it| it["entries"]["tenant"].clone());
        json!([report["total"], tenants.collect::<Value>()])
    };
    assert_eq!(page(json!({"count": 3})), json!([251, ["t17", "t10", "t100"]]));
    assert_eq!(page(json!({"offset": 250, "count": 3})), json!([251, ["t99"]]));
    assert_eq!(page(json!({"search": "=t25", "count": 2})), json!([11, ["t25", "t250"]]));
    assert_eq!([page(json!({"search": "abuse"})), page(json!({"kind": "block"}))], [0; 2].map(|_| json!([1, ["t17"]])));
    assert_eq!(run(&replica, "override list tenant=t17").stdout.lines().count(), 3);
    assert!(run(&replica, "override list").stdout.contains("the newest 200 of 251"));
    assert_eq!(run(&replica, "override list --json").stdout.lines().count(), 250);
}

#[test]
fn a_reset_can_be_narrowed_or_previewed_and_the_audit_trail_has_what_was_there_before() {
    let redis = RedisServer::start();
    let builder = on_redis(RULES, &redis.url());
    let replica = builder.start();
    let used = || ["@monthly", "@steady"].map(|limit| redis.stored_usage(limit));
    assert_eq!(admitted(&replica, "tenant=a, route=/x", 12), 10);
    let preview = run(&replica, "reset tenant=a route=/x --limit monthly --dry-run").stdout;
    assert!(preview.contains("0 of 10") && preview.contains("Nothing was changed") && !preview.contains("steady"));
    assert_eq!((used(), audit(&replica).len()), ([10, 10], 0));
    run(&replica, "reset tenant=a route=/x --limit monthly --reason goodwill");
    assert_eq!(used(), [0, 10]);

    run(&replica, "override set tenant=a --limit monthly --count 50");
    succeeded(builder.env("USER", "dana").cli(&[
        "override",
        "set",
        "tenant=a",
        "--limit=monthly",
        "--count=60",
        "--direct",
    ]));
    attempt(&replica, "mode shadow --reason incident");
    let changes = audit(&replica);
    let fields = |it: &Value| json!([it["action"], it["target"], it["before"], it["after"], it["reason"]]);
    let expected = json!([
        ["mode", "the kill switch", "clear", "shadow", "incident"],
        ["override set", "tenant=a --limit monthly", "count 50", "count 60", null],
        ["override set", "tenant=a --limit monthly", "no override", "count 50", null],
        ["reset", "tenant=a route=/x --limit monthly", "monthly: 10 of 10 used", null, "goodwill"],
    ]);
    assert_eq!(changes.iter().map(fields).collect::<Value>(), expected);
    let from = |index: usize| changes[index]["from"].as_str().unwrap();
    assert!(from(0).starts_with("127.0.0.1 through ") && from(1).starts_with("dana@"), "{changes:?}");
}
