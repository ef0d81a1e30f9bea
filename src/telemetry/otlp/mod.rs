//! Metrics and spans for an OpenTelemetry collector, as the `OTEL_*` and `TRACING_*` variables ask.

mod logged;
mod parent;
mod spans;

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, bail};
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{
    MetricExporter, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Protocol, SpanExporter, WithExportConfig, WithHttpConfig,
    WithTonicConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{MeterProviderBuilder, SdkMeterProvider};
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use tokio::runtime::Runtime;

use self::logged::LoggingExporter;
use self::spans::SpanObserver;
use super::instruments::SCOPE;
use super::settings::{TracingSettings, variable};
use crate::limiter::Observer;
use crate::settings::parse::given;

/// The OTLP configuration of this process, and its tracer if tracing is on.
pub struct Otlp {
    resource: Resource,
    tracer: Option<SdkTracerProvider>,
    /// Whether a call is traced only if its caller traces it.
    follows_caller: bool,
    /// Whether envoyproxy/ratelimit's variables are set. Its collector may take nothing but spans.
    has_go_settings: bool,
    /// `TRACING_EXPORTER_PROTOCOL`.
    go_protocol: Option<String>,
}

/// Builds the exporter of one signal. Those of metrics and spans have the same methods, but no trait for them.
macro_rules! exporter {
    ($exporter:ty, $signal:expr, $protocol:expr) => {{
        let builder = <$exporter>::builder();
        let protocol = $signal.protocol($protocol)?;
        let built = if protocol == Protocol::Grpc {
            let _runtime = grpc_runtime()?.enter();
            // Left to itself, the exporter trusts no certificate at all.
            match $signal.uses_tls() {
                true => builder.with_tonic().with_tls_config(ClientTlsConfig::new().with_native_roots()).build(),
                false => builder.with_tonic().build(),
            }
        } else {
            builder.with_http().with_http_client($signal.http_client()?).with_protocol(protocol).build()
        };
        LoggingExporter::new(built.with_context(|| format!("cannot export {}", $signal.what))?, $signal.what)
    }};
}

impl Otlp {
    pub fn start(settings: &TracingSettings) -> anyhow::Result<Otlp> {
        let resource = resource(settings);
        let rate = settings.tracing_sampling_rate;
        // An endpoint that was set for metrics must not start a trace for each of a million calls a second.
        let follows_caller =
            settings.tracing_enabled.is_none() && rate.is_none() && variable("OTEL_TRACES_SAMPLER").is_none();
        let mut tracer = None;
        let go_protocol = given(&settings.tracing_exporter_protocol);
        if TRACES.enabled(settings.tracing_enabled, TRACES.variable("ENDPOINT").is_some()) {
            let exporter = exporter!(SpanExporter, TRACES, go_protocol);
            let mut builder =
                SdkTracerProvider::builder().with_resource(resource.clone()).with_batch_exporter(exporter);
            if let Some(rate) = rate {
                builder = builder.with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(rate))));
            }
            tracer = Some(builder.build());
        }
        let has_go_settings = settings.tracing_enabled.is_some() || go_protocol.is_some();
        Ok(Otlp { resource, tracer, follows_caller, has_go_settings, go_protocol: go_protocol.map(str::to_owned) })
    }

    /// A provider that sends its metrics to the collector, if one is configured.
    pub fn meter_provider(&self) -> anyhow::Result<Option<MeterProviderBuilder>> {
        let has_own_endpoint = METRICS.own_variable("ENDPOINT").is_some();
        let has_endpoint = has_own_endpoint || (!self.has_go_settings && METRICS.variable("ENDPOINT").is_some());
        if !METRICS.enabled(None, has_endpoint) {
            return Ok(None);
        }
        // Metrics that share the spans' endpoint must speak its protocol.
        let follows_spans = !has_own_endpoint && METRICS.variable("PROTOCOL").is_none();
        let exporter = exporter!(MetricExporter, METRICS, self.go_protocol.as_deref().filter(|_| follows_spans));
        Ok(Some(SdkMeterProvider::builder().with_resource(self.resource.clone()).with_periodic_exporter(exporter)))
    }

    pub fn span_observer(&self) -> Option<Box<dyn Observer>> {
        Some(Box::new(SpanObserver::new(self.tracer.as_ref()?.tracer(SCOPE), self.follows_caller)))
    }

    pub fn flush_spans(&self) {
        // The exporter has logged its own failure.
        let _ = self.tracer.as_ref().map(SdkTracerProvider::shutdown);
    }
}

/// Metrics or traces. Each can have its own `OTEL_*` variables, which override the general ones.
struct OtlpSignal {
    /// As it is spelled in the names of the variables.
    name: &'static str,
    /// As it is described in logs and errors.
    what: &'static str,
}

const METRICS: OtlpSignal = OtlpSignal { name: "METRICS", what: "metrics over OTLP" };
const TRACES: OtlpSignal = OtlpSignal { name: "TRACES", what: "spans over OTLP" };

impl OtlpSignal {
    fn variable(&self, suffix: &str) -> Option<String> {
        self.own_variable(suffix).or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
    }

    fn own_variable(&self, suffix: &str) -> Option<String> {
        variable(&format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.name))
    }

    fn enabled(&self, asked: Option<bool>, by_default: bool) -> bool {
        if is_true(variable("OTEL_SDK_DISABLED")) {
            return false;
        }
        let name = format!("OTEL_{}_EXPORTER", self.name);
        let Some(exporters) = variable(&name).map(|list| list.to_ascii_lowercase()) else {
            return asked.unwrap_or(by_default);
        };
        let exporters: Vec<_> = exporters.split(',').map(str::trim).collect();
        for other in exporters.iter().filter(|exporter| !["otlp", "none", "prometheus"].contains(exporter)) {
            tracing::warn!("{name} names {other}, which is not supported; otlp is");
        }
        asked.unwrap_or(exporters.contains(&"otlp"))
    }

    fn protocol(&self, chosen: Option<&str>) -> anyhow::Result<Protocol> {
        let source = if chosen.is_some() { "TRACING_EXPORTER_PROTOCOL" } else { "OTEL_EXPORTER_OTLP_PROTOCOL" };
        let protocol = chosen.map(str::to_owned).or_else(|| self.variable("PROTOCOL"));
        match protocol.map(|protocol| protocol.to_ascii_lowercase()).as_deref() {
            Some("grpc") => Ok(Protocol::Grpc),
            None | Some("http" | "http/protobuf") => Ok(Protocol::HttpBinary),
            Some("http/json") => Ok(Protocol::HttpJson),
            Some(other) => {
                bail!("{source}: cannot send {} as {other}; use grpc, http/protobuf or http/json", self.what)
            }
        }
    }

    /// The exporter's own client cannot be built on a machine without certificates, even for plain HTTP.
    fn http_client(&self) -> anyhow::Result<reqwest::blocking::Client> {
        let timeout = self.variable("TIMEOUT").and_then(|millis| millis.parse().ok()).map(Duration::from_millis);
        let builder =
            reqwest::blocking::Client::builder().timeout(timeout.unwrap_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT));
        let builder = if self.uses_tls() { builder } else { builder.tls_certs_only([]) };
        builder.build().with_context(|| format!("cannot export {}", self.what))
    }

    fn uses_tls(&self) -> bool {
        self.variable("ENDPOINT").is_some_and(|endpoint| match endpoint.split_once("://") {
            Some((scheme, _)) => scheme.eq_ignore_ascii_case("https"),
            None => !is_true(self.variable("INSECURE")),
        })
    }
}

fn is_true(value: Option<String>) -> bool {
    value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// The gRPC exporters need a runtime that lasts as long as they do, and must not take time from a serving one.
fn grpc_runtime() -> std::io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("otlp").enable_all().build()?;
    Ok(RUNTIME.get_or_init(|| runtime))
}

/// The `TRACING_*` variables come first, then the `OTEL_*` ones, then our defaults.
fn resource(settings: &TracingSettings) -> Resource {
    let from_environment = Resource::builder().build();
    let name = if settings.tracing_enabled == Some(true) { "RateLimit" } else { "tidegate" };
    let attributes = [
        ("service.name", given(&settings.tracing_service_name), Some(name.into())),
        ("service.namespace", given(&settings.tracing_service_namespace), None),
        (
            "service.instance.id",
            given(&settings.tracing_service_instance_id),
            Some(format!("{:032x}", rand::random::<u128>())),
        ),
        ("service.version", None, Some(env!("CARGO_PKG_VERSION").into())),
    ];
    let attributes = attributes.into_iter().filter_map(|(key, chosen, default)| {
        let standard = from_environment.get(&Key::new(key)).map(|value| value.to_string());
        let standard = standard.filter(|value| !value.starts_with("unknown_service"));
        Some(KeyValue::new(key, chosen.map(str::to_owned).or(standard).or(default)?))
    });
    Resource::builder().with_attributes(attributes).build()
}
