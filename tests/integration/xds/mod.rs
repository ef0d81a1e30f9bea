//! Rules from a controller: the protocol, its failures, and the deployments of Envoy Gateway and Envoy AI Gateway.

mod ai_gateway;
mod certificates;
mod envoy_gateway;
mod fixtures;
mod outages;
mod page;
mod snapshots;
mod start;

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::support::ads::{AdsServer, Resource, Unit, chain, domain};
use crate::support::{Tidegate, TidegateBuilder, http};

const FORCE_START: &str = "FORCE_START_WITHOUT_INITIAL_CONFIG";

/// A replica that takes its rules from `controller`, and dials again quickly.
fn client_of(controller: SocketAddr) -> TidegateBuilder {
    let builder = Tidegate::builder().env("CONFIG_TYPE", "GRPC_XDS_SOTW").env("XDS_CLIENT_BACKOFF_MAX_INTERVAL", "0");
    builder.env("CONFIG_GRPC_XDS_SERVER_URL", controller.to_string())
}

/// A controller, and a replica that has loaded these rules from it.
fn start_with(resources: &[Resource]) -> (AdsServer, Tidegate) {
    let controller = AdsServer::start();
    controller.set(resources);
    let server = client_of(controller.address()).start();
    (controller, server)
}

/// A domain in which each `user` has `count` hits a year.
fn users(name: &str, count: u32) -> Resource {
    domain(name, vec![chain(&["user"], count, Unit::Year)])
}

/// The count that the domain gives each `user`, if any.
fn count_in(server: &Tidegate, domain: &str) -> Option<u32> {
    Some(server.grpc().check(domain, "user=probe").statuses[0].current_limit.as_ref()?.requests_per_unit)
}

fn health(server: &Tidegate) -> u16 {
    http::get(&server.http_url("/healthcheck")).status
}

fn reload_error(server: &Tidegate) -> Option<String> {
    http::get(&server.admin_url("/api/status")).json()["reload_error"].as_str().map(str::to_owned)
}

/// Envoy with one rate limit filter for each domain. The cluster `ratelimit` has `transport_socket` unless it is null.
fn envoy_config(domains: &[&str], virtual_hosts: Value, transport_socket: Value) -> String {
    let extension = |name: &str| format!("type.googleapis.com/envoy.extensions.{name}");
    let filter = |domain: &&str| {
        json!({"name": domain, "typed_config": {
            "@type": extension("filters.http.ratelimit.v3.RateLimit"),
            "domain": domain,
            "enable_x_ratelimit_headers": "DRAFT_VERSION_03",
            "failure_mode_deny": true,
            "rate_limit_service": {"transport_api_version": "V3", "grpc_service": {"envoy_grpc": {"cluster_name": "ratelimit"}}},
        }})
    };
    let router = json!({"name": "router", "typed_config": {"@type": extension("filters.http.router.v3.Router")}});
    let manager = json!({
        "@type": extension("filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": "http",
        "use_remote_address": true,
        "xff_num_trusted_hops": 1,
        "route_config": {"virtual_hosts": virtual_hosts},
        "http_filters": Value::from_iter(domains.iter().map(filter).chain([router])),
    });
    let mut service = json!({"name": "ratelimit", "http2_protocol_options": {}});
    if !transport_socket.is_null() {
        service["transport_socket"] = transport_socket;
    }
    let listener = json!({"filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}]});
    json!({"static_resources": {"listeners": [listener], "clusters": [service, {"name": "backend"}]}}).to_string()
}

/// A route to the backend, whose requests send these descriptors to one domain.
fn route(prefix: &str, domain: &str, rate_limits: Value) -> Value {
    let kind = "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute";
    json!({
        "match": {"prefix": prefix},
        "route": {"cluster": "backend"},
        "typed_per_filter_config": {domain: {"@type": kind, "domain": domain, "rate_limits": rate_limits}},
    })
}

fn generic_key(key: &str, value: &str) -> Value {
    json!({"generic_key": {"descriptor_key": key, "descriptor_value": value}})
}

/// An entry whose key and value are `label`, sent if the header has this value.
fn header_match(label: &str, header: &str, value: &str) -> Value {
    let headers = json!([{"name": header, "string_match": {"exact": value}}]);
    json!({"header_value_match": {"descriptor_key": label, "descriptor_value": label, "headers": headers}})
}

/// Sends the actions again when the response ends, at the cost in its `x-tokens` header.
fn response_cost(actions: &Value) -> Value {
    json!({"actions": actions, "apply_on_stream_done": true, "hits_addend": {"format": "%RESP(x-tokens)%"}})
}
