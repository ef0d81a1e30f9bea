//! Envoy AI Gateway's quota service, behind a real Envoy.

use super::*;
use crate::support::ads::{Node, node};
use crate::support::{Backend, Call, Envoy, RedisServer, eventually};

const DOMAIN: &str = "ai-gateway-quota";
const BACKENDS: [&str; 2] = ["default/openai", "default/bedrock"];
/// A tenant's label holds the regex that its header must match.
const TENANT: &str = "rule-0-x-tenant|team-.*-match-0";
const EVERYONE: &str = "rule-1-match--1";

fn rules() -> Resource {
    let quota =
        |label: &str, count| Node { quota_mode: true, ..chain(&[format!("{label}={label}")], count, Unit::Day) };
    let model = || node("model_name_override", "large", vec![quota(TENANT, 50), quota(EVERYONE, 200)]);
    domain(DOMAIN, BACKENDS.map(|name| node("backend_name", name, vec![model()])).into())
}

/// A request costs 1 on each of its quotas, and its tokens follow when the response ends.
fn route_to(prefix: &str, backends: &[&str]) -> Value {
    let quotas = [header_match(TENANT, "x-tenant", "team-a"), generic_key(EVERYONE, EVERYONE)];
    let descriptors = backends.iter().flat_map(|name| {
        quotas.iter().flat_map(move |quota| {
            let actions =
                json!([generic_key("backend_name", name), generic_key("model_name_override", "large"), quota]);
            [response_cost(&actions), json!({"actions": actions})]
        })
    });
    route(prefix, DOMAIN, descriptors.collect())
}

#[test]
fn a_request_is_refused_once_each_of_its_backends_has_a_spent_quota() {
    let (controller, redis, backend) = (AdsServer::start(), RedisServer::start(), Backend::start());
    controller.set(&[rules()]);
    let sample =
        "LOG_LEVEL=debug REDIS_SOCKET_TYPE=tcp RUNTIME_ROOT=/data RUNTIME_SUBDIRECTORY=ratelimit USE_STATSD=false
        CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_NODE_ID=envoy-ai-gateway-ratelimit RESPONSE_DYNAMIC_METADATA=true";
    let server = (sample.split_whitespace().filter_map(|pair| pair.split_once('=')))
        .fold(Tidegate::builder(), |builder, (name, value)| builder.env(name, value))
        .env("REDIS_URL", redis.address())
        .env("CONFIG_GRPC_XDS_SERVER_URL", controller.address().to_string())
        .args(&["/bin/ratelimit", "--quotaRateLimitServiceHost=envoy-ai-gateway-ratelimit.envoy-gateway-system"])
        .start();
    let routes = [route_to("/either", &BACKENDS), route_to("/", &BACKENDS[..1])];
    let hosts = json!([{"name": "any", "domains": ["*"], "routes": routes}]);
    let envoy = Envoy::with_config(&envoy_config(&[DOMAIN], hosts, Value::Null));
    let envoy = envoy.cluster("ratelimit", &[server.address("grpc")]).cluster("backend", &[backend.address()]).start();
    let status = |path, tenant, tokens| envoy.get(path, &[("x-tenant", tenant), ("x-reply-x-tokens", tokens)]).status;
    let grpc = server.grpc();
    let descriptor = |name, label| format!("backend_name={name},model_name_override=large,{label}={label}");
    let await_spent = |name, label| {
        eventually("the tokens are charged", || {
            !grpc.send(&Call::new(DOMAIN, &descriptor(name, label)).hits(0)).allowed()
        });
    };

    assert_eq!(status("/", "team-a", "60"), 200);
    await_spent(BACKENDS[0], TENANT);
    assert_eq!(status("/", "team-a", "0"), 429, "the tenant's quota is spent, though the model's is not");
    assert_eq!((status("/", "other", "0"), status("/either", "team-a", "0")), (200, 200));
    let both = Call::new(DOMAIN, &descriptor(BACKENDS[0], TENANT)).and(&descriptor(BACKENDS[1], TENANT));
    let passed = json!([{"backend_name": BACKENDS[1], "model_name_override": "large"}]);
    assert_eq!(grpc.send(&both).metadata()["passedBackends"], passed);

    assert_eq!(status("/either", "other", "200"), 200);
    BACKENDS.into_iter().for_each(|name| await_spent(name, EVERYONE));
    assert_eq!(status("/either", "other", "0"), 429);
}
