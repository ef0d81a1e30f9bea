//! envoyproxy/ratelimit's stats, in Prometheus, statsd and DogStatsD.

use std::io::Read;
use std::net::{TcpListener, UdpSocket};

use super::scrape;
use crate::support::{
    Call, PATIENCE, Signal, Tidegate, TidegateBuilder, eventually, eventually_some, free_address, http, metric,
};

const RULES: &str = "
domain: mongo
descriptors:
  - {key: database, value: users, rate_limit: {unit: year, requests_per_unit: 10}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}
  - {key: remote_address, detailed_metric: true, rate_limit: {unit: year, requests_per_unit: 10}}
  - key: a
    descriptors:
      - key: b
        descriptors:
          - {key: c, rate_limit: {unit: year, requests_per_unit: 100}}
          - {key: d, rate_limit: {unit: year, requests_per_unit: 100}}
";
const USERS: &str = "ratelimit.service.rate_limit.mongo.database_users";

fn with_prometheus() -> TidegateBuilder {
    Tidegate::with_rules(RULES).env("USE_PROMETHEUS", "true").env("PROMETHEUS_ADDR", "127.0.0.1:0")
}

fn with_statsd(port: u16) -> TidegateBuilder {
    Tidegate::with_rules(RULES)
        .env("STATSD_HOST", "127.0.0.1")
        .env("STATSD_PORT", port.to_string())
        .env("STATS_FLUSH_INTERVAL", "100ms")
        .env("SHUTDOWN_DELAY", "0s")
}

/// The sum of a statsd counter's lines that end in `suffix`.
fn counted(lines: &str, name: &str, suffix: &str) -> u64 {
    let count = |line: &str| line.strip_prefix(name)?.strip_prefix(':')?.strip_suffix(suffix)?.parse::<u64>().ok();
    lines.lines().filter_map(count).sum()
}

fn read_flush(listener: &TcpListener) -> Option<String> {
    listener.set_nonblocking(true).unwrap();
    let (mut stream, _) = listener.accept().ok()?;
    let mut text = String::new();
    stream.set_nonblocking(false).unwrap();
    stream.read_to_string(&mut text).unwrap();
    Some(text)
}

#[test]
fn prometheus_gets_the_default_mappers_names_on_the_go_address() {
    let server = with_prometheus().env("PROMETHEUS_PATH", "/stats").start();
    let client = server.grpc();
    client.admitted(&Call::new("mongo", "database=users").request_hits(3), 5);
    client.admitted(&Call::new("mongo", "trial=a"), 3);
    client.check("mongo", "remote_address=10.0.0.1");
    client.send(&Call::new("mongo", "database=users").refund(4));
    client.check("mongo", "a=1, b=2, c=3");
    client.check("mongo", "a=1, b=2, d=3");
    client.try_send(&Call::new("", "a=1")).unwrap_err();

    let text = http::get(&format!("http://{}/stats", server.address("prometheus"))).body;
    for line in [
        r#"rate_limit_total_hits{domain="mongo",key1="database_users"} 15"#,
        r#"rate_limit_within_limit{domain="mongo",key1="database_users"} 9"#,
        r#"rate_limit_near_limit{domain="mongo",key1="database_users"} 2"#,
        r#"rate_limit_over_limit{domain="mongo",key1="database_users"} 5"#,
        r#"rate_limit_total_negative_hits{domain="mongo",key1="database_users"} 4"#,
        r#"rate_limit_over_limit{domain="mongo",key1="trial"} 2"#,
        r#"rate_limit_shadow_mode{domain="mongo",key1="trial"} 2"#,
        r#"rate_limit_total_hits{domain="mongo",key1="remote_address_10_0_0_1"} 1"#,
        r#"rate_limit_total_hits{domain="mongo",key1="a",key2="b"} 2"#,
        r#"should_rate_limit_error{err_type="service_error"} 1"#,
        r#"total_requests{grpc_method="ShouldRateLimit"} 13"#,
        r#"response_time_seconds_count{grpc_method="ShouldRateLimit"} 12"#,
        "config_load_success 1",
    ] {
        assert!(text.contains(&format!("\nratelimit_service_{line}\n")), "no {line} in {text}");
    }
    assert!(!text.contains("config_load_error") && !text.contains(r#"key1="remote_address""#), "{text}");
}

#[test]
fn response_time_can_be_in_milliseconds() {
    let server = with_prometheus().env("PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS", "true").start();
    server.grpc().check("mongo", "database=users");
    let text = scrape(&server);
    let sum = |name| metric(&text, name, &[]).unwrap();
    let seconds = sum("tidegate_decision_duration_seconds_sum");
    assert_eq!(sum("ratelimit_service_response_time_seconds_sum"), seconds * 1000.0);
    assert!(metric(&text, "ratelimit_service_response_time_seconds_bucket", &[("le", "20")]).is_some());
}

#[test]
fn a_mapper_file_sets_the_unit_of_the_response_time_and_the_rest_is_logged() {
    let time = "{match: 'ratelimit_server.*.response_time', name: ratelimit_service_response_time_seconds";
    let hits = "{match: 'ratelimit.service.rate_limit.*.*.total_hits', name: ratelimit_service_rate_limit_total_hits";
    for (mappings, units, warning) in [
        // The shape of Envoy Gateway's file.
        (format!("[{hits}, labels: {{domain: $1}}}}, {time}, timer_type: histogram}}]"), 1000.0, None),
        (format!("[{time}, scale: 0.001}}, {hits}, labels: {{team: $1}}}}]"), 1.0, Some("have no effect")),
        ("[".into(), 1.0, Some("cannot read PROMETHEUS_MAPPER_YAML")),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("\u{feff}mappings: {mappings}\r\n")).unwrap();
        let server = with_prometheus().env("PROMETHEUS_MAPPER_YAML", file.path()).start();
        server.grpc().check("mongo", "database=users");
        let text = scrape(&server);
        let sum = |name| metric(&text, name, &[]).unwrap();
        let seconds = sum("tidegate_decision_duration_seconds_sum");
        assert_eq!(sum("ratelimit_service_response_time_seconds_sum"), seconds * units);
        let logs = server.logs();
        assert!(warning.map_or(!logs.contains("MAPPER"), |warning| logs.contains(warning)), "{logs}");
    }
}

#[test]
fn a_series_that_two_rules_feed_does_not_fall_when_one_goes() {
    let server = with_prometheus().start();
    let client = server.grpc();
    let hits = || server.metric("ratelimit_service_rate_limit_total_hits", &[("key2", "b")]);
    client.admitted(&Call::new("mongo", "a=1, b=2, c=3"), 2);
    client.admitted(&Call::new("mongo", "a=1, b=2, d=3"), 5);
    assert_eq!(hits(), Some(7.0));

    server.write_rules(&RULES.replace("key: d,", "key: e,"));
    eventually("the reload", || server.metric("ratelimit_service_config_load_success", &[]) == Some(2.0));
    client.check("mongo", "a=1, b=2, c=3");
    assert_eq!(hits(), Some(8.0));
}

#[test]
fn global_shadow_mode_is_not_a_rules_shadow_mode() {
    let server = with_prometheus().env("SHADOW_MODE", "true").start();
    assert_eq!(server.grpc().admitted(&Call::new("mongo", "database=users"), 13), 13);
    let text = scrape(&server);
    assert_eq!(metric(&text, "ratelimit_service_global_shadow_mode", &[]), Some(3.0));
    assert_eq!(metric(&text, "ratelimit_service_rate_limit_over_limit", &[]), Some(3.0));
    assert_eq!(metric(&text, "ratelimit_service_rate_limit_shadow_mode", &[]), None);
}

#[test]
fn statsd_gets_each_hit_once_even_if_it_starts_late() {
    let address = free_address();
    let server = with_statsd(address.port()).env("EXTRA_TAGS", "zone:eu.1,env:prod").start();
    let client = server.grpc();
    client.admitted(&Call::new("mongo", "database=users"), 7);
    server.wait_for_log("cannot send stats to statsd");

    let statsd = TcpListener::bind(address).unwrap();
    let mut lines = eventually_some("a flush arrives", || read_flush(&statsd));
    client.admitted(&Call::new("mongo", "database=users"), 5);
    client.send(&Call::new("mongo", "").entry("remote_address", "::1|c\nforged"));
    let total = |lines: &str, name: &str| counted(lines, &format!("{name}.__env=prod.__zone=eu_1"), "|c");
    // A timing's sample rate says how many calls it stands for.
    let timed = |lines: &str| -> f64 {
        lines
            .lines()
            .filter_map(|line| line.split_once("|ms|@"))
            .map(|(_, rate)| 1.0 / rate.parse::<f64>().unwrap())
            .sum()
    };
    let odd_value = "ratelimit.service.rate_limit.mongo.remote_address___1_c_forged.total_hits";
    eventually("everything arrives", || {
        lines.extend(read_flush(&statsd));
        total(&lines, odd_value) == 1 && total(&lines, "ratelimit_server.ShouldRateLimit.total_requests") == 13
    });
    (0..2).for_each(|_| lines += &eventually_some("another flush arrives", || read_flush(&statsd)));

    let stats = ["total_hits", "within_limit", "near_limit", "over_limit"];
    assert_eq!(stats.map(|stat| total(&lines, &format!("{USERS}.{stat}"))), [12, 10, 2, 2], "{lines}");
    assert_eq!(timed(&lines).round(), 13.0, "{lines}");
    assert_eq!(server.logs().matches("cannot send").count(), 1);
}

#[test]
fn the_last_stats_are_sent_at_shutdown_unless_statsd_is_off() {
    for (use_statsd, expected) in [("true", Some(1)), ("false", None)] {
        let statsd = TcpListener::bind("127.0.0.1:0").unwrap();
        let builder = with_statsd(statsd.local_addr().unwrap().port());
        let server = builder.env("USE_STATSD", use_statsd).env("STATS_FLUSH_INTERVAL", "1h").start();
        server.grpc().check("mongo", "database=users");
        server.signal(Signal::TERM);
        assert!(server.wait_for_exit().success());
        assert_eq!(read_flush(&statsd).map(|lines| counted(&lines, &format!("{USERS}.total_hits"), "|c")), expected);
    }
}

/// Reads datagrams until a counter's lines that end in `suffix` add up to `total`.
fn receive_until(agent: &UdpSocket, name: &str, suffix: &str, total: u64) -> String {
    agent.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut lines, mut datagram) = (String::new(), [0; 2048]);
    while counted(&lines, name, suffix) != total {
        let length = agent.recv(&mut datagram).unwrap_or_else(|error| panic!("{error} after {lines}"));
        lines += str::from_utf8(&datagram[..length]).unwrap();
    }
    lines
}

#[test]
fn plain_statsd_can_get_datagrams_which_have_no_datadog_tags() {
    let agent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let builder = with_statsd(agent.local_addr().unwrap().port());
    let server = builder.env("STATSD_PROTOCOL", "udp").env("DD_ENV", "prod").start();
    server.grpc().admitted(&Call::new("mongo", "database=users"), 4);
    assert!(!receive_until(&agent, &format!("{USERS}.total_hits"), "|c", 4).contains("prod"));
}

#[test]
fn dogstatsd_gets_tags_from_mogrifiers_and_from_datadogs_variables() {
    let agent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let server = with_statsd(agent.local_addr().unwrap().port())
        .env("USE_DOG_STATSD", "true")
        .env("EXTRA_TAGS", "zone:eu")
        .env("DD_ENTITY_ID", "pod")
        .env("DD_ENV", "prod")
        .env("DD_SERVICE", "limits")
        .env("DD_VERSION", "1|2")
        .env("USE_DOG_STATSD_MOGRIFIERS", "HITS")
        .env("DOG_STATSD_MOGRIFIER_HITS_PATTERN", r"^ratelimit\.service\.rate_limit\.([^.]+)\.(.*)\.([^.]+)$")
        .env("DOG_STATSD_MOGRIFIER_HITS_NAME", "limits.$3_sum")
        .env("DOG_STATSD_MOGRIFIER_HITS_TAGS", "domain:$1,descriptor:$2")
        .start();
    server.grpc().admitted(&Call::new("mongo", "database=users"), 4);

    let tags = "|c|#dd.internal.entity_id:pod,env:prod,service:limits,version:1_2,zone:eu";
    let lines =
        receive_until(&agent, "limits.total_hits_sum", &format!("{tags},descriptor:database_users,domain:mongo"), 4);
    assert_eq!(counted(&lines, "ratelimit.service.config_load_success", tags), 1);
}
