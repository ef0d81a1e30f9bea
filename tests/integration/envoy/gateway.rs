//! `examples/envoy/envoy.yaml`, which sends each request's tenant and route.

use std::time::Duration;

use super::production::Production;
use super::*;
use crate::support::Call;

const RULES: &str = "
domain: api
version: 3
descriptors:
  - key: tenant
    limits: [{rate: 10/day}]
    descriptors:
      - {key: route, value: /export, limits: [{rate: 1/2s}]}
      - {key: route, value: '/orders/:id', limits: [{rate: 2/day}]}
      - {key: route, value: other, shadow_mode: true, limits: [{name: trial, rate: 1/day}]}
";

fn with_shipped_rules() -> Stack {
    Stack::start(Envoy::example(MAIN_EXAMPLE), shipped_rules())
}

fn with_test_rules() -> Stack {
    Stack::start(Envoy::example(MAIN_EXAMPLE), Tidegate::with_rules(RULES))
}

#[test]
fn the_sixth_login_gets_a_429_that_says_when_to_come_back() {
    let stack = with_shipped_rules();
    for remaining in (0..5).rev() {
        let response = stack.get("initech", "/login");
        assert_eq!((response.status, number(&response, "x-ratelimit-remaining")), (200, remaining));
        assert_eq!(response.header("retry-after"), None);
    }
    let refusal = stack.get("initech", "/login");
    assert_eq!((refusal.status, refusal.header("content-type")), (429, Some("application/problem+json")));
    assert_eq!(
        (refusal.header("x-ratelimit-limit"), number(&refusal, "x-ratelimit-remaining")),
        (Some("5, 5;w=900"), 0)
    );
    assert!((1..=900).contains(&number(&refusal, "retry-after")));
    assert_eq!(number(&refusal, "x-ratelimit-reset"), number(&refusal, "retry-after"));
    assert_eq!(refusal.json()["reason"], "rate_limited");
    assert_eq!(stack.backend.requests(), 5);
    assert_eq!((stack.get("initech", "/orders/7").status, stack.get("hooli", "/login").status), (200, 200));
}

#[test]
fn an_envoy_that_does_not_enforce_keeps_the_backends_content_type_and_body() {
    let not_enforced =
        format!("failure_mode_deny: false\n{:22}filter_enforced: {{default_value: {{numerator: 0}}}}", "");
    let production =
        Production::start(Envoy::example(MAIN_EXAMPLE).replace("failure_mode_deny: false", &not_enforced), RULES);
    let [.., over] = production
        .run_on_time(|run| [(); 3].map(|()| run.get("/orders/1", &[("x-reply-content-type", "text/html")], 1)));
    assert_eq!((over.status, over.header("x-envoy-ratelimited"), &*over.body), (200, Some("true"), "backend\n"));
    assert_eq!(over.headers.get_all("content-type").iter().collect::<Vec<_>>(), ["text/html"]);
}

#[test]
fn hits_addend_works_where_the_descriptors_are_defined() {
    let with_hits = format!("default_value: other\n{:30}hits_addend: {{number: 4}}", "");
    let envoy = Envoy::example(MAIN_EXAMPLE).replace("default_value: other", &with_hits);
    let stack = Stack::start(envoy, Tidegate::with_rules(RULES));
    assert_eq!(["/", "/login"].map(|path| number(&stack.get("acme", path), "x-ratelimit-remaining")), [6, 2]);
}

#[test]
fn the_upstream_gets_the_limit_headers_after_any_that_the_client_sent() {
    let every_value = "left %CEL(request.headers['ratelimit-remaining'])%";
    let envoy = Envoy::example(MAIN_EXAMPLE).replace("%REQ(x-tenant-id)%", every_value);
    let tidegate = Tidegate::with_rules(RULES).env("LIMIT_REQUEST_HEADERS_ENABLED", "true");
    let stack = Stack::start(envoy, tidegate);
    assert_eq!(stack.get("acme", "/").header("ratelimit-remaining"), None);
    stack.envoy.wait_for_log("\"left 9\"");
    stack.envoy.get("/", &[("x-tenant-id", "acme"), ("ratelimit-remaining", "777")]);
    stack.envoy.wait_for_log("\"left 777,8\"");
}

#[test]
fn a_masked_address_matches_a_cidr_rule() {
    let tenant = "request_headers: {header_name: x-tenant-id, descriptor_key: tenant}";
    let envoy = Envoy::example(MAIN_EXAMPLE).replace(tenant, "masked_remote_address: {v4_prefix_mask_len: 24}");
    let rules =
        "{domain: api, descriptors: [{key: masked_remote_address, cidr: 127.0.0.0/8, limits: [{rate: 1/day}]}]}";
    let stack = Stack::start(envoy, Tidegate::with_rules(rules));
    assert_eq!([(); 2].map(|()| stack.get("acme", "/").status), [200, 429]);
}

#[test]
fn requests_without_a_tenant_share_the_anonymous_bucket() {
    let stack = with_test_rules();
    assert_eq!([(); 3].map(|()| stack.envoy.get("/orders/1", &[]).status), [200, 200, 429]);
    assert_eq!(stack.get("anonymous", "/orders/1").status, 429);
}

#[test]
fn every_spelling_of_a_path_is_the_same_route() {
    let stack = with_shipped_rules();
    assert_eq!([(); 6].map(|()| stack.get("initech", "/login?x=1").status), [200, 200, 200, 200, 200, 429]);
    for path in ["/login", "/login/", "//login", "/LOGIN", "/a/../login", "/login;x=1", "/%6cogin", "/a/%2e%2e/login"] {
        assert_eq!(read_status(send_raw(&stack.envoy, path.as_bytes(), b"x-tenant-id: initech")), 429, "{path}");
    }
    assert_eq!(stack.get("initech", "/loginhelp").status, 200);
}

#[test]
fn no_tenant_header_escapes_its_limit() {
    let stack = with_test_rules();
    // Envoy's own limit is 60 KiB for all headers together.
    let long = [b'x'; 60_000];
    let tenants: [&[u8]; 10] = [b"\xff", b"\xfe", b"a\xffb", &long, b"", b"{", b"}", b"{a}", b"a:b", b"a=b"];
    for tenant in tenants {
        let header = [b"x-tenant-id: ", tenant].concat();
        let statuses = [(); 3].map(|()| read_status(send_raw(&stack.envoy, b"/orders/1", &header)));
        assert_eq!(statuses, [200, 200, 429], "{:.20}", tenant.escape_ascii().to_string());
    }
    assert_eq!(stack.envoy.stat("cluster.backend.ratelimit.over_limit"), tenants.len() as u64);
    assert_eq!(stack.envoy.stat("cluster.backend.ratelimit.error"), 0);
}

#[test]
fn a_client_that_waits_retry_after_passes() {
    let stack = with_test_rules();
    let refusal = (0..8).map(|_| stack.get("acme", "/export")).find(|response| response.status == 429).unwrap();
    std::thread::sleep(Duration::from_secs(number(&refusal, "retry-after")));
    assert_eq!(stack.get("acme", "/export").status, 200);
}

#[test]
fn a_request_refused_by_its_route_leaves_the_tenant_bucket_untouched() {
    let stack = with_test_rules();
    assert_eq!([7, 8, 9, 10].map(|id| stack.get("acme", &format!("/orders/{id}")).status), [200, 200, 429, 429]);
    assert_eq!(stack.tidegate.grpc().send(&Call::new("api", "tenant=acme").hits(0)).remaining(), 8);
}

#[test]
fn a_shadow_rule_refuses_nothing_and_shows_in_the_access_log() {
    let stack = with_test_rules();
    for remaining in [9, 8, 7] {
        let response = stack.get("acme", "/");
        assert_eq!((response.status, number(&response, "x-ratelimit-remaining")), (200, remaining));
        assert_eq!(response.header("retry-after"), None);
    }
    let line: Value = serde_json::from_str(&stack.envoy.wait_for_log("\"shadow\":true")).unwrap();
    assert_eq!((&line["status"], &line["x_tenant"], &line["route"]), (&200.into(), &"acme".into(), &"other".into()));
    let age = jiff::Timestamp::now().duration_since(line["start_time"].as_str().unwrap().parse().unwrap());
    assert!((0..600).contains(&age.as_secs()), "{line}");
    assert_eq!(line["tidegate"]["rule_version"], 3);
    assert!(line["tidegate"]["rule_id"].as_str().unwrap().contains("trial"), "{line}");
}
