//! Measures how long a large xDS snapshot takes to apply, and what calls notice meanwhile.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::loadgen::Workload;
use crate::machine::peak_bytes;
use crate::output::{judged, line, megabytes, millis, with_commas};
use crate::scenarios::ENVOY_TIMEOUT;
use crate::service::Service;
use crate::support::ads::{self, AdsServer, Resource, Unit};
use crate::support::{Grpc, PATIENCE, RedisServer};
use crate::{Bench, load, rules};

const NAME: &str = "xDS snapshot of 20,000 rules";
const LISTENERS: usize = 20;
const ROUTES_IN_EACH: usize = 1000;
/// Far more hits a second than one tenant sends.
const FIRST_COUNT: u32 = 1000;

pub fn run(bench: &Bench) {
    let columns =
        ["size", "slowest from sending to first decision", "calls meanwhile", "late", "longest", "peak memory"];
    bench.tables.print("matrix: xDS", &columns, bench.wants("matrix", NAME).then(|| line(NAME, || measure(bench))));
}

/// Envoy Gateway's rules for routes with no hostname, and the domain that the load calls. Every limit has `count`.
fn snapshot(count: u32) -> Vec<Resource> {
    let listener = |listener| {
        let route = |route| {
            let name = format!("httproute/team-{listener}/app-{route}/rule/0/match/0/*");
            ads::chain(&[format!("{name}={name}"), "rule-0-match-0".into()], count, Unit::Minute)
        };
        ads::domain(&format!("default/gateway/http-{listener}"), (0..ROUTES_IN_EACH).map(route).collect())
    };
    let called = ads::domain(rules::DOMAIN, vec![ads::chain(&["tenant"], count, Unit::Second)]);
    (0..LISTENERS).map(listener).chain([called]).collect()
}

fn measure(bench: &Bench) -> anyhow::Result<Vec<String>> {
    let (controller, redis) = (AdsServer::start(), RedisServer::start());
    controller.set(&snapshot(FIRST_COUNT));
    let settings = [
        ("RULES", String::new()),
        ("CONFIG_TYPE", "GRPC_XDS_SOTW".into()),
        ("CONFIG_GRPC_XDS_SERVER_URL", controller.address().to_string()),
        ("REDIS_URL", redis.url()),
    ];
    let service = Service::start(bench, "", &settings)?;
    let counts = (FIRST_COUNT + 1..).take(bench.rounds("matrix"));
    let snapshots =
        Vec::from_iter(counts.map(|count| (count, Vec::from_iter(snapshot(count).iter().map(ads::encode)))));
    let bytes: usize = snapshots[0].1.iter().map(|resource| resource.value.len()).sum();

    let mut workload = load::open_loop(load::standard(&service.grpc, bench.options.seconds), bench.options.rate);
    workload.traffic.descriptors = load::descriptors([load::TENANT]);
    load::run(&workload)?;
    let workload = Workload { duration: Duration::MAX, timeout: ENVOY_TIMEOUT, ..workload };
    let probe = Grpc::new(service.grpc.parse()?);
    let (reports, slowest) = load::run_during(&[workload], || {
        snapshots.into_iter().try_fold(Duration::ZERO, |slowest, (count, resources)| {
            let start = Instant::now();
            controller.set_encoded(resources);
            await_count(&probe, count)?;
            let took = start.elapsed();
            // The replaced rules are freed during this pause, which calls must not notice either.
            thread::sleep(bench.options.seconds);
            anyhow::Ok(slowest.max(took))
        })
    })?;
    let (report, slowest) = (&reports[0], millis(slowest?));
    let late = report.late + report.errors();
    ensure!(report.answered() > 0 && report.refused == 0, "the load was not admitted");
    Ok(vec![
        megabytes(bytes as f64),
        judged(format!("{slowest:.0} ms"), "under 1 s", slowest < 1000.0),
        with_commas(report.calls() as f64),
        judged(with_commas(late as f64), "none", late == 0),
        format!("{:.1} ms", millis(report.latency(100.0))),
        megabytes(peak_bytes(service.process.pid())?),
    ])
}

fn await_count(probe: &Grpc, count: u32) -> anyhow::Result<()> {
    let start = Instant::now();
    let in_force = || probe.check(rules::DOMAIN, "tenant=probe").statuses[0].current_limit.clone();
    while in_force().is_none_or(|limit| limit.requests_per_unit != count) {
        ensure!(start.elapsed() < PATIENCE, "the snapshot never applied");
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
