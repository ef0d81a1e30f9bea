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
    assert_eq!(rows(&top["most_refused"]), json!([initech, acme]));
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
