use serde_json::json;

use super::*;
use crate::support::{Call, RedisServer, Signal};

const RULES: &str = "
domain: api
descriptors:
  - key: tenant
    limits: [{rate: 10/day}]
  - key: search
    shadow_mode: true
    limits: [{rate: 2/day}]
  - key: api_key
    redact: true
    limits: [{rate: 1/day}]
";

fn rows(buckets: &Value) -> Value {
    let row = |one: &Value| json!([one["descriptor"], one["requests"], one["refused"], one["shadow_refused"]]);
    list(buckets).iter().map(row).collect()
}

#[test]
fn it_sums_all_replicas_and_names_one_that_is_silent() {
    let redis = RedisServer::start();
    let replicas: [_; 2] = start(&with_redis(RULES, &redis.url()));
    for replica in &replicas {
        for (descriptor, times) in [("tenant=acme", 7), ("tenant=globex", 5), ("search=initech", 4)] {
            replica.grpc().admitted(&Call::new("api", descriptor), times);
        }
        replica.grpc().send(&Call::new("api", "tenant=refunded").refund(1));
    }
    assert_eq!(redis.keys("*activity*"), [""; 0], "nothing is published until somebody asks");

    let top = until_exit(0, || replicas[0].cli(&["top", "--json"])).json();
    let [acme, globex, initech] =
        [json!(["tenant=acme", 14, 4, 0]), json!(["tenant=globex", 10, 0, 0]), json!(["search=initech", 8, 0, 6])];
    assert_eq!(rows(&top["hottest"]), json!([acme, globex, initech]));
    assert_eq!(rows(&top["most_refused"]), json!([acme, initech]));
    let shadow = &top["rules"][1];
    assert_eq!((&shadow["stage"], rows(&shadow["would_refuse"])), (&json!("shadow"), json!([initech])));

    let text = until_exit(0, || replicas[1].cli(&["top", "-n", "1"])).stdout;
    assert!(text.contains("over 2 replicas") && text.contains("would have refused 6 of 8 requests"), "{text}");
    assert!(has_row(&text, "tenant=acme") && !text.contains("globex"), "{text}");

    replicas[1].signal(Signal::STOP);
    let partial = http::get(&replicas[0].admin_url("/api/top")).json();
    assert_eq!(list(&partial["replicas"]["silent"]).len(), 1);
    assert_eq!(partial["hottest"][0]["requests"], 7);
}

#[test]
fn redacted_values_stay_hidden_and_none_drives_the_terminal() {
    let redis = RedisServer::start();
    let [asked, other] = start(&with_redis(RULES, &redis.url()));
    other.grpc().admitted(&Call::new("api", "api_key=hunter2"), 3);
    other.grpc().check("api", "tenant=\u{1b}[2Jwiped");

    let text = until_exit(0, || asked.cli(&["top"])).stdout;
    assert!(text.contains("api_key=") && text.contains(r"tenant=\u{1b}[2Jwiped") && !text.contains('\u{1b}'), "{text}");
    let report = until_exit(0, || asked.cli(&["top", "--json"])).stdout;
    let published: String = redis.keys("*activity*").iter().map(|key| redis.command(&["GET", key]).text()).collect();
    let inspected = expect(3, asked.cli(&["inspect", "api_key=hunter2", "--json"])).stdout;
    for shown in [text, report, published, inspected] {
        assert!(shown.contains("api_key") && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn calls_that_match_no_limit_are_listed_and_logged_by_their_keys_alone() {
    let redis = RedisServer::start();
    let [asked, other] = start(&with_redis(RULES, &redis.url()).env("LOG_LEVEL", "debug"));
    for replica in [&asked, &other] {
        let client = replica.grpc();
        client.admitted(&Call::new("api", "tenant=acme").and("tennant=hunter2, route=/hunter2"), 3);
        client.check("apj", "tenant=hunter2");
    }
    let expected = json!([
        {"domain": "apj", "keys": null, "count": 2, "reason": "no rules have this domain", "nearest": "api"},
        {"domain": "api", "keys": "tennant route", "count": 6, "reason": "the rules have `tenant` at the top level",
         "nearest": "tenant:tb/1d"},
    ]);
    assert_eq!(until_exit(0, || asked.cli(&["top", "--json"])).json()["unmatched"], expected);
    eventually("status has them too", || asked.cli(&["status", "--json"]).json()["unmatched"] == expected);
    let (status, top) = (expect(3, asked.cli(&["status"])).stdout, asked.cli(&["top"]).stdout);
    assert!(status.contains("Calls for the unknown domain apj are not limited."), "{status}");
    assert!([&status, &top].iter().all(|text| has_row(text, "api tennant route 6 the rules have")), "{status}{top}");

    other.wait_for_log("calls matched no limit");
    let client = other.grpc();
    (0..200).for_each(|number| _ = client.check("api", &format!("key{number}=hunter2")));
    until_exit(0, || asked.cli(&["top"]));
    let logs = other.logs();
    assert!(logs.matches("calls matched no limit").count() <= 30, "{logs}");
    assert!(![status, top, logs].concat().contains("hunter2"));
}
