//! `examples/envoy/concurrency/`: three requests of a tenant in flight.

use std::time::{Duration, Instant};

use super::production::Production;
use super::*;
use crate::support::TcpProxy;

/// Starts requests that the backend holds. All ask for one slot id, which must not matter.
fn hold<const N: usize>(envoy: &Envoy, backend: &Backend) -> [TcpStream; N] {
    let headers = b"x-tenant-id: acme\r\nx-hold: 1\r\nx-slot-id: mine\r\nx-request-id: mine";
    let requests = [(); N].map(|()| send_raw(envoy, b"/", headers));
    eventually("the backend holds the requests", || backend.held() == N);
    requests
}

#[test]
fn slow_requests_fill_the_slots_and_free_them_when_they_end() {
    let stack = Stack::example("concurrency");
    let held = hold::<3>(&stack.envoy, &stack.backend);
    for refused in 1..=2 {
        let refusal = stack.envoy.get("/", &[("x-tenant-id", "acme"), ("x-slot-id", "mine"), ("x-request-id", "mine")]);
        assert_eq!((refusal.status, &refusal.json()["name"]), (429, &"in-flight".into()));
        stack.await_calls(3 + 2 * refused);
    }
    assert_eq!(stack.get("globex", "/").status, 200);

    stack.backend.release();
    assert_eq!(held.map(read_status), [200; 3]);
    stack.await_calls(12);
    assert_eq!(number(&stack.get("acme", "/"), "x-ratelimit-remaining"), 2);
}

#[test]
fn a_refusal_says_to_retry_in_a_second_and_not_at_the_slots_timeout() {
    let production = Production::start(Envoy::example("envoy/concurrency/envoy.yaml"), &example_rules("concurrency"));
    let (refusal, retry) = production.run_on_time(|run| {
        let headers = format!("x-tenant-id: {}\r\nx-hold: 1", run.tenant);
        let held = [(); 3].map(|()| run.with_calls(1, || send_raw(&production.envoy, b"/", headers.as_bytes())));
        let refusal = run.get("/", &[], 2);
        run.with_calls(3, || drop(held));
        (refusal, run.get("/", &[], 2))
    });
    assert_eq!((refusal.status, number(&refusal, "retry-after"), number(&refusal, "x-ratelimit-reset")), (429, 1, 1));
    assert_eq!(refusal.header("content-type"), Some("application/problem+json"));
    assert_eq!(retry.status, 200);
}

#[test]
fn a_client_that_leaves_frees_its_slot() {
    let stack = Stack::example("concurrency");
    drop(hold::<3>(&stack.envoy, &stack.backend));
    stack.await_calls(6);
    assert_eq!(number(&stack.get("acme", "/"), "x-ratelimit-remaining"), 2);
}

#[test]
fn releases_do_not_move_the_tenants_rate_limit() {
    let rules = example_rules("concurrency").replace("1000/hour", "4/day");
    let stack = Stack::start(Envoy::example("envoy/concurrency/envoy.yaml"), Tidegate::with_rules(&rules));
    let get_and_release = |request: u64| {
        let status = stack.get("acme", "/").status;
        stack.await_calls(2 * request);
        status
    };
    assert_eq!([1, 2, 3, 4, 5, 6].map(get_and_release), [200, 200, 200, 200, 429, 429]);
}

#[test]
fn slots_leaked_by_disconnects_heal_under_continuous_traffic() {
    let (redis, backend) = (RedisServer::start(), Backend::start());
    let rules = example_rules("concurrency").replace("timeout: 60s", "timeout: 3s");
    let tidegate = on_redis(Tidegate::with_rules(&rules), &redis).start();
    let link = TcpProxy::start(tidegate.address("grpc").port());
    let envoy = Envoy::example("envoy/concurrency/envoy.yaml").cluster("tidegate", &[link.address().parse().unwrap()]);
    let envoy = envoy.cluster("backend", &[backend.address()]).start();

    let taken = Instant::now();
    let held = hold::<2>(&envoy, &backend);
    link.cut();
    drop(held);
    eventually("both releases are lost", || envoy.stat("cluster.tidegate.upstream_rq_503") == 2);
    link.heal();

    // These take and free the third slot, so the bucket's key never falls idle.
    eventually("the slots heal", || {
        envoy.get("/", &[("x-tenant-id", "acme")]).header("x-ratelimit-remaining") == Some("2")
    });
    assert!(taken.elapsed() >= Duration::from_secs(3), "the slots were freed, not leaked");
}
