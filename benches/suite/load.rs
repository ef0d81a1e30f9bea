//! Builds the workloads that the suites send, runs them and checks their reports.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{anyhow, ensure};

use crate::loadgen::{self, Api, DescriptorPattern, Distribution, Report, Traffic, Workload};
use crate::rules;

/// The descriptor that names only the tenant.
pub const TENANT: &str = "tenant=tenant-{tenant}";

/// Returns the usual workload: two descriptors, 100,000 tenants with ten routes each, and 256 calls in flight.
pub fn standard(address: &str, duration: Duration) -> Workload {
    let traffic = Traffic {
        api: Api::Grpc,
        domain: rules::DOMAIN.into(),
        descriptors: descriptors([TENANT, DescriptorPattern::TENANT_AND_ROUTE]),
        tenants: 100_000,
        routes: 10,
        distribution: Distribution::Uniform,
        value_size: 0,
        seed: rand::random(),
    };
    let timeout = Duration::from_secs(1);
    Workload {
        address: address.into(),
        traffic,
        rate: None,
        in_flight: 256,
        connections: 4,
        duration,
        calls: None,
        timeout,
    }
}

pub fn descriptors(patterns: impl IntoIterator<Item: AsRef<str>>) -> Vec<DescriptorPattern> {
    patterns.into_iter().map(|pattern| pattern.as_ref().parse().expect("a valid pattern")).collect()
}

/// Gives each call `count` descriptors, which reach one bucket each and share the tenant's.
pub fn route_descriptors(workload: &mut Workload, count: usize) {
    let route = |route| format!("{TENANT},route=/v{route}/{{route}}");
    workload.traffic.descriptors = descriptors((0..count).map(route));
    // This keeps the buckets in flight within a factor of four of the usual number.
    workload.in_flight = workload.in_flight.min(2048 / count);
}

/// Makes the calls go at a fixed rate, however many are unanswered.
pub fn open_loop(workload: Workload, rate: u64) -> Workload {
    Workload { rate: Some(rate), in_flight: 100_000, ..workload }
}

/// Makes the workload send exactly one call for each tenant.
pub fn each_tenant_once(mut workload: Workload) -> Workload {
    workload.traffic.distribution = Distribution::Sequential;
    Workload { calls: Some(workload.traffic.tenants), duration: Duration::MAX, ..workload }
}

pub fn run(workload: &Workload) -> anyhow::Result<Report> {
    Ok(loadgen::run(workload, |_| ControlFlow::Continue(()))?)
}

pub fn ensure_answered(report: &Report) -> anyhow::Result<()> {
    ensure!(report.errors() == 0, "calls failed: {:?}", report.summary().errors_by_cause);
    ensure!(report.answered() > 0, "no call was made");
    Ok(())
}

pub fn ensure_allowed(report: &Report) -> anyhow::Result<()> {
    ensure_answered(report)?;
    ensure!(report.refused == 0, "{} of {} calls were refused", report.refused, report.answered());
    Ok(())
}

/// Runs each workload on a thread of its own until `meanwhile` returns.
pub fn run_during<T>(workloads: &[Workload], meanwhile: impl FnOnce() -> T) -> anyhow::Result<(Vec<Report>, T)> {
    /// Stops the load threads even if `meanwhile` panics.
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let done = AtomicBool::new(false);
    let until_done = |_: &Report| if done.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    thread::scope(|scope| {
        let finish = SetOnDrop(&done);
        let loads =
            Vec::from_iter(workloads.iter().map(|workload| scope.spawn(move || loadgen::run(workload, until_done))));
        let result = meanwhile();
        drop(finish);
        let reports = loads.into_iter().map(|load| Ok(load.join().map_err(|_| anyhow!("the load panicked"))??));
        Ok((reports.collect::<anyhow::Result<_>>()?, result))
    })
}
