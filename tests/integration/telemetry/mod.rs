//! Metrics and traces, read by real Prometheus and by receivers of the tests' own.

mod collector;
mod go_names;
mod metrics;
mod monitoring;
mod otlp;
mod series;

use crate::support::{Tidegate, http};

/// Nothing refills while a test runs.
const RULES: &str = "
domain: api
version: 7
descriptors:
  - key: tenant
    limits: [{rate: 10/year}]
  - key: trial
    shadow_mode: true
    limits: [{rate: 1/year}]
  - key: login
    on_failure: deny
    limits: [{rate: 10/year}]
";

fn scrape(server: &Tidegate) -> String {
    http::get(&server.http_url("/metrics")).body
}
