//! Sends the rules that Envoy Gateway's own tests expect it to generate. They are not in this repository.

use std::fs;

use serde::Deserialize;

use super::*;
use crate::support::ads::{Node, node};
use crate::support::{Call, Grpc};

const FOLDER_VARIABLE: &str = "TIDEGATE_ENVOY_GATEWAY_FIXTURES";

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn nodes(parent: &Value) -> Vec<Node> {
    let read = |item: &Value| {
        let limit = &item["rate_limit"];
        let rate_limit = limit["requests_per_unit"].as_u64().and_then(|count| {
            chain(&["limit"], count as u32, Unit::from_str_name(text(&limit["unit"])).unwrap()).rate_limit
        });
        let shadow_mode = item["shadow_mode"] == true;
        Node { rate_limit, shadow_mode, ..node(text(&item["key"]), text(&item["value"]), nodes(item)) }
    };
    parent["descriptors"].as_array().unwrap().iter().map(read).collect()
}

/// Spends more than each limit at or below `node` allows, and returns how many limits there were.
fn exceed_limits(grpc: &Grpc, above: &Call, node: &Node) -> usize {
    let call = above.clone().entry(&node.key, if node.value.is_empty() { "any" } else { &node.value });
    if let Some(limit) = &node.rate_limit {
        let answer = grpc.send(&call.clone().hits(u64::from(limit.requests_per_unit) + 1));
        let matched = answer.statuses[0].current_limit.as_ref().unwrap_or_else(|| panic!("no limit for {call:?}"));
        assert_eq!(matched.requests_per_unit, limit.requests_per_unit, "{call:?}");
        assert_eq!((matched.unit().as_str_name(), answer.allowed()), (limit.unit().as_str_name(), node.shadow_mode));
    }
    let below: usize = node.descriptors.iter().map(|child| exceed_limits(grpc, &call, child)).sum();
    below + usize::from(node.rate_limit.is_some())
}

#[test]
#[ignore = "needs a checkout of Envoy Gateway; see docs/testing.md"]
fn envoy_gateways_own_fixtures_load_and_limit() {
    let folder = std::env::var(FOLDER_VARIABLE).unwrap_or_else(|_| panic!("{FOLDER_VARIABLE} must name their folder"));
    let (controller, server) = start_with(&[]);
    let (grpc, mut files, mut limits) = (server.grpc(), 0, 0);
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| !path.to_string_lossy().ends_with(".routes.yaml")) {
        let yaml = fs::read_to_string(&path).unwrap();
        let documents = serde_yaml::Deserializer::from_str(&yaml).map(|one| Value::deserialize(one).unwrap());
        let resources = Vec::from_iter(documents.map(|document| domain(text(&document["domain"]), nodes(&document))));
        controller.apply(&resources);
        for resource in &resources {
            let call = Call::new(&resource.domain, "");
            limits += resource.descriptors.iter().map(|node| exceed_limits(&grpc, &call, node)).sum::<usize>();
        }
        files += 1;
    }
    println!("{files} fixtures with {limits} limits");
    assert!(files > 0 && limits >= files);
    assert!(server.json_logs().iter().all(|line| line["hint"].is_null()), "a rule got a warning");
}
