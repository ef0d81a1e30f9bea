//! Metrics and spans at an OTLP receiver.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;

use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value;

use super::RULES;
use super::collector::{Collector, attribute};
use crate::support::{
    Backend, Call, Envoy, Signal, Tidegate, TidegateBuilder, eventually, eventually_some, free_address,
};

const PROTOCOLS: [(&str, &str); 2] = [("http/protobuf", "application/x-protobuf"), ("grpc", "application/grpc")];
const TRACED: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

fn exporting_to(url: &str) -> TidegateBuilder {
    Tidegate::with_rules(RULES)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        .env("OTEL_METRIC_EXPORT_INTERVAL", "200")
        .env("OTEL_BSP_SCHEDULE_DELAY", "50")
        .env("SHUTDOWN_DELAY", "0s")
}

fn stop(server: &Tidegate) {
    server.signal(Signal::TERM);
    assert!(server.wait_for_exit().success());
}

#[test]
fn metrics_arrive_over_both_protocols() {
    for (protocol, content_type) in PROTOCOLS {
        let collector = Collector::start();
        let server = exporting_to(&collector.url())
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_HEADERS", "x-team=platform")
            .env("OTEL_RESOURCE_ATTRIBUTES", "deployment.environment.name=test")
            .start();
        server.grpc().admitted(&Call::new("api", "tenant=a"), 13);

        let arrived = |name: &str, wanted: fn(&Data) -> bool| {
            let metrics = &collector.received.lock().metrics;
            metrics.iter().any(|(_, metric)| metric.name == name && metric.data.as_ref().is_some_and(wanted))
        };
        eventually("the refusals arrive", || {
            arrived("tidegate_decisions", |data| {
                let Data::Sum(sum) = data else { return false };
                let denied = sum.data_points.iter().find(|point| attribute(&point.attributes, "outcome") == "denied");
                denied.is_some_and(|point| point.value == Some(Value::AsInt(3)))
            })
        });
        eventually("the times arrive", || {
            arrived(
                "tidegate_decision_duration_seconds",
                |data| matches!(data, Data::Histogram(it) if it.data_points.iter().map(|point| point.count).sum::<u64>() == 13),
            )
        });
        assert_eq!(server.metric("tidegate_decisions_total", &[]), Some(13.0));
        stop(&server);
        assert!(!server.logs().contains("cannot send"), "{}", server.logs());

        let received = collector.received.lock();
        let resource = &received.metrics[0].0;
        assert_eq!(attribute(resource, "service.name"), "tidegate");
        assert_eq!(attribute(resource, "deployment.environment.name"), "test");
        assert_ne!(attribute(resource, "service.instance.id"), "");
        assert!(received.headers.iter().all(|it| it["x-team"] == "platform" && it["content-type"] == content_type));
        assert!(received.spans.is_empty(), "no caller was tracing");
    }
}

#[test]
fn an_https_collector_must_have_a_trusted_certificate() {
    for (protocol, _) in PROTOCOLS {
        let (collector, certificate) = Collector::start_with_tls();
        let builder =
            exporting_to(&format!("https://{}", collector.address)).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let trusted = tempfile::NamedTempFile::new().unwrap();
        let builder = builder.env("SSL_CERT_FILE", trusted.path());

        std::fs::write(&trusted, Collector::start_with_tls().1).unwrap();
        builder.start().wait_for_log("cannot send metrics over OTLP");
        assert!(collector.received.lock().metrics.is_empty());

        std::fs::write(&trusted, certificate).unwrap();
        let _server = builder.start();
        eventually("metrics arrive", || !collector.received.lock().metrics.is_empty());
    }
}

#[test]
fn a_plain_collector_needs_no_certificates_on_the_machine() {
    for (protocol, _) in PROTOCOLS {
        let (collector, empty) = (Collector::start(), tempfile::tempdir().unwrap());
        let builder = exporting_to(&collector.url()).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let _server = builder.env("SSL_CERT_DIR", empty.path()).start();
        eventually("metrics arrive", || !collector.received.lock().metrics.is_empty());
    }
}

#[test]
fn a_span_joins_envoys_trace() {
    let (collector, backend) = (Collector::start(), Backend::start());
    let server = exporting_to(&collector.url()).start();
    let tracing = r#"stat_prefix: ingress
                tracing:
                  provider:
                    name: envoy.tracers.opentelemetry
                    typed_config:
                      "@type": type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig
                      service_name: envoy
                      grpc_service: {envoy_grpc: {cluster_name: collector}}"#;
    let clusters = "
  clusters:
    - {name: collector, http2_protocol_options: {}}
";
    let flush_at_once = "
layered_runtime:
  layers: [{name: test, static_layer: {tracing.opentelemetry.min_flush_spans: 1}}]
static_resources:";
    let envoy = Envoy::example("envoy/envoy.yaml")
        .replace("stat_prefix: ingress", tracing)
        .replace("\n  clusters:\n", clusters)
        .replace("\nstatic_resources:", flush_at_once)
        .cluster("collector", &[collector.address])
        .cluster("tidegate", &[server.address("grpc")])
        .cluster("backend", &[backend.address()])
        .start();
    eventually("Envoy refuses", || envoy.get("/", &[("x-tenant-id", "secret-tenant")]).status == 429);

    let (ours, envoys) = eventually_some("the refusal's span and its parent arrive", || {
        let spans = &collector.received.lock().spans;
        let ours = spans.iter().find(|(_, span)| attribute(&span.attributes, "tidegate.outcome") == "denied")?;
        let parent = spans.iter().find(|(_, span)| span.span_id == ours.1.parent_span_id)?;
        Some((ours.clone(), parent.clone()))
    });
    assert_eq!([&ours, &envoys].map(|(resource, _)| attribute(resource, "service.name")), ["tidegate", "envoy"]);
    let (ours, envoys) = (ours.1, envoys.1);
    assert_eq!(ours.trace_id, envoys.trace_id);
    assert!(ours.start_time_unix_nano < ours.end_time_unix_nano);
    assert_eq!(attribute(&ours.attributes, "tidegate.reason"), "rate_limited");
    assert!(!format!("{ours:?}").contains("secret-tenant"));
}

#[test]
fn the_go_variables_choose_what_is_traced() {
    // Of two calls, only the second comes with a trace. The spans leave at shutdown.
    for (enabled, rate, expected) in [("true", "1", 2), ("true", "0", 1), ("false", "1", 0)] {
        let collector = Collector::start();
        let server = exporting_to(&collector.url())
            .env("OTEL_BSP_SCHEDULE_DELAY", "3600000")
            .env("TRACING_ENABLED", enabled)
            .env("TRACING_SAMPLING_RATE", rate)
            .env("TRACING_EXPORTER_PROTOCOL", "grpc")
            .env("TRACING_SERVICE_NAMESPACE", "edge")
            .start();
        let call = Call::new("api", "tenant=a");
        server.grpc().send(&call);
        server.grpc().send(&call.header("traceparent", TRACED));
        stop(&server);

        let received = collector.received.lock();
        assert_eq!((received.spans.len(), received.metrics.len()), (expected, 0));
        assert!(received.headers.iter().all(|headers| headers["content-type"] == "application/grpc"));
        for (resource, _) in &received.spans {
            assert_eq!(
                ["service.name", "service.namespace"].map(|key| attribute(resource, key)),
                ["RateLimit", "edge"]
            );
        }
    }
}

#[test]
fn beside_the_go_variables_metrics_are_sent_only_on_request_and_by_their_protocol() {
    let collector = Collector::start();
    stop(&exporting_to(&collector.url()).env("TRACING_ENABLED", "false").start());
    let builder = exporting_to(&collector.url()).env("TRACING_EXPORTER_PROTOCOL", "grpc");
    stop(&builder.start());
    assert!(collector.received.lock().headers.is_empty());

    let _server = builder.env("OTEL_METRICS_EXPORTER", "otlp").start();
    eventually("metrics arrive", || !collector.received.lock().metrics.is_empty());
    assert!(collector.received.lock().headers.iter().all(|headers| headers["content-type"] == "application/grpc"));
}

#[test]
fn metrics_can_be_sent_as_json() {
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    collector.set_nonblocking(true).unwrap();
    let builder = exporting_to(&format!("http://{}", collector.local_addr().unwrap()));
    let _server = builder.env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json").start();
    let (stream, _) = eventually_some("an export arrives", || collector.accept().ok());
    let mut request = BufReader::new(stream);
    let head: Vec<_> = (&mut request).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert!(head.contains(&"content-type: application/json".into()), "{head:?}");
    let body: serde_json::Value = serde_json::Deserializer::from_reader(request).into_iter().next().unwrap().unwrap();
    assert!(body["resourceMetrics"].to_string().contains("tidegate_build_info"));
}

#[test]
fn a_collector_that_never_answers_holds_up_no_call_no_scrape_and_no_shutdown() {
    for (protocol, _) in PROTOCOLS {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        silent.set_nonblocking(true).unwrap();
        // An export lasts an hour, and the queue of spans is soon full: whatever waited for either would fail the test.
        let server = exporting_to(&format!("http://{}", silent.local_addr().unwrap()))
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")
            .env("OTEL_BSP_MAX_QUEUE_SIZE", "8")
            .start();
        let (client, call) = (server.grpc(), Call::new("api", "tenant=a").header("traceparent", TRACED));
        client.send(&call);
        let _stuck = ["metrics", "spans"].map(|what| eventually_some(what, || silent.accept().ok()));

        assert_eq!(client.admitted(&call, 99), 9);
        assert_eq!(server.metric("tidegate_requests_total", &[]), Some(100.0));
        stop(&server);
    }
}

#[test]
fn a_collector_that_is_down_is_logged_once_and_without_its_credentials() {
    for (protocol, _) in PROTOCOLS {
        let server = exporting_to(&format!("http://{}", free_address()))
            .env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
            .env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=hunter2")
            .env("LOG_LEVEL", "debug")
            .start();
        assert!(server.grpc().send(&Call::new("api", "tenant=a").header("traceparent", TRACED)).allowed());
        server.wait_for_log("cannot send metrics over OTLP");
        server.wait_for_log("cannot send spans over OTLP");
        // Shutting down makes one more attempt.
        stop(&server);
        let logs = server.logs();
        assert_eq!(logs.matches("cannot send").count(), 2, "{logs}");
        assert!(!logs.contains("hunter2") && !logs.contains(r#""level":"error""#), "{logs}");
    }
}
