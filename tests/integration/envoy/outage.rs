//! What clients see while tidegate restarts or is gone.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::*;
use crate::support::{Call, Signal, TcpProxy};

/// Restarts two replicas in turn, under traffic on the route that fails closed.
fn restart_in_turn(stop: Signal) {
    const BURST: usize = 1_000_000;
    let rules = format!("{{domain: api, descriptors: [{{key: tenant, limits: [{{rate: 1/day, burst: {BURST}}}]}}]}}");
    let (redis, backend) = (RedisServer::start(), Backend::start());
    let builders = [(); 2].map(|()| on_redis(Tidegate::with_rules(&rules), &redis).fixed_ports());
    let mut replicas = builders.each_ref().map(TidegateBuilder::start);
    let addresses = replicas.each_ref().map(|replica| replica.address("grpc"));
    let envoy =
        Envoy::example(MAIN_EXAMPLE).cluster("tidegate", &addresses).cluster("backend", &[backend.address()]).start();

    let (done, deadline) = (AtomicBool::new(false), Instant::now() + 2 * PATIENCE);
    let client = || {
        while !done.load(Ordering::Relaxed) && Instant::now() < deadline {
            let response = envoy.get("/login", &[("x-tenant-id", "acme")]);
            assert_eq!(response.status, 200, "{response:?}");
            thread::sleep(Duration::from_millis(5));
        }
    };
    let serve_more = || {
        let before = backend.requests();
        eventually("traffic flows", || backend.requests() >= before + 50);
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(client);
        }
        for (replica, builder) in replicas.iter_mut().zip(&builders) {
            serve_more();
            replica.signal(stop);
            assert!(replica.wait_for_exit().success());
            serve_more();
            eventually("Envoy sees the replica go", || envoy.stat("cluster.tidegate.membership_healthy") == 1);
            *replica = builder.start();
            eventually("Envoy sees its successor", || envoy.stat("cluster.tidegate.membership_healthy") == 2);
        }
        serve_more();
        done.store(true, Ordering::Relaxed);
    });
    let left = replicas[0].grpc().send(&Call::new("api", "tenant=acme").hits(0)).remaining();
    assert_eq!(BURST - left as usize, backend.requests(), "each request is charged once");
}

#[test]
fn a_rolling_restart_fails_no_request() {
    restart_in_turn(Signal::TERM);
}

/// SIGINT skips the delay, so the replica is gone before a health check notices.
#[test]
fn a_rolling_restart_with_no_delay_fails_no_request() {
    restart_in_turn(Signal::INT);
}

#[test]
fn a_slow_answer_is_waited_for_until_the_filters_timeout() {
    let (tidegate, backend) = (shipped_rules().start(), Backend::start());
    let link = TcpProxy::start(tidegate.address("grpc").port());
    let envoy = Envoy::example(MAIN_EXAMPLE).cluster("tidegate", &[link.address().parse().unwrap()]);
    let envoy = envoy.cluster("backend", &[backend.address()]).start();
    link.delay(Duration::from_millis(200));
    assert_eq!(number(&envoy.get("/login", &[]), "x-ratelimit-remaining"), 4);
}

#[test]
fn without_tidegate_ordinary_routes_stay_open_up_to_the_emergency_cap_and_login_fails_closed() {
    let small_cap = "{max_tokens: 10, tokens_per_fill: 1, fill_interval: 3600s}";
    let envoy = Envoy::example(MAIN_EXAMPLE)
        .replace("{max_tokens: 20000, tokens_per_fill: 20000, fill_interval: 1s}", small_cap);
    let stack = Stack::start(envoy.expect_failed_calls(), shipped_rules());
    let logins = [(); 20].map(|()| stack.get("initech", "/login").status);
    assert_eq!(logins.iter().filter(|&&status| status == 200).count(), 5);

    stack.tidegate.signal(Signal::KILL);
    stack.tidegate.wait_for_exit();
    assert_eq!(stack.get("hooli", "/login").status, 503);
    let orders = [(); 7].map(|()| stack.get("hooli", "/orders/7").status);
    assert_eq!(orders, [200, 200, 200, 200, 200, 429, 429], "refusals used none of the cap");
    assert_eq!(stack.backend.requests(), 10);
}
