//! The EnvoyFilters in `examples/istio/`, patched into a listener like the one that Istio generates.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;

/// One SHA-256 block long, so that HMAC uses it as it is.
const SIGNING_KEY: [u8; 64] = [7; 64];

fn token(issuer: &Value, tenant: &str, key: [u8; 64]) -> String {
    let parts = [json!({"alg": "HS256", "typ": "JWT"}), json!({"iss": issuer, "tenant": tenant})];
    let content = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    let hash =
        |pad: u8, data: &[u8]| Sha256::new().chain_update(key.map(|byte| byte ^ pad)).chain_update(data).finalize();
    format!("Bearer {content}.{}", BASE64.encode(hash(0x5c, &hash(0x36, content.as_bytes()))))
}

/// What Istio makes of a RequestAuthentication: a token is optional, and its claims go under `payload`.
fn jwt_filter(issuer: &Value) -> Value {
    let keys = json!({"keys": [{"kty": "oct", "alg": "HS256", "k": BASE64.encode(SIGNING_KEY)}]});
    let provider =
        json!({"issuer": issuer, "local_jwks": {"inline_string": keys.to_string()}, "payload_in_metadata": "payload"});
    let optional = json!({"requires_any": {"requirements": [{"provider_name": "origins-0"}, {"allow_missing": {}}]}});
    json!({"name": "envoy.filters.http.jwt_authn", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        "providers": {"origins-0": provider},
        "rules": [{"match": {"prefix": "/"}, "requires": optional}],
    }})
}

/// The name of Istio's cluster for the gRPC port of the Service in `examples/kubernetes/`.
fn cluster_name() -> String {
    let service = resource("kubernetes/deployment.yaml", "Service");
    let [name, namespace] = ["name", "namespace"].map(|field| service["metadata"][field].as_str().unwrap());
    format!("outbound|{}||{name}.{namespace}.svc.cluster.local", service["spec"]["ports"][0]["port"])
}

fn patched_envoy(envoy_filter: &Value, context: &str, issuer: &Value) -> EnvoyBuilder {
    let router = json!({"name": "envoy.filters.http.router", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.router.v3.Router",
    }});
    let mut filters = vec![jwt_filter(issuer), router];
    let mut host = json!({"name": "api", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "backend"}}]});
    for patch in envoy_filter["spec"]["configPatches"].as_array().unwrap() {
        assert_eq!(patch["match"]["context"], context);
        let value = &patch["patch"]["value"];
        match (patch["applyTo"].as_str(), patch["patch"]["operation"].as_str()) {
            (Some("HTTP_FILTER"), Some("INSERT_BEFORE")) => {
                let before = &patch["match"]["listener"]["filterChain"]["filter"]["subFilter"]["name"];
                filters.insert(filters.iter().position(|filter| filter["name"] == *before).unwrap(), value.clone());
            }
            (Some("VIRTUAL_HOST"), Some("MERGE")) => {
                host.as_object_mut().unwrap().extend(value.as_object().unwrap().clone())
            }
            other => panic!("this test cannot apply {other:?}"),
        }
    }
    let manager = json!({"name": "envoy.filters.network.http_connection_manager", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "istio",
        "normalize_path": true,
        "route_config": {"virtual_hosts": [host]},
        "http_filters": filters,
    }});
    let http2 = json!({"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
        "@type": "type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
        "explicit_http_config": {"http2_protocol_options": {}},
    }});
    let config = json!({"static_resources": {
        "listeners": [{"filter_chains": [{"filters": [manager]}]}],
        "clusters": [{"name": "tidegate", "typed_extension_protocol_options": http2}, {"name": "backend"}],
    }});
    Envoy::with_config(&config.to_string()).replace(&cluster_name(), "tidegate")
}

fn exercise(path: &str, context: &str) {
    let rules = "
domain: api
descriptors:
  - key: tenant
    limits: [{rate: 20/day}]
    descriptors: [{key: route, values: [/login, /export, '/orders/:id'], limits: [{rate: 2/day}]}]
";
    let issuer = &resource(path, "RequestAuthentication")["spec"]["jwtRules"][0]["issuer"];
    let stack =
        Stack::start(patched_envoy(&resource(path, "EnvoyFilter"), context, issuer), Tidegate::with_rules(rules));
    let header = |tenant, key| format!("authorization: {}", token(issuer, tenant, key));
    let status = |header: &str, path: &[u8]| read_status(send_raw(&stack.envoy, path, header.as_bytes()));
    let acme = header("acme", SIGNING_KEY);

    let spellings: [[&[u8]; 3]; 3] = [
        [b"/login", b"//LOGIN/", b"/login?x=%ff"],
        [b"/export?all", b"/export;v=2", b"/a/../export"],
        [b"/orders/7", b"/orders/8?x=1", b"/orders/9/items"],
    ];
    for paths in spellings {
        assert_eq!(paths.map(|path| status(&acme, path)), [200, 200, 429], "{}", paths[0].escape_ascii());
    }
    let other = stack.envoy.get("/loginhelp", &[("authorization", &token(issuer, "acme", SIGNING_KEY))]);
    assert_eq!(number(&other, "x-ratelimit-remaining"), 13, "each of the seven admitted is charged once");

    let refusal = stack.envoy.get("/login", &[("authorization", &token(issuer, "acme", SIGNING_KEY))]);
    assert_eq!((refusal.status, refusal.header("content-type")), (429, Some("application/problem+json")));

    assert_eq!(status(&header("globex", SIGNING_KEY), b"/login"), 200);
    assert_eq!(status(&header("globex", [8; 64]), b"/login"), 401);
    let without_token = ["a", "b", "c"].map(|claimed| status(&format!("x-tenant-id: {claimed}"), b"/login"));
    assert_eq!(without_token, [200, 200, 429]);
}

#[test]
fn the_gateway_filter_limits_by_token_claim_and_route_template() {
    exercise("istio/gateway.yaml", "GATEWAY");
}

#[test]
fn the_sidecar_filter_limits_by_token_claim_and_route_template() {
    exercise("istio/sidecar.yaml", "SIDECAR_INBOUND");
}
