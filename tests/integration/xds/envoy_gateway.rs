//! The Deployment and the rules that Envoy Gateway generates, behind a real Envoy.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::certificates::Authority;
use super::*;
use crate::support::ads::{Node, node};
use crate::support::{Backend, Call, Envoy, RedisServer, eventually, free_address, metric};

const LISTENER: &str = "default/eg/http";
const POLICY: &str = "default/shared-policy";
const SHARED_RULE: &str = "default/shared-policy/rule/0";
const ANY_HOST: &str = "httproute/default/app/rule/0/match/0/*";
const ONE_HOST: &str = "httproute/default/shop/rule/0/match/0/shop_example_com";
const RANGE: &str = "198.51.100.0/24";

/// Every variable of the Deployment. `ROOT` stands for the container's root folder, and addresses are on loopback.
const VARIABLES: &str = "RUNTIME_ROOT=ROOT/data RUNTIME_SUBDIRECTORY=ratelimit RUNTIME_IGNOREDOTFILES=true
    RUNTIME_WATCH_ROOT=false LOG_LEVEL=info USE_STATSD=false CONFIG_TYPE=GRPC_XDS_SOTW
    CONFIG_GRPC_XDS_SERVER_URL=localhost:CONTROLLER CONFIG_GRPC_XDS_NODE_ID=envoy-ratelimit GRPC_SERVER_USE_TLS=true
    GRPC_SERVER_TLS_CERT=ROOT/certs/tls.crt GRPC_SERVER_TLS_KEY=ROOT/certs/tls.key
    GRPC_SERVER_TLS_CA_CERT=ROOT/certs/ca.crt CONFIG_GRPC_XDS_SERVER_USE_TLS=true
    CONFIG_GRPC_XDS_CLIENT_TLS_CERT=ROOT/certs/tls.crt CONFIG_GRPC_XDS_CLIENT_TLS_KEY=ROOT/certs/tls.key
    CONFIG_GRPC_XDS_SERVER_TLS_CACERT=ROOT/certs/ca.crt FORCE_START_WITHOUT_INITIAL_CONFIG=true REDIS_SOCKET_TYPE=tcp
    REDIS_URL=REDIS USE_PROMETHEUS=true PROMETHEUS_ADDR=127.0.0.1:0
    PROMETHEUS_MAPPER_YAML=ROOT/etc/statsd-exporter/conf.yaml";

/// The line of the mapper that tells Envoy Gateway's from the default one: response times have no `scale`.
const MAPPER: &str = r#"mappings:
  - match: "ratelimit_server.*.response_time"
    name: "ratelimit_service_response_time_seconds"
    timer_type: histogram
    labels: {grpc_method: "$1"}
"#;

/// Starts a pod whose working and temporary folder is the read-only `root`. Only root can become user 65534.
fn start_pod(root: &Path, controller: &AdsServer, redis: &RedisServer) -> Tidegate {
    let root = root.to_str().unwrap();
    let mut wrapper = vec!["env", "--chdir", root];
    if rustix::process::geteuid().is_root() {
        wrapper.extend(["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--no-new-privs"]);
    }
    let builder = Tidegate::builder().wrapper(&wrapper).env("TMPDIR", root).without_env("THREADS");
    let with_variable = |builder: TidegateBuilder, variable: &str| {
        let (name, value) = variable.split_once('=').unwrap();
        let value = value.replace("CONTROLLER", &controller.address().port().to_string());
        builder.env(name, value.replace("REDIS", &redis.address()).replace("ROOT", root))
    };
    VARIABLES.split_whitespace().fold(builder, with_variable).start()
}

fn label(text: &str) -> String {
    format!("{text}={text}")
}

fn rules() -> [Resource; 2] {
    let yearly = |entries: &[&str], count| chain(entries, count, Unit::Year);
    let range = format!("masked_remote_address={RANGE}");
    let mut in_shadow = yearly(&[&label("rule-3-match-0"), "rule-3-match-1"], 1);
    (in_shadow.shadow_mode, in_shadow.descriptors[0].shadow_mode) = (true, true);
    let any_host = vec![
        yearly(&["rule-0-match-0"], 2),
        // These two start with equal nodes.
        yearly(&[&range, "remote_address"], 2),
        yearly(&[&range], 3),
        in_shadow,
        yearly(&[&label("rule-4-match-0")], 100),
    ];
    let one_host = vec![yearly(&[&label("rule-0-match--1")], 1)];
    [
        domain(LISTENER, vec![node(ANY_HOST, ANY_HOST, any_host), node(ONE_HOST, ONE_HOST, one_host)]),
        domain(POLICY, vec![yearly(&[&label(SHARED_RULE), &label("rule-0-match--1")], 3)]),
    ]
}

fn virtual_hosts() -> Value {
    let fixed = |text: &str| generic_key(text, text);
    let distinct = |key: &str, header: &str| json!({"request_headers": {"header_name": header, "descriptor_key": key}});
    let in_range = |key: &str, value: &str| {
        let matcher = json!({"ranges": [{"address_prefix": "198.51.100.0", "prefix_len": 24}]});
        json!({"remote_address_match": {"descriptor_key": key, "descriptor_value": value, "address_matcher": matcher}})
    };
    let (app, range) = (fixed(ANY_HOST), in_range("masked_remote_address", RANGE));
    let tokens = json!([app, header_match("rule-4-match-0", "x-model", "large")]);
    let any_host = json!([
        {"actions": [app, distinct("rule-0-match-0", "x-user-id")]},
        {"actions": [app, range, in_range("remote_address", "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%")]},
        {"actions": [app, range]},
        {"actions": [app, header_match("rule-3-match-0", "x-plan", "trial"), distinct("rule-3-match-1", "x-org")]},
        {"actions": tokens, "hits_addend": {"number": 0}},
        response_cost(&tokens),
    ]);
    let shared = route("/shared", POLICY, json!([{"actions": [fixed(SHARED_RULE), fixed("rule-0-match--1")]}]));
    let one_host = route("/", LISTENER, json!([{"actions": [fixed(ONE_HOST), fixed("rule-0-match--1")]}]));
    json!([
        {"name": "shop", "domains": ["shop.example.com"], "routes": [shared, one_host]},
        {"name": "any", "domains": ["*"], "routes": [shared, route("/", LISTENER, any_host)]},
    ])
}

/// Envoy checks only the chain of the service's certificate, and sends no server name.
fn start_envoy(certificates: &Path, server: &Tidegate, backend: &Backend) -> Envoy {
    let file = |name: &str| json!({"filename": certificates.join(name)});
    let tls = json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
        "common_tls_context": {
            "validation_context": {"trusted_ca": file("ca.crt")},
            "tls_certificates": [{"certificate_chain": file("tls.crt"), "private_key": file("tls.key")}],
        },
    }});
    let envoy = Envoy::with_config(&envoy_config(&[LISTENER, POLICY], virtual_hosts(), tls));
    envoy.cluster("ratelimit", &[server.address("grpc")]).cluster("backend", &[backend.address()]).start()
}

#[test]
fn the_generated_deployment_limits_every_kind_of_rule() {
    let (root, authority) = (tempfile::tempdir().unwrap(), Authority::new());
    let (certificates, mapper) = (root.path().join("certs"), root.path().join("etc/statsd-exporter"));
    fs::create_dir(&certificates).and(fs::create_dir_all(&mapper)).unwrap();
    authority.write_secret(&certificates);
    fs::write(mapper.join("conf.yaml"), MAPPER).unwrap();
    fs::set_permissions(&root, Permissions::from_mode(0o555)).unwrap();
    let (controller, redis, backend) = (authority.controller(free_address()), RedisServer::start(), Backend::start());
    let server = start_pod(root.path(), &controller, &redis);
    fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
    assert_ne!(fs::metadata(format!("/proc/{}", server.pid())).unwrap().uid(), 0);
    assert_eq!(health(&server), 200, "there is no Gateway yet");

    controller.apply(&rules());
    assert_eq!(controller.received().requests[0].node.as_ref().unwrap().id, "envoy-ratelimit");
    let envoy = start_envoy(&certificates, &server, &backend);
    let status = |path: &str, headers: &[(&str, &str)]| envoy.get(path, headers).status;

    assert_eq!(["ann", "ann", "ann", "bob"].map(|user| status("/", &[("x-user-id", user)])), [200, 200, 429, 200]);
    let addresses = ["100.1", "100.1", "100.1", "100.2", "100.3", "101.1"].map(|end| format!("198.51.{end}"));
    assert_eq!(addresses.map(|from| status("/", &[("x-forwarded-for", &from)])), [200, 200, 429, 200, 429, 200]);
    assert_eq!([(); 2].map(|()| status("/", &[("host", "shop.example.com")])), [200, 429]);
    let hosts = ["shop.example.com", "other", "shop.example.com", "other"];
    assert_eq!(hosts.map(|host| status("/shared", &[("host", host)])), [200, 200, 200, 429]);
    assert_eq!([(); 3].map(|()| status("/", &[("x-plan", "trial"), ("x-org", "acme")])), [200; 3]);

    let (large, tokens) = (("x-model", "large"), [label(ANY_HOST), label("rule-4-match-0")]);
    let inspect = || server.cli(&["inspect", "--json", "--domain", LISTENER, &tokens[0], &tokens[1]]).json();
    for used in [60, 120] {
        assert_eq!(status("/", &[large, ("x-reply-x-tokens", "60")]), 200);
        eventually("the response's cost is charged", || inspect()["buckets"][0]["used"] == used);
    }
    assert_eq!(status("/", &[large]), 429);

    let scrape = http::get(&format!("http://{}/metrics", server.address("prometheus"))).body;
    let shared_labels = [("domain", POLICY), ("key2", "rule-0-match--1_rule-0-match--1")];
    assert_eq!(metric(&scrape, "ratelimit_service_rate_limit_over_limit", &shared_labels), Some(1.0), "{scrape}");
    assert_eq!(metric(&scrape, "ratelimit_service_rate_limit_shadow_mode", &[]), Some(2.0));
    let warnings = server.json_logs().into_iter().filter(|line| line["level"] == "warning");
    let about_settings = |line: &Value| line["hint"].is_string() || line.to_string().contains("has no effect");
    let unexpected = Vec::from_iter(warnings.filter(about_settings));
    assert!(unexpected.is_empty(), "{unexpected:?}");
    assert!(!redis.keys("*ann*").is_empty());
}

#[test]
fn the_operators_tools_show_rules_from_the_controller() {
    let (_controller, server) = start_with(&rules());
    let (route, user) = (label(ANY_HOST), "rule-0-match-0=ann");
    assert!(server.grpc().check(LISTENER, &format!("{route},{user}")).allowed());

    let line =
        format!("{LISTENER}.{ANY_HOST}_{ANY_HOST}.rule-0-match-0: unit=YEAR requests_per_unit=2, shadow_mode: false");
    assert!(http::get(&server.admin_url("/rlconfig")).body.contains(&line));
    let status = server.cli(&["status"]);
    assert!(status.code == Some(0) && status.stdout.contains(LISTENER) && status.stdout.contains(POLICY), "{status:?}");
    let inspected = server.cli(&["inspect", "--json", "--domain", LISTENER, &route, user]).json();
    let explained = server.cli(&["explain", "--json", "--domain", LISTENER, &route, user]).json();
    assert_eq!(inspected["buckets"][0]["used"], 1);
    assert_eq!(explained["buckets"][0]["key"], inspected["buckets"][0]["key"]);
    assert_eq!(explained["buckets"][0]["file"], LISTENER);
    assert_eq!(server.cli(&["check", "--strict"]).code, Some(0));
}

#[test]
fn the_longest_rule_that_a_policy_can_have_is_enforced() {
    // Eight selectors of 128 headers and 16 query parameters, with a method, a path and a distinct address.
    let matches = (0..8 * (128 + 16) + 4).map(|index| label(&format!("rule-0-match-{index}")));
    let entries = Vec::from_iter([label(ANY_HOST)].into_iter().chain(matches));
    let build = || {
        let rule: Node = chain(&entries, 1, Unit::Year);
        start_with(&[domain(LISTENER, vec![rule])])
    };
    // Encoding so deep a message recurses further than a test's stack allows.
    let (_controller, server) = std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, build).unwrap().join().unwrap()
    });
    assert_eq!(server.grpc().admitted(&Call::new(LISTENER, &entries.join(",")), 2), 1);
    assert_eq!(server.grpc().admitted(&Call::new(LISTENER, &entries[..1000].join(",")), 2), 2);
    let arguments = Vec::from_iter(["explain"].into_iter().chain(entries.iter().map(String::as_str)));
    assert_eq!(server.cli(&arguments).code, Some(0));
}
