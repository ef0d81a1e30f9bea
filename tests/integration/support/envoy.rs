//! A real Envoy, with a configuration moved onto loopback.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Deref;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Process, free_address, http, repo_path};

const RATE_LIMIT_FILTER: &str = "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit";
const LONG_TIMEOUT: &str = "20s";

pub struct EnvoyBuilder {
    config: String,
    clusters: BTreeMap<String, Vec<SocketAddr>>,
    keeps_filter_timeouts: bool,
    expects_failed_calls: bool,
}

impl EnvoyBuilder {
    /// Gives a cluster its endpoints. Every cluster that is not on 127.0.0.1 already needs this.
    pub fn cluster(mut self, name: &str, endpoints: &[SocketAddr]) -> Self {
        self.clusters.insert(name.to_owned(), endpoints.to_vec());
        self
    }

    /// Edits the configuration's text.
    #[track_caller]
    pub fn replace(mut self, from: &str, to: &str) -> Self {
        assert!(self.config.contains(from), "the configuration has no {from:?}");
        self.config = self.config.replace(from, to);
        self
    }

    /// Leaves the rate limit filters' timeouts as the configuration has them. A busy machine will miss some.
    pub fn keep_filter_timeouts(self) -> Self {
        Self { keeps_filter_timeouts: true, ..self.expect_failed_calls() }
    }

    /// Without this, a test fails if Envoy has counted a failed rate limit call by the time it is dropped.
    pub fn expect_failed_calls(self) -> Self {
        Self { expects_failed_calls: true, ..self }
    }

    /// Moves the listeners and the admin port to free ports, lengthens the timeouts that a busy machine
    /// would miss, and waits until Envoy serves.
    pub fn start(&self) -> Envoy {
        let mut config: Value = serde_yaml::from_str(&self.config).unwrap();
        let admin = free_address();
        config["admin"] = json!({"address": socket_address(admin)});
        let resources = &mut config["static_resources"];
        let listeners = items(&mut resources["listeners"]).map(move_listener).collect();
        items(&mut resources["clusters"]).for_each(|cluster| self.move_cluster(cluster));
        if !self.keeps_filter_timeouts {
            lengthen_rate_limit_timeouts(&mut config);
        }

        let file = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        let flags =
            ["--concurrency", "1", "--disable-hot-restart", "--log-level", "warn", "--file-flush-interval-msec", "50"];
        let process = Process::spawn(Command::new("envoy").args(flags).arg("--config-path").arg(file.path()));
        process.wait_until_ready(|| {
            http::try_get(&format!("http://{admin}/ready")).ok().filter(|ready| ready.status == 200)
        });
        Envoy { process, listeners, admin, expects_failed_calls: self.expects_failed_calls, _config: file }
    }

    fn move_cluster(&self, cluster: &mut Value) {
        let name = cluster["name"].as_str().unwrap().to_owned();
        if let Some(addresses) = self.clusters.get(&name) {
            let endpoints: Value =
                addresses.iter().map(|&at| json!({"endpoint": {"address": socket_address(at)}})).collect();
            cluster["type"] = json!("STATIC");
            cluster["load_assignment"] = json!({"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]});
        }
        for endpoint in
            items(&mut cluster["load_assignment"]["endpoints"]).flat_map(|group| items(&mut group["lb_endpoints"]))
        {
            let host = &endpoint["endpoint"]["address"]["socket_address"]["address"];
            assert_eq!(host, "127.0.0.1", "cluster {name} needs endpoints on loopback");
        }
        cluster["connect_timeout"] = json!(LONG_TIMEOUT);
        for check in cluster.get_mut("health_checks").into_iter().flat_map(items) {
            check["timeout"] = json!(LONG_TIMEOUT);
        }
    }
}

/// Logs, access logs on standard output among them, come from [`Process`].
pub struct Envoy {
    process: Process,
    listeners: Vec<SocketAddr>,
    admin: SocketAddr,
    expects_failed_calls: bool,
    _config: NamedTempFile,
}

impl Envoy {
    /// A file under `examples/`. Those in `envoy/` have the clusters `tidegate` and `backend`, and take the
    /// tenant from `x-tenant-id`.
    pub fn example(path: &str) -> EnvoyBuilder {
        Self::with_config(&std::fs::read_to_string(repo_path("examples").join(path)).unwrap())
    }

    /// A bootstrap configuration in YAML or JSON. Its listeners need no address.
    pub fn with_config(text: &str) -> EnvoyBuilder {
        EnvoyBuilder {
            config: text.to_owned(),
            clusters: BTreeMap::new(),
            keeps_filter_timeouts: false,
            expects_failed_calls: false,
        }
    }

    /// The first listener's address.
    pub fn address(&self) -> SocketAddr {
        self.listeners[0]
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address())
    }

    #[track_caller]
    pub fn get(&self, path: &str, headers: &[(&str, &str)]) -> http::Response {
        http::get_with(&self.url(path), headers)
    }

    /// A counter or gauge by its full name, such as `cluster.tidegate.membership_healthy`; 0 until Envoy creates it.
    pub fn stat(&self, name: &str) -> u64 {
        let stats = http::get(&format!("http://{}/stats?filter={name}", self.admin)).body;
        stats.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok()).unwrap_or(0)
    }

    /// The rate limit calls that ended in an error or a timeout, over all filters.
    pub fn failed_calls(&self) -> u64 {
        let stats = http::get(&format!("http://{}/stats?filter=ratelimit", self.admin)).body;
        stats.lines().filter_map(|line| line.split_once(".error: ")?.1.parse::<u64>().ok()).sum()
    }
}

/// Envoy lets a request through when its call fails, so a test that expects 200 would not notice.
impl Drop for Envoy {
    fn drop(&mut self) {
        if !self.expects_failed_calls && !std::thread::panicking() && self.process.exit_status().is_none() {
            assert_eq!(self.failed_calls(), 0, "Envoy counted failed rate limit calls");
        }
    }
}

impl Deref for Envoy {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

fn items(list: &mut Value) -> impl Iterator<Item = &mut Value> {
    list.as_array_mut().into_iter().flatten()
}

fn socket_address(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip(), "port_value": address.port()}})
}

fn move_listener(listener: &mut Value) -> SocketAddr {
    let address = free_address();
    listener["address"] = socket_address(address);
    address
}

fn lengthen_rate_limit_timeouts(config: &mut Value) {
    if config.get("@type").is_some_and(|name| name == RATE_LIMIT_FILTER) {
        config["timeout"] = json!(LONG_TIMEOUT);
    }
    match config {
        Value::Object(fields) => fields.values_mut().for_each(lengthen_rate_limit_timeouts),
        Value::Array(list) => list.iter_mut().for_each(lengthen_rate_limit_timeouts),
        _ => {}
    }
}
