//! `examples/monitoring/` and the list of metrics in the docs, against promtool and a real Prometheus.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use regex::Regex;
use serde_json::{Value, json};

use super::{RULES, scrape};
use crate::support::{Process, RedisServer, Tidegate, eventually, free_address, http, repo_path};

const LEASED_RULES: &str = "
  - {key: hot, limits: [{rate: 100000/s, lease: true}]}
  - {key: everywhere, limits: [{rate: 100000/s, scope: global}]}
  - {key: user, detailed_metric: true, rate_limit: {unit: year, requests_per_unit: 1}}
";

fn read(path: &str) -> String {
    fs::read_to_string(repo_path(path)).unwrap()
}

fn promtool(args: &[&str], input: Stdio) {
    let mut command = Command::new("promtool");
    let output = command.args(args).current_dir(repo_path("examples/monitoring")).stdin(input).output();
    let output = output.expect("promtool on PATH");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}

fn queries(dashboard: &Value) -> Vec<String> {
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let fill =
        |query: &str| query.replace("$job", "tidegate").replace("$domain", "api").replace("$__rate_interval", "1m");
    targets.map(|target| fill(target["expr"].as_str().unwrap())).collect()
}

#[test]
fn every_alert_has_a_unit_test_and_passes_it() {
    promtool(&["check", "rules", "alerts.yaml"], Stdio::null());
    promtool(&["test", "rules", "alerts-test.yaml"], Stdio::null());
    let tests = read("examples/monitoring/alerts-test.yaml");
    for alert in read("examples/monitoring/alerts.yaml").lines().filter_map(|line| line.split_once("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {}\n", alert.1)), "{} never fires in a test", alert.1);
    }
}

#[test]
fn prometheus_has_data_for_every_dashboard_query() {
    let (redis, mut global) = (RedisServer::start(), RedisServer::start());
    let server = Tidegate::with_rules(&format!("{RULES}{LEASED_RULES}"))
        .env("REDIS_URL", redis.url())
        .env("GLOBAL_REDIS_URL", global.url())
        .env("REGION", "eu")
        .start();

    let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
    let config = json!({
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "tidegate", "static_configs": [{"targets": [server.address("http")]}]}],
    });
    fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let flags =
        ["--config.file=prometheus.yml", "--storage.tsdb.path=data", &format!("--web.listen-address={address}")];
    let prometheus = Process::spawn(Command::new("prometheus").args(flags).current_dir(&folder));
    prometheus
        .wait_until_ready(|| http::try_get(&format!("http://{address}/-/ready")).ok().filter(|it| it.status == 200));
    let has_data = |query: &str| {
        let url = url::Url::parse_with_params(&format!("http://{address}/api/v1/query"), [("query", query)]).unwrap();
        let answer = http::get(url.as_str()).json();
        assert_eq!(answer["status"], "success", "{query}: {answer}");
        answer["data"]["result"].as_array().unwrap().iter().any(|series| series["value"][1] != "NaN")
    };

    let (client, mut round) = (server.grpc(), 0);
    let mut send_traffic = || {
        round += 1;
        let fresh = format!("trial={round}");
        for descriptor in ["tenant=a", &fresh, &fresh, "hot=a", "user=a", "other=a", &format!("everywhere={round}")] {
            client.check("api", descriptor);
        }
    };
    eventually("Prometheus has seen a lease renewed", || {
        send_traffic();
        has_data("rate(tidegate_lease_renewal_duration_seconds_count[1m]) > 0")
    });
    global.kill();
    let dashboard = serde_json::from_str(&read("examples/monitoring/dashboard.json")).unwrap();
    let queries = queries(&dashboard);
    assert!(queries.len() > 20);
    for query in queries {
        eventually(&format!("there is data for {query}"), || {
            has_data(&query) || {
                send_traffic();
                false
            }
        });
    }

    let (text, file) = (scrape(&server), folder.path().join("scrape"));
    fs::write(&file, &text).unwrap();
    promtool(&["check", "metrics"], File::open(file).unwrap().into());
    for name in Regex::new(r"tidegate_\w+").unwrap().find_iter(&read("examples/monitoring/alerts.yaml")) {
        assert!(
            text.contains(&format!("\n{}", name.as_str())),
            "an alert reads {}, which is not served",
            name.as_str()
        );
    }
    let docs = read("docs/telemetry.md");
    for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(docs.contains(&format!("`{}`", name.replace("_global_redis", "_redis"))), "{name} is not in the docs");
    }
}
