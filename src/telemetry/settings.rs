//! Telemetry's flags and variables. The `OTEL_*` ones are read where they are used.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;

use crate::settings::BoolFlag;
use crate::settings::parse::{self, given};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Metrics")]
pub struct TelemetrySettings {
    /// Count nothing, and serve and send no metrics
    #[arg(long, env = "DISABLE_STATS", bool_default = false)]
    pub(super) disable_stats: bool,

    /// The share of a limit above which a bucket counts as near it
    #[arg(long, env = "NEAR_LIMIT_RATIO", value_name = "RATIO", value_parser = ratio, default_value = "0.8")]
    pub(super) near_limit_ratio: f64,

    /// The most rules with series of their own; the others are counted together
    #[arg(long, env = "METRICS_MAX_RULES", value_name = "COUNT", default_value = "2000",
          value_parser = clap::value_parser!(u32).range(..=100_000))]
    pub(super) metrics_max_rules: u32,

    /// The most request values with series of their own, under `detailed_metric` and `value_to_metric`
    #[arg(long, env = "METRICS_MAX_VALUES", value_name = "COUNT", default_value = "2000",
          value_parser = clap::value_parser!(u32).range(..=100_000))]
    pub(super) metrics_max_values: u32,

    #[command(flatten)]
    pub(super) prometheus: PrometheusSettings,

    #[command(flatten)]
    pub(super) statsd: StatsdSettings,

    #[command(flatten)]
    pub(super) tracing: TracingSettings,
}

#[derive(Clone, clap::Args)]
pub(super) struct PrometheusSettings {
    /// Serve envoyproxy/ratelimit's metric names too, and listen on its metrics address
    #[arg(long, env = "USE_PROMETHEUS", bool_default = false)]
    pub use_prometheus: bool,

    /// That address; with no host, every interface
    #[arg(long, env = "PROMETHEUS_ADDR", value_name = "[HOST]:PORT", value_parser = listen_address,
          default_value = ":9090")]
    pub prometheus_addr: SocketAddr,

    /// The path of the metrics on that address
    #[arg(long, env = "PROMETHEUS_PATH", value_name = "PATH", value_parser = url_path, default_value = "/metrics")]
    pub prometheus_path: String,

    /// Report ratelimit_service_response_time_seconds in milliseconds
    #[arg(long, env = "PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS", bool_default = false)]
    pub prometheus_response_time_as_milliseconds: bool,

    /// A statsd_exporter mapping, of which only the unit of the response time is followed
    #[arg(long, env = "PROMETHEUS_MAPPER_YAML", value_name = "FILE")]
    pub prometheus_mapper_yaml: Option<PathBuf>,
}

#[derive(Clone, clap::Args)]
pub(super) struct StatsdSettings {
    /// Send envoyproxy/ratelimit's stats to statsd [default: true if STATSD_HOST is set]
    #[arg(long, env = "USE_STATSD", bool_default = None)]
    pub use_statsd: Option<bool>,

    /// Send them to DogStatsD instead, always over UDP
    #[arg(long, env = "USE_DOG_STATSD", bool_default = false)]
    pub use_dog_statsd: bool,

    /// Renamings for DogStatsD, each defined by DOG_STATSD_MOGRIFIER_<NAME>_PATTERN, _NAME and _TAGS
    #[arg(long, env = "USE_DOG_STATSD_MOGRIFIERS", value_name = "NAME,...", value_delimiter = ',')]
    pub use_dog_statsd_mogrifiers: Vec<String>,

    /// The statsd server's host [default: localhost]
    #[arg(long, env = "STATSD_HOST", value_name = "HOST", value_parser = trimmed)]
    pub statsd_host: Option<String>,

    /// The statsd server's port
    #[arg(long, env = "STATSD_PORT", value_name = "PORT", default_value = "8125")]
    pub statsd_port: u16,

    /// How stats go to plain statsd
    #[arg(long, env = "STATSD_PROTOCOL", value_name = "PROTOCOL", ignore_case = true, default_value = "tcp")]
    pub statsd_protocol: StatsdProtocol,

    /// How often stats go to statsd
    #[arg(long, env = "STATS_FLUSH_INTERVAL", value_name = "DURATION", value_parser = parse::timeout,
          default_value = "10s")]
    pub stats_flush_interval: Duration,

    /// Tags for every stat that goes to statsd
    #[arg(long, env = "EXTRA_TAGS", value_name = "KEY:VALUE,...", value_parser = tags, default_value = "",
          hide_default_value = true)]
    pub extra_tags: Tags,
}

/// The aliases are Go's other names for these networks.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum StatsdProtocol {
    #[value(aliases = ["tcp4", "tcp6"])]
    Tcp,
    #[value(aliases = ["udp4", "udp6"])]
    Udp,
}

/// Sorted by key.
pub(super) type Tags = std::collections::BTreeMap<String, String>;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Traces")]
pub(super) struct TracingSettings {
    /// Send a span for each call over OTLP [default: for calls that their caller traces, if an OTLP endpoint is set]
    #[arg(long, env = "TRACING_ENABLED", bool_default = None)]
    pub tracing_enabled: Option<bool>,

    /// The share of calls to trace, of those that come without a trace [default: 1 with TRACING_ENABLED]
    #[arg(long, env = "TRACING_SAMPLING_RATE", value_name = "RATIO", value_parser = sampling_rate)]
    pub tracing_sampling_rate: Option<f64>,

    /// How spans are sent, in place of OTEL_EXPORTER_OTLP_PROTOCOL: http or grpc
    #[arg(long, env = "TRACING_EXPORTER_PROTOCOL", value_name = "PROTOCOL", value_parser = trimmed)]
    pub tracing_exporter_protocol: Option<String>,

    /// In place of OTEL_SERVICE_NAME [default: RateLimit with TRACING_ENABLED, else tidegate]
    #[arg(long, env = "TRACING_SERVICE_NAME", value_name = "NAME", value_parser = trimmed)]
    pub tracing_service_name: Option<String>,

    /// The service.namespace attribute
    #[arg(long, env = "TRACING_SERVICE_NAMESPACE", value_name = "NAME", value_parser = trimmed)]
    pub tracing_service_namespace: Option<String>,

    /// The service.instance.id attribute [default: random]
    #[arg(long, env = "TRACING_SERVICE_INSTANCE_ID", value_name = "ID", value_parser = trimmed)]
    pub tracing_service_instance_id: Option<String>,
}

impl TelemetrySettings {
    /// Whether envoyproxy/ratelimit's stats are exported. Hits are counted only if they are.
    pub(super) fn counts_hits(&self) -> bool {
        self.prometheus.use_prometheus || self.statsd.enabled()
    }
}

impl StatsdSettings {
    pub fn enabled(&self) -> bool {
        self.use_dog_statsd || self.use_statsd.unwrap_or(given(&self.statsd_host).is_some())
    }
}

fn trimmed(text: &str) -> Result<String, Infallible> {
    Ok(text.trim().into())
}

pub(super) fn variable(name: &str) -> Option<String> {
    given(&std::env::var(name).ok()).map(|value| value.trim().into())
}

pub(super) fn tags(text: &str) -> Result<Tags, String> {
    let pairs = text.split(',').map(str::trim).filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| match pair.split_once(':') {
            Some((key, value)) if !key.is_empty() => Ok((key.trim().into(), value.trim().into())),
            _ => Err(format!("`{pair}` is not KEY:VALUE")),
        })
        .collect()
}

fn ratio(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).ok_or_else(|| "expected a number from 0 to 1".into())
}

/// envoyproxy/ratelimit reads anything from 1 up as always, and from 0 down as never.
fn sampling_rate(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|rate: &f64| !rate.is_nan()).ok_or_else(|| "expected a number from 0 to 1".into())
}

fn url_path(text: &str) -> Result<String, String> {
    match text {
        "" => Ok("/metrics".into()),
        path if path.starts_with('/') => Ok(path.into()),
        _ => Err("a path starts with /".into()),
    }
}

fn listen_address(text: &str) -> anyhow::Result<SocketAddr> {
    let parts = if text.is_empty() { Some(("", "9090")) } else { text.rsplit_once(':') };
    let parts = parts.and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = parts.context("write it as :9090 or 127.0.0.1:9090")?;
    parse::listen_address(host, port)
}
