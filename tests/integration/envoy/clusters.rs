//! The rate limit cluster, as people name it and as they get it wrong.

use serde_json::{Value, json};

use crate::support::{Backend, Envoy, EnvoyBuilder, Tidegate, eventually};

const RULES: &str = "{domain: api, descriptors: [{key: generic_key, limits: [{rate: 2/hour}]}]}";
const ERRORS: &str = "tidegate_protocol_errors_total";

fn typed(name: &str, mut config: Value) -> Value {
    config["@type"] = json!(format!("type.googleapis.com/envoy.extensions.{name}"));
    config
}

/// Requests for `/N` are limited through the Nth cluster, which has these HTTP/2 options or else speaks HTTP/1.1. No
/// filter sets `authority`, so Envoy sends the cluster's name.
fn envoy(clusters: &[(&str, Option<Value>)], tidegate: &Tidegate, backend: &Backend) -> EnvoyBuilder {
    let (mut routes, mut filters, mut defined) = (Vec::new(), Vec::new(), vec![json!({"name": "backend"})]);
    for (stage, (name, http2)) in clusters.iter().enumerate() {
        let limits = json!([{"stage": stage, "actions": [{"generic_key": {"descriptor_value": stage.to_string()}}]}]);
        let route = json!({"cluster": "backend", "rate_limits": limits});
        routes.push(json!({"match": {"path": format!("/{stage}")}, "route": route}));
        let service = json!({"transport_api_version": "V3", "grpc_service": {"envoy_grpc": {"cluster_name": name}}});
        let filter = json!({"domain": "api", "stage": stage, "rate_limit_service": service});
        filters.push(json!({"name": name, "typed_config": typed("filters.http.ratelimit.v3.RateLimit", filter)}));
        let mut cluster = json!({"name": name});
        if let Some(http2) = http2 {
            let options = json!({"explicit_http_config": {"http2_protocol_options": http2}});
            cluster["typed_extension_protocol_options"]["envoy.extensions.upstreams.http.v3.HttpProtocolOptions"] =
                typed("upstreams.http.v3.HttpProtocolOptions", options);
        }
        defined.push(cluster);
    }
    filters.push(json!({"name": "router", "typed_config": typed("filters.http.router.v3.Router", json!({}))}));
    let hosts = json!([{"name": "all", "domains": ["*"], "routes": routes}]);
    let manager = json!({"stat_prefix": "in", "route_config": {"virtual_hosts": hosts}, "http_filters": filters});
    let manager = typed("filters.network.http_connection_manager.v3.HttpConnectionManager", manager);
    let listener = json!({"filter_chains": [{"filters": [{"name": "manager", "typed_config": manager}]}]});
    let config = json!({"static_resources": {"listeners": [listener], "clusters": defined}});
    let envoy = Envoy::with_config(&config.to_string()).cluster("backend", &[backend.address()]);
    clusters.iter().fold(envoy, |envoy, (name, _)| envoy.cluster(name, &[tidegate.address("grpc")]))
}

#[test]
fn envoy_gets_its_429_whatever_the_cluster_is_called() {
    let names = [
        "outbound|8081||ratelimit.default.svc.cluster.local",
        "extension/projectcontour/ratelimit",
        "rate limit service",
        "%2Fvar%2Frun%2Fratelimit.sock",
        "rate_limit_cluster",
    ];
    // Envoy's two HTTP/2 codecs encode headers differently.
    for oghttp2 in [false, true] {
        let (tidegate, backend) = (Tidegate::with_rules(RULES).start(), Backend::start());
        let clusters = names.map(|name| (name, Some(json!({"use_oghttp2_codec": oghttp2}))));
        let envoy = envoy(&clusters, &tidegate, &backend).start();
        for (number, name) in names.iter().enumerate() {
            assert_eq!([(); 3].map(|()| envoy.get(&format!("/{number}"), &[]).status), [200, 200, 429], "{name}");
        }
        assert_eq!(tidegate.metric(ERRORS, &[]), Some(0.0));
    }
}

#[test]
fn a_cluster_without_http2_limits_nothing_and_the_log_says_so() {
    let (tidegate, backend) = (Tidegate::with_rules(RULES).start(), Backend::start());
    let envoy = envoy(&[("ratelimit", None)], &tidegate, &backend).expect_failed_calls().start();
    assert_eq!([(); 3].map(|()| envoy.get("/0", &[]).status), [200; 3]);
    assert_eq!(envoy.failed_calls(), 3);
    tidegate.wait_for_log("http2_protocol_options");
    eventually("each is counted", || tidegate.metric(ERRORS, &[("cause", "not_http2")]) == Some(3.0));
}
