//! Tests `tidegate bench` against tidegate itself and against another gRPC server.

mod other_server;

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use tonic::Code;
use tonic::transport::Server;

use self::other_server::{OtherServer, Reply};
use crate::support::{Output, Tidegate, cli, free_address};

const FIVE_A_TENANT: &str = "{domain: api, descriptors: [{key: tenant, limits: [{rate: 5/year}]}]}";

/// Runs the command with a timeout that a busy machine can meet.
fn bench(address: impl ToString, args: &str) -> Output {
    let address = address.to_string();
    cli(&Vec::from_iter(["bench", &address, "--timeout", "60s"].into_iter().chain(args.split_whitespace())))
}

#[track_caller]
fn result(address: impl ToString, args: &str) -> Value {
    let output = bench(address, &format!("{args} --json"));
    assert_eq!(output.code, Some(0), "{output:?}");
    output.json()
}

fn counts(result: &Value) -> [u64; 4] {
    ["calls", "allowed", "refused", "errors"].map(|name| result[name].as_u64().unwrap())
}

#[test]
fn counts_agree_with_the_service_on_every_front_end() {
    for (api, listener) in [("grpc", "grpc"), ("check", "http"), ("json", "http")] {
        let server = Tidegate::with_rules(FIVE_A_TENANT).start();
        let args = format!("--api {api} --calls 300 --tenants 20 --distribution sequential --in-flight 16");
        assert_eq!(counts(&result(server.address(listener), &args)), [300, 100, 200, 0], "{api}");
        assert_eq!(server.metric("tidegate_requests_total", &[]), Some(300.0), "{api}");
    }
}

#[test]
fn a_timed_run_shows_progress_and_a_table() {
    let server = Tidegate::with_rules(FIVE_A_TENANT).start();
    let output = bench(server.address("grpc"), "--duration 1500ms --distribution hot --in-flight 1");
    assert_eq!(output.code, Some(0), "{output:?}");
    let cell = |name: &str| {
        let rest = output.stdout.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        rest.split_whitespace().next().unwrap().parse::<f64>().unwrap()
    };
    assert_eq!(Some(cell("calls")), server.metric("tidegate_requests_total", &[]));
    assert_eq!((cell("allowed"), cell("refused")), (5.0, cell("calls") - 5.0));
    assert!(cell("throughput") > 0.0 && cell("latency p50") <= cell("latency max"), "{output:?}");
    assert!(output.stderr.contains("calls/s") && !output.stderr.contains("warning"), "{output:?}");
}

#[test]
fn calls_that_match_no_rule_get_a_warning() {
    let server = Tidegate::with_rules(FIVE_A_TENANT).start();
    for mistake in ["--domain misspelt", "--descriptor user={tenant}"] {
        let output = bench(server.address("grpc"), &format!("--calls 3 {mistake}"));
        assert!(output.stderr.contains("named no limit"), "{output:?}");
    }
}

#[test]
fn a_unix_socket_is_an_address() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("grpc.sock");
    let server = Tidegate::with_rules(FIVE_A_TENANT).env("GRPC_UDS", &socket).spawn();
    server.address("admin");
    crate::support::eventually("the socket exists", || socket.exists());
    let result = result(format!("unix:{}", socket.display()), "--calls 8 --distribution hot");
    assert_eq!(counts(&result), [8, 5, 3, 0]);
}

#[test]
fn a_closed_loop_keeps_to_its_calls_in_flight() {
    let server = OtherServer::start(Server::builder(), |_| Reply::AllowAfter(Duration::from_millis(5)));
    assert_eq!(counts(&result(server.address, "--calls 100 --in-flight 7 --connections 3")), [100, 100, 0, 0]);
    assert!((2..=7).contains(&server.most_at_once()), "{} at once", server.most_at_once());
}

#[test]
fn an_open_loop_counts_latency_from_the_planned_time() {
    // The last of 20 calls is planned at 95 ms, and cannot be answered before 20 × 50 ms.
    let server = OtherServer::start(Server::builder(), |_| Reply::AllowAfter(Duration::from_millis(50)));
    let result = result(server.address, "--rate 200 --duration 100ms --in-flight 1");
    assert_eq!(counts(&result), [20, 20, 0, 0]);
    assert!(result["latency_us"]["max"].as_u64().unwrap() >= 900_000, "{result}");
}

#[test]
fn an_open_loop_past_capacity_still_waits_for_the_calls_that_it_sent() {
    // One at a time: the eighth call would go 3.5 s late, which is past the timeout plus its 2 s of grace.
    let server = OtherServer::start(Server::builder(), |_| Reply::AllowAfter(Duration::from_millis(500)));
    let args = format!("bench {} --rate 1000 --calls 20 --in-flight 1 --timeout 1s --json", server.address);
    let result = cli(&Vec::from_iter(args.split(' '))).json();
    let sent = server.requests().len();
    assert!((1..8).contains(&sent), "{result}");
    assert_eq!(result["errors_by_cause"]["no room to send"], 20 - sent, "{result}");
    assert_eq!((&result["calls"], &result["errors_by_cause"]["no answer"]), (&json!(20), &Value::Null));
}

#[test]
fn an_open_loop_sends_no_call_early() {
    let server = OtherServer::start(Server::builder(), |_| Reply::Allow);
    let result = result(server.address, "--rate 100 --calls 51");
    assert!(result["seconds"].as_f64().unwrap() >= 0.5, "{result}");
}

#[test]
fn tenants_follow_the_distribution() {
    let calls_by_tenant = |distribution: &str| {
        let server = OtherServer::start(Server::builder(), |_| Reply::Allow);
        result(server.address, &format!("--calls 2000 --tenants 10 --distribution {distribution}"));
        let mut calls = HashMap::<String, u32>::new();
        for request in server.requests() {
            *calls.entry(request.descriptors[0].entries[0].value.clone()).or_default() += 1;
        }
        Vec::from_iter((0..10).map(|tenant| calls.get(&format!("tenant-{tenant}")).copied().unwrap_or(0)))
    };
    assert_eq!(calls_by_tenant("hot"), [2000, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(calls_by_tenant("sequential"), [200; 10]);
    let (uniform, zipf) = (calls_by_tenant("uniform"), calls_by_tenant("zipf"));
    assert!(uniform.iter().all(|calls| (150..250).contains(calls)), "{uniform:?}");
    // The first ten terms of the harmonic series add up to 2.93, so the first tenant gets 683 calls.
    assert!(zipf.iter().zip(1..).all(|(calls, rank)| (500..900).contains(&(calls * rank))), "{zipf:?}");
}

#[test]
fn large_messages_pass_through_small_windows_and_few_streams() {
    let tight = Server::builder().initial_stream_window_size(1000).max_concurrent_streams(2);
    let server = OtherServer::start(tight, |_| Reply::RefuseWithBody(100_000));
    let args = "--calls 12 --connections 1 --value-size 100000 --descriptor a={tenant},b=fixed --descriptor c={route}";
    assert_eq!(counts(&result(server.address, args)), [12, 0, 12, 0]);
    assert!(server.most_at_once() <= 2);
    for request in server.requests() {
        let entries = request.descriptors.iter().flat_map(|descriptor| &descriptor.entries);
        let sizes = Vec::from_iter(entries.map(|entry| (entry.key.as_str(), entry.value.len())));
        assert_eq!(sizes, [("a", 100_000), ("b", 5), ("c", 100_000)]);
    }
}

#[test]
fn connections_that_the_server_retires_lose_no_call() {
    let ageing = Server::builder().max_connection_age(Duration::from_millis(300));
    let server = OtherServer::start(ageing, |_| Reply::Allow);
    assert_eq!(counts(&result(server.address, "--rate 500 --duration 1s --connections 1")), [500, 500, 0, 0]);
    assert_eq!(server.requests().len(), 500);
    assert!(server.connections() > 1);
}

#[test]
fn every_error_status_is_counted_under_its_name() {
    let reply = |call: usize| match call % 17 {
        0 => Reply::Allow,
        code => Reply::Fail(Code::from(code as i32)),
    };
    let output = bench(OtherServer::start(Server::builder(), reply).address, "--calls 170 --json");
    assert_eq!((output.code, counts(&output.json())), (Some(1), [170, 10, 0, 160]));
    let expected = Value::from_iter((1..17).map(|code| (format!("gRPC status {:?}", Code::from(code)), 10)));
    assert_eq!(output.json()["errors_by_cause"], expected);
}

#[test]
fn an_http_status_that_is_no_decision_is_an_error() {
    let server = Tidegate::with_rules(FIVE_A_TENANT).start();
    let output = bench(server.address("http"), "--api get --calls 10 --json");
    assert_eq!((output.code, &output.json()["errors_by_cause"]), (Some(1), &json!({"HTTP status 404": 10})));
}

#[test]
fn a_server_that_never_answers_does_not_hold_the_run() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let args = ["--api", "check", "--rate", "1000", "--calls", "5", "--connections", "2", "--timeout", "1ms", "--json"];
    let output = cli(&[&["bench", &address], &args[..]].concat());
    assert_eq!((output.code, counts(&output.json())), (Some(1), [5, 0, 0, 5]));
}

#[test]
fn a_wrong_address_is_named() {
    let server = Tidegate::with_rules(FIVE_A_TENANT).start();
    let (closed, http) = (free_address().to_string(), server.address("http").to_string());
    let cases = [
        (closed.as_str(), format!("cannot connect to {closed}")),
        (http.as_str(), format!("{http} does not answer as a plaintext gRPC server")),
        ("127.0.0.1", "write it as host:port".into()),
    ];
    for (address, message) in cases {
        let output = bench(address, "--calls 1");
        assert!(output.code != Some(0) && output.stdout.is_empty() && output.stderr.contains(&message), "{output:?}");
    }
}
