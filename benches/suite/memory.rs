//! Measures the size and speed of millions of live buckets, and the pauses as the store grows and is swept.

use std::time::Duration;

use anyhow::ensure;

use crate::loadgen::{Distribution, Report, Workload};
use crate::machine::resident_bytes;
use crate::output::{judged, line, median, millis, with_commas};
use crate::service::{self, MEMORY_BUCKETS, Service, redis_number};
use crate::support::RedisServer;
use crate::{Bench, load, rules};

/// With this few calls in flight, the longest call shows a pause and not time spent in a queue.
const IN_FLIGHT_FOR_PAUSES: usize = 32;
/// This is a little slower than one core creates buckets, so that all of them exist before the first expires.
const BUCKETS_A_SECOND: u64 = 200_000;
const SWEEP_TIMEOUT: Duration = Duration::from_secs(20);

type Measure = fn(&Bench) -> anyhow::Result<Vec<String>>;

pub fn run(bench: &Bench) {
    let rows: [(&str, Measure); 4] = [
        ("Redis", |bench| size_and_speed(bench, true)),
        ("embedded, growing", |bench| size_and_speed(bench, false)),
        ("embedded, sweeping", sweeping),
        ("floor, for the machine's own pauses", floor_pause),
    ];
    let wanted = rows.into_iter().filter(|(name, _)| bench.wants("memory", name));
    let columns = ["longest call", "buckets", "bytes each", "calls/s", "× a hundredth of the buckets", "server"];
    bench.tables.print("memory", &columns, wanted.map(|(name, measure)| line(name, || measure(bench))));
}

/// Each tenant has one route, and so two buckets.
fn two_buckets_a_tenant(bench: &Bench, address: &str, buckets: u64) -> Workload {
    let mut workload = load::standard(address, bench.options.seconds);
    (workload.traffic.tenants, workload.traffic.routes) = (buckets / 2, 1);
    workload
}

fn allowed(service: &Service, workload: &Workload) -> anyhow::Result<Report> {
    let (report, _) = service.run_verified(2, || load::run(workload))?;
    load::ensure_allowed(&report)?;
    Ok(report)
}

fn pause(report: &Report) -> String {
    let longest = millis(report.latency(100.0));
    judged(format!("{longest:.1} ms"), "at most 5", longest <= 5.0)
}

/// A service that has been filled with buckets that outlive the run.
struct FilledService {
    service: Service,
    redis: Option<RedisServer>,
    workload: Workload,
    filling: Report,
    bytes_each: f64,
}

impl FilledService {
    fn new(bench: &Bench, in_redis: bool, buckets: u64) -> anyhow::Result<FilledService> {
        let redis = in_redis.then(RedisServer::start);
        // A stall as Redis grows should show as the longest call, and not leave buckets unmade.
        let settings = redis.iter().flat_map(|redis| [("REDIS_URL", redis.url()), ("STORE_TIMEOUT", "1s".into())]);
        let settings = Vec::from_iter(settings);
        let service = Service::start(bench, &rules::both("rate: 1000/month, burst: 100000"), &settings)?;
        let usage = || match &redis {
            Some(redis) => {
                anyhow::Ok((redis_number(redis, "used_memory")?, redis.command(&["DBSIZE"]).integer() as f64))
            }
            None => Ok((resident_bytes(service.process.pid())?, service.metrics([MEMORY_BUCKETS])[0])),
        };
        let workload = two_buckets_a_tenant(bench, &service.grpc, buckets);
        let in_flight = if in_redis { workload.in_flight } else { IN_FLIGHT_FOR_PAUSES };
        let (empty, _) = usage()?;
        let filling = allowed(&service, &load::each_tenant_once(Workload { in_flight, ..workload.clone() }))?;
        let (full, held) = usage()?;
        ensure!(held >= (filling.allowed * 2) as f64, "the store holds {held} of {buckets} buckets");
        Ok(FilledService { service, redis, workload, filling, bytes_each: (full - empty) / held })
    }

    fn throughput(&mut self) -> anyhow::Result<f64> {
        self.workload.traffic.seed = rand::random();
        Ok(allowed(&self.service, &self.workload)?.throughput())
    }
}

fn size_and_speed(bench: &Bench, in_redis: bool) -> anyhow::Result<Vec<String>> {
    let mut many = FilledService::new(bench, in_redis, bench.options.buckets)?;
    let mut few = FilledService::new(bench, in_redis, bench.options.buckets / 100)?;
    let rounds = (0..bench.rounds("memory")).map(|_| Ok((many.throughput()?, few.throughput()?)));
    let rounds = rounds.collect::<anyhow::Result<Vec<_>>>()?;
    let ratio = median(rounds.iter().map(|(many, few)| many / few));
    let version = |field| many.redis.as_ref().and_then(|redis| redis.info(field));
    let (server, most) = match (version("valkey_version"), version("redis_version")) {
        (Some(version), _) => (format!("Valkey {version}"), 140.0),
        (None, Some(version)) => (format!("Redis {version}"), 210.0),
        (None, None) => (String::new(), 100.0),
    };
    Ok(vec![
        if in_redis { format!("{:.1} ms", millis(many.filling.latency(100.0))) } else { pause(&many.filling) },
        with_commas(bench.options.buckets as f64),
        judged(format!("{:.0}", many.bytes_each), &format!("at most {most}"), many.bytes_each <= most),
        with_commas(median(rounds.iter().map(|(many, _)| *many))),
        if in_redis { judged(format!("{ratio:.2}"), "at least 0.75", ratio >= 0.75) } else { format!("{ratio:.2}") },
        server,
    ])
}

fn lifetime(bench: &Bench) -> Duration {
    Duration::from_secs(bench.options.buckets.div_ceil(BUCKETS_A_SECOND))
}

fn sweeping(bench: &Bench) -> anyhow::Result<Vec<String>> {
    let rules = rules::both(&format!("rate: 1/{}s", lifetime(bench).as_secs()));
    let service = Service::start(bench, &rules, &[])?;
    let mut workload = two_buckets_a_tenant(bench, &service.grpc, bench.options.buckets);
    allowed(&service, &load::each_tenant_once(workload.clone()))?;
    let [held] = service.metrics([MEMORY_BUCKETS]);

    (workload.traffic.distribution, workload.duration) = (Distribution::Hot, lifetime(bench) + SWEEP_TIMEOUT);
    let report = load::run(&load::open_loop(workload, bench.options.rate))?;
    load::ensure_answered(&report)?;
    let [left] = service.metrics([MEMORY_BUCKETS]);
    ensure!(left < held / 2.0, "{left} of {held} buckets were never swept");
    Ok(vec![pause(&report), format!("{} to {}", with_commas(held), with_commas(left))])
}

fn floor_pause(bench: &Bench) -> anyhow::Result<Vec<String>> {
    let (_floor, address) = service::start_floor(bench)?;
    let workload =
        Workload { in_flight: IN_FLIGHT_FOR_PAUSES, ..two_buckets_a_tenant(bench, &address, bench.options.buckets) };
    let report = load::run(&load::each_tenant_once(workload))?;
    load::ensure_allowed(&report)?;
    Ok(vec![format!("{:.1} ms", millis(report.latency(100.0)))])
}
