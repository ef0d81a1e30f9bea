//! What is sent on the stream, and what good and bad snapshots do.

use std::time::Instant;

use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{self, Any, Struct};
use envoy_types::pb::ratelimit::config::ratelimit::v3::{RateLimitPolicy, RateLimitReplace};

use super::*;
use crate::support::ads::{Node, encode};
use crate::support::{Call, eventually};

fn text(text: &str) -> protobuf::Value {
    protobuf::Value { kind: Some(Kind::StringValue(text.into())) }
}

#[test]
fn requests_carry_the_node_and_the_headers_and_acknowledge_each_version() {
    let controller = AdsServer::start();
    controller.set(&[users("api", 5), users("web", 6)]);
    let server = client_of(controller.address())
        .env("CONFIG_GRPC_XDS_SERVER_URL", format!("dns:///localhost:{}", controller.address().port()))
        .env("CONFIG_GRPC_XDS_NODE_METADATA", "zone=a=b,dropped")
        .env("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", "Authorization:Bearer hunter2,x-team:edge")
        .start();
    assert_eq!((count_in(&server, "api"), count_in(&server, "web")), (Some(5), Some(6)));
    assert_eq!(controller.answer_to("1").version_info, "1");
    {
        let received = controller.received();
        let (first, node) = (&received.requests[0], received.requests[1].node.as_ref().unwrap());
        assert!(first.version_info.is_empty() && first.response_nonce.is_empty() && first.resource_names.is_empty());
        assert_eq!(node.id, "default");
        assert_eq!(node.metadata, Some(Struct { fields: [("zone".into(), text("a=b"))].into() }));
        assert_eq!(received.streams[0].get("authorization").unwrap(), "Bearer hunter2");
    }

    controller.apply(&[users("web", 6), users("api", 5)]);
    assert_eq!(server.metric("tidegate_rule_reloads_total", &[]), Some(1.0), "only the order has changed");
    controller.apply(&[users("api", 7)]);
    assert_eq!((server.grpc().check("api", "user=probe").remaining(), count_in(&server, "web")), (5, None));
    controller.apply(&[]);
    assert_eq!((count_in(&server, "api"), health(&server)), (None, 200));
    assert!(!server.logs().contains("hunter2"));
}

#[test]
fn every_field_of_a_resource_has_its_effect() {
    use Unit::*;
    let units = [Second, Minute, Hour, Day, Week, Month, Year];
    let mut nodes = Vec::from(units.map(|unit| chain(&[unit.as_str_name()], 9, unit)));
    let with_policy = |key, policy| Node { rate_limit: Some(policy), ..chain(&[key], 0, Year) };
    let yearly = RateLimitPolicy { unit: Year.into(), requests_per_unit: 9, ..Default::default() };
    let replaces = vec![RateLimitReplace { name: "closed".into() }];
    let metadata = Some(Struct { fields: [("team".into(), text("search"))].into() });
    nodes.extend([
        with_policy("free", RateLimitPolicy { unlimited: true, ..Default::default() }),
        with_policy("old", RateLimitPolicy { name: "closed".into(), requests_per_unit: 0, ..yearly.clone() }),
        with_policy("new", RateLimitPolicy { replaces, ..yearly }),
        Node { metadata, detailed_metric: true, ..chain(&["path=/a/*"], 9, Year) },
    ]);
    let controller = AdsServer::start();
    controller.set(&[domain("api", nodes)]);
    let builder = client_of(controller.address()).env("RESPONSE_DYNAMIC_METADATA", "true");
    let server = builder.env("USE_PROMETHEUS", "true").env("PROMETHEUS_ADDR", "127.0.0.1:0").start();
    let grpc = server.grpc();

    for unit in units.map(|unit| unit.as_str_name()) {
        let limit = grpc.check("api", &format!("{unit}=x")).statuses[0].current_limit.clone().unwrap();
        assert_eq!((limit.unit().as_str_name(), limit.requests_per_unit), (unit, 9));
    }
    assert_eq!(grpc.check("api", "free=x").remaining(), u32::MAX);
    assert!(!grpc.check("api", "old=x").allowed() && grpc.send(&Call::new("api", "old=x").and("new=x")).allowed());
    assert_eq!(grpc.check("api", "path=/a/b").metadata()["metadata"], json!({"team": "search"}));
    let scrape = || http::get(&format!("http://{}/metrics", server.address("prometheus"))).body;
    eventually("the value is in a metric", || scrape().contains("path_/a/b"));
}

#[test]
fn a_bad_snapshot_is_refused_with_its_cause_and_seldom_again() {
    let (controller, server) = start_with(&[users("api", 5)]);
    let no_unit = domain("web", vec![chain(&["route", "user"], 1, Unit::Unknown)]);
    let started = Instant::now();
    let nack = controller.answer_to(&controller.set(&[users("api", 6), no_unit]));
    let cause = nack.error_detail.unwrap().message;
    assert!(cause.contains("web: error: `unit` is missing, in descriptor `route.user`"), "{cause}");
    assert_eq!((nack.version_info.as_str(), reload_error(&server)), ("1", Some(cause)));

    let nacks = || controller.received().requests.iter().filter(|request| request.error_detail.is_some()).count();
    eventually("the snapshot has come back", || nacks() >= 2);
    assert!(nacks() as u64 <= 1 + started.elapsed().as_secs() / 2);
    assert_eq!(server.logs().matches("does not load").count(), 1);
    assert_eq!((count_in(&server, "api"), health(&server)), (Some(5), 200));
    assert!(server.cli(&["check"]).stdout.contains("`unit` is missing"));

    controller.apply(&[users("api", 5)]);
    assert_eq!(reload_error(&server), None);
}

#[test]
fn whatever_is_wrong_with_a_snapshot_the_last_good_rules_stay() {
    let good = encode(&users("api", 6));
    let twice = domain("web", vec![chain(&["user"], 1, Unit::Year); 2]);
    let cases = [
        (Any { type_url: "type.googleapis.com/envoy.config.cluster.v3.Cluster".into(), ..good.clone() }, "v3.Cluster"),
        (Any { value: vec![0xff; 9], ..good.clone() }, "not a RateLimitConfig"),
        (good.clone(), "domain `api` is already defined"),
        (encode(&twice), "duplicate rule"),
        (encode(&users("", 1)), "`domain` is missing"),
    ];
    for (bad, expected) in cases {
        let (controller, server) = start_with(&[users("api", 5)]);
        let nack = controller.answer_to(&controller.set_encoded(vec![good.clone(), bad]));
        assert!(nack.error_detail.as_ref().is_some_and(|error| error.message.contains(expected)), "{nack:?}");
        assert_eq!(count_in(&server, "api"), Some(5));
    }
}

#[test]
fn a_snapshot_may_pass_four_mebibytes_unless_a_setting_forbids_it() {
    let long = |index| chain(&[format!("user={index:05000}")], 1, Unit::Year);
    let (controller, server) = start_with(&[users("api", 5)]);
    let strict = client_of(controller.address()).env("XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES", "4194304").start();
    controller.apply(&[users("api", 6), domain("big", (0..1000).map(long).collect())]);
    assert_eq!(count_in(&server, "api"), Some(6));
    let names_setting = |error: String| error.contains("raise XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES");
    eventually("the status says why", || reload_error(&strict).is_some_and(names_setting));
    assert_eq!(count_in(&strict, "api"), Some(5));
}
