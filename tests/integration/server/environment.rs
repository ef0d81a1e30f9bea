//! Environments written for envoyproxy/ratelimit, and logs.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::{RULES, service};
use crate::support::{Call, Grpc, RedisServer, Tidegate, TidegateBuilder, http};

fn with(builder: TidegateBuilder, variables: &str) -> TidegateBuilder {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.fold(builder, |builder, (name, value)| builder.env(name, value))
}

#[test]
fn istios_sample_environment_serves_on_both_families_and_logs_no_call() {
    let (root, redis) = (tempfile::tempdir().unwrap(), RedisServer::start());
    std::fs::create_dir_all(root.path().join("ratelimit/config")).unwrap();
    std::fs::write(root.path().join("ratelimit/config/config.yaml"), RULES).unwrap();
    let sample = "LOG_LEVEL=debug REDIS_SOCKET_TYPE=tcp USE_STATSD=false RUNTIME_SUBDIRECTORY=ratelimit
        RUNTIME_WATCH_ROOT=false RUNTIME_IGNOREDOTFILES=true HOST=:: GRPC_HOST=::";
    let builder = with(Tidegate::builder(), sample).env("RUNTIME_ROOT", root.path());
    let server = builder.env("REDIS_URL", redis.address()).start();

    let on_loopback = |listener| {
        let port = server.address(listener).port();
        [SocketAddr::from((Ipv4Addr::LOCALHOST, port)), SocketAddr::from((Ipv6Addr::LOCALHOST, port))]
    };
    // Many containers have no IPv6 address. There, an IPv4 call to the `::` socket is all that can show it dual.
    let families = if std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() { 2 } else { 1 };
    for (grpc, http) in on_loopback("grpc").into_iter().zip(on_loopback("http")).take(families) {
        let call = Call::new("api", "user=secret");
        assert_eq!(Grpc::new(grpc).admitted(&call, 20), usize::from(grpc.is_ipv4()));
        assert_eq!(http::get(&format!("http://{http}/healthcheck")).body, "OK");
    }
    assert_eq!(redis.keys("*secret*").len(), 1);
    assert!(server.json_logs().len() < 20 && !server.logs().contains("secret"), "{}", server.logs());
}

#[test]
fn an_empty_app_directory_means_the_folder_above_it() {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("limits")).unwrap();
    std::fs::write(root.path().join("limits/api.yaml"), RULES).unwrap();
    let builder = with(Tidegate::builder(), "RUNTIME_SUBDIRECTORY=limits RUNTIME_APPDIRECTORY=");
    let server = builder.env("RUNTIME_ROOT", root.path()).start();
    assert_eq!(server.grpc().check("api", "tenant=a").remaining(), 2);
}

#[test]
fn empty_variables_and_kubernetes_service_links_count_as_unset() {
    let noise = "REDIS_URL= REDIS_AUTH= REDIS_POOL_SIZE= BACKEND_TYPE= SHADOW_MODE= THREADS= GRPC_UDS= LOG_LEVEL=
        GRPC_MAX_CONNECTION_AGE= STATSD_HOST= ADMIN_TOKEN= REDIS_PORT=tcp://127.0.0.1:1 REDIS_SERVICE_HOST=127.0.0.1
        REDIS_PORT_6379_TCP_PORT=6379 STATSD_PORT=udp://127.0.0.1:1 MEMCACHE_PORT=tcp://127.0.0.1:1";
    let server = with(service(), noise).start();
    assert!(server.grpc().check("api", "tenant=a").allowed());
    assert!(!server.logs().contains("no effect"), "{}", server.logs());
}

#[test]
fn a_variable_without_effect_gets_one_line_without_its_value() {
    let variables = "BACKEND_TYPE=redis CONFIG_TYPE=FILE LOCAL_CACHE_SIZE_IN_BYTES=1000 MEMCACHE_SRV=hunter2";
    let server = with(service(), variables).start();
    let logs = server.logs();
    let lines: Vec<_> = logs.lines().filter(|line| line.contains("has no effect")).collect();
    assert!(lines.len() == 2 && !logs.contains("hunter2"), "{logs}");
    assert!(lines[0].contains("LOCAL_CACHE_SIZE_IN_BYTES") && lines[1].contains("MEMCACHE_SRV"), "{logs}");
}

#[test]
fn variables_that_ask_for_what_is_missing_stop_the_start_and_are_all_named() {
    let cases = [
        ("BACKEND_TYPE=memcache REDIS_AWS_IAM_REGION=x", &["BACKEND_TYPE", "REDIS_AWS_IAM_REGION"][..]),
        ("REDIS_AWS_IAM_USER_ID=limiter", &["REDIS_AWS_IAM_USER_ID"]),
        ("REDIS_AUTH=hunter2", &["REDIS_URL"]),
        ("REDIS_POOL_SIZE=10", &["REDIS_POOL_SIZE", "REDIS_URL"]),
        ("REDIS_PERSECOND=true REDIS_PERSECOND_URL=127.0.0.1:1", &["REDIS_PERSECOND", "REDIS_URL"]),
    ];
    for (variables, names) in cases {
        let server = with(service(), variables).spawn();
        assert_eq!(server.wait_for_exit().code(), Some(1));
        let logs = server.logs();
        let message = logs.split_once("error: ").unwrap().1;
        assert!(names.iter().all(|name| message.contains(name)) && !logs.contains("hunter2"), "{logs}");
    }
}

#[test]
fn json_logs_have_gos_fields_and_the_listeners_show_at_every_level() {
    let server = service().start();
    let notice = server.json_logs().into_iter().find(|line| line.to_string().contains("embedded store")).unwrap();
    assert_eq!(notice["level"], "warning");
    humantime::parse_rfc3339(notice["@timestamp"].as_str().unwrap()).unwrap();

    let quiet = service().env("LOG_LEVEL", "FATAL").start();
    let messages: Vec<_> = quiet.json_logs().iter().map(|line| line["@message"].clone()).collect();
    assert_eq!(messages, ["listening"; 3]);
}

#[test]
fn text_logs_are_the_default_and_have_no_colour_in_a_file() {
    let server = service().without_env("LOG_FORMAT").spawn();
    let line = server.wait_for_log("listener=\"grpc\"");
    assert!(line.contains("INFO listening") && !server.logs().contains('\x1b'), "{line}");
}
