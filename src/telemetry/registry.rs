//! The instruments as Prometheus sees them.

use opentelemetry_sdk::metrics::{MeterProviderBuilder, SdkMeterProvider};
use prometheus::proto::{Histogram, LabelPair, Metric, MetricFamily};

use super::histograms::THREAD_LABEL;

#[derive(Clone)]
pub struct Registry(prometheus::Registry);

impl Registry {
    /// The registry, and the provider whose instruments it reads.
    pub fn new() -> anyhow::Result<(Registry, MeterProviderBuilder)> {
        let registry = prometheus::Registry::new();
        let exporter = opentelemetry_prometheus::exporter()
            .with_registry(registry.clone())
            .without_units()
            .without_target_info()
            .scope_info_enabled(false)
            .build()?;
        Ok((Registry(registry), SdkMeterProvider::builder().with_reader(exporter)))
    }

    /// Histograms are summed over the threads, so that a larger machine has no more series.
    pub fn gather(&self) -> Vec<MetricFamily> {
        let mut families = self.0.gather();
        for family in &mut families {
            if family.get_metric().iter().all(|metric| label(metric, THREAD_LABEL).is_some()) {
                let threads = family.take_metric();
                let sum = threads.iter().map(|metric| metric.get_histogram().clone()).reduce(add);
                family.set_metric(sum.into_iter().map(|sum| histogram_metric(Vec::new(), sum)).collect());
            }
        }
        families
    }
}

pub fn label<'a>(metric: &'a Metric, name: &str) -> Option<&'a str> {
    metric.get_label().iter().find(|label| label.name() == name).map(LabelPair::value)
}

pub fn histogram_metric(labels: Vec<LabelPair>, histogram: Histogram) -> Metric {
    let mut metric = Metric::from_label(labels);
    metric.set_histogram(histogram);
    metric
}

fn add(mut sum: Histogram, other: Histogram) -> Histogram {
    let mut buckets = sum.get_bucket().to_vec();
    for (bucket, other) in buckets.iter_mut().zip(other.get_bucket()) {
        bucket.set_cumulative_count(bucket.cumulative_count() + other.cumulative_count());
    }
    sum.set_bucket(buckets);
    sum.set_sample_count(sum.get_sample_count() + other.get_sample_count());
    sum.set_sample_sum(sum.get_sample_sum() + other.get_sample_sum());
    sum
}
