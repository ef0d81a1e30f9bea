//! More than the service can take: whether its memory levels off, and how soon it is itself again.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::ensure;
use tidegate::load::{self, DescriptorPattern, Plan, Report};

use crate::drills::{ENVOY_TIMEOUT, await_recovery, recovery_cell, under_load};
use crate::machine::peak_bytes;
use crate::output::{judged, line, megabytes, millis, whole};
use crate::rig::{self, STORE_FAILURES, Service};
use crate::support::RedisServer;
use crate::{Bench, rules};

/// Measurements that the overload lasts: a minute by default.
const OVERLOAD_LENGTH: u32 = 40;

type Measure = fn(&Bench) -> anyhow::Result<Vec<String>>;

pub fn run(bench: &Bench) {
    let rows: [(&str, Measure); 3] = [
        ("three times the capacity", overload),
        ("distinct values, Redis down", |bench| flood(bench, &rules::ordinary(), None)),
        ("distinct values, Redis down, daily limit, store capped at a tenth", |bench| {
            flood(bench, &rules::both("rate: 100/day"), Some(bench.options.buckets / 10))
        }),
    ];
    let wanted = rows.into_iter().filter(|(name, _)| bench.wants("faults", name));
    let columns = [
        "calls",
        "answered/s",
        "by the policy",
        "late",
        "unanswered",
        "memory halfway",
        "at the end",
        "recovery",
        "p99 then",
    ];
    bench.tables.print("faults: strain", &columns, wanted.map(|(name, measure)| line(name, || measure(bench))));
}

fn overload(bench: &Bench) -> anyhow::Result<Vec<String>> {
    let redis = RedisServer::start();
    let service = Service::start(bench, &rules::ordinary(), &[("REDIS_URL", redis.url())])?;
    let plan = rig::plan(&service.grpc, bench.options.seconds);
    rig::load(&plan)?;
    let (capacity, _) = service.audited(2, || rig::load(&plan))?;
    let duration = plan.duration * OVERLOAD_LENGTH;
    let plan = rig::open_loop(Plan { duration, timeout: ENVOY_TIMEOUT, ..plan }, 3 * capacity.throughput() as u64);
    let (_, cells) = strain(&service, &plan, |report| report.elapsed >= duration / 2)?;
    Ok([cells, recover(bench, service)?].concat())
}

fn flood(bench: &Bench, rules: &str, cap: Option<u64>) -> anyhow::Result<Vec<String>> {
    let mut redis = RedisServer::start();
    let mut settings = vec![("REDIS_URL", redis.url())];
    settings.extend(cap.map(|cap| ("MEMORY_MAX_BUCKETS", cap.to_string())));
    let service = Service::start(bench, rules, &settings)?;
    redis.kill();
    let mut plan = rig::plan(&service.grpc, Duration::MAX);
    (plan.traffic.tenants, plan.traffic.descriptors) =
        (bench.options.buckets, rig::descriptors([DescriptorPattern::TENANT]));
    let (report, cells) =
        strain(&service, &rig::each_tenant_once(plan), |report| report.calls() >= bench.options.buckets / 2)?;
    rig::ensure_allowed(&report)?;
    ensure!(service.metrics([STORE_FAILURES]) == [report.answered() as f64], "not every call met the outage");
    redis.restart();
    Ok([cells, recover(bench, service)?].concat())
}

fn strain(
    service: &Service,
    plan: &Plan,
    past_half: impl Fn(&Report) -> bool,
) -> anyhow::Result<(Report, Vec<String>)> {
    let (pid, mut halfway) = (service.process.pid(), None);
    let report = load::run(plan, |report| {
        if halfway.is_none() && past_half(report) {
            halfway = Some(peak_bytes(pid));
        }
        ControlFlow::Continue(())
    })?;
    let (halfway, end) = (halfway.unwrap_or_else(|| peak_bytes(pid))?, peak_bytes(pid)?);
    let cells = vec![
        whole(report.calls() as f64),
        whole(report.throughput()),
        whole(service.metrics([STORE_FAILURES])[0]),
        whole(report.late as f64),
        whole(report.errors() as f64),
        megabytes(halfway),
        judged(megabytes(end), "within a tenth of that", end <= halfway * 1.1),
    ];
    Ok((report, cells))
}

fn recover(bench: &Bench, service: Service) -> anyhow::Result<Vec<String>> {
    let (since, services) = (Instant::now(), [service]);
    let plan = rig::open_loop(rig::plan(&services[0].grpc, Duration::MAX), bench.options.rate);
    let (reports, recovery) = under_load(&[plan], || {
        let recovery = await_recovery(&services, since);
        std::thread::sleep(bench.options.seconds);
        recovery
    })?;
    rig::ensure_allowed(&reports[0])?;
    Ok(vec![recovery_cell(recovery?), format!("{:.2} ms", millis(reports[0].latency(99.0)))])
}
