//! An exporter whose failures reach the log; the SDK itself drops them.

use std::time::Duration;

use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};

use crate::telemetry::outage_log::OutageLog;

/// Wraps a metric or span exporter, and logs when it starts and stops failing.
#[derive(Debug)]
pub struct LoggingExporter<E> {
    exporter: E,
    outage_log: OutageLog,
}

impl<E> LoggingExporter<E> {
    pub fn new(exporter: E, what: &'static str) -> LoggingExporter<E> {
        LoggingExporter { exporter, outage_log: OutageLog::new(what) }
    }

    fn reported(&self, attempt: OTelSdkResult) -> OTelSdkResult {
        self.outage_log.report(&attempt);
        attempt
    }
}

impl<E: PushMetricExporter> PushMetricExporter for LoggingExporter<E> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.reported(self.exporter.export(metrics).await)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.exporter.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.exporter.temporality()
    }
}

impl<E: SpanExporter> SpanExporter for LoggingExporter<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.reported(self.exporter.export(batch).await)
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.exporter.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
