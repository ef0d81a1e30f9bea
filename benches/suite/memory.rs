//! Millions of live buckets: their size, their speed, and the pauses as the store grows and is swept.

use std::time::Duration;

use anyhow::ensure;
use tidegate::load::{Distribution, Plan, Report};

use crate::machine::resident_bytes;
use crate::output::{judged, line, median, millis, whole};
use crate::rig::{self, MEMORY_BUCKETS, Service, redis_number};
use crate::support::RedisServer;
use crate::{Bench, rules};

/// Few enough that the longest call is a pause, and not the queue.
const IN_FLIGHT_FOR_PAUSES: usize = 32;
/// Somewhat slower than one core makes buckets, so that all are alive together before the first expires.
const BUCKETS_A_SECOND: u64 = 200_000;
const SWEEP_PATIENCE: Duration = Duration::from_secs(20);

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
fn plan(bench: &Bench, address: &str, buckets: u64) -> Plan {
    let mut plan = rig::plan(address, bench.options.seconds);
    (plan.traffic.tenants, plan.traffic.routes) = (buckets / 2, 1);
    plan
}

fn allowed(service: &Service, plan: &Plan) -> anyhow::Result<Report> {
    let (report, _) = service.audited(2, || rig::load(plan))?;
    rig::ensure_allowed(&report)?;
    Ok(report)
}

fn pause(report: &Report) -> String {
    let longest = millis(report.latency(100.0));
    judged(format!("{longest:.1} ms"), "at most 5", longest <= 5.0)
}

/// A service whose buckets outlive the run.
struct Filled {
    service: Service,
    redis: Option<RedisServer>,
    plan: Plan,
    filling: Report,
    bytes_each: f64,
}

impl Filled {
    fn new(bench: &Bench, in_redis: bool, buckets: u64) -> anyhow::Result<Filled> {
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
        let plan = plan(bench, &service.grpc, buckets);
        let in_flight = if in_redis { plan.in_flight } else { IN_FLIGHT_FOR_PAUSES };
        let (empty, _) = usage()?;
        let filling = allowed(&service, &rig::each_tenant_once(Plan { in_flight, ..plan.clone() }))?;
        let (full, held) = usage()?;
        ensure!(held >= (filling.allowed * 2) as f64, "the store holds {held} of {buckets} buckets");
        Ok(Filled { service, redis, plan, filling, bytes_each: (full - empty) / held })
    }

    fn throughput(&mut self) -> anyhow::Result<f64> {
        self.plan.traffic.seed = rand::random();
        Ok(allowed(&self.service, &self.plan)?.throughput())
    }
}

fn size_and_speed(bench: &Bench, in_redis: bool) -> anyhow::Result<Vec<String>> {
    let mut many = Filled::new(bench, in_redis, bench.options.buckets)?;
    let mut few = Filled::new(bench, in_redis, bench.options.buckets / 100)?;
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
        whole(bench.options.buckets as f64),
        judged(format!("{:.0}", many.bytes_each), &format!("at most {most}"), many.bytes_each <= most),
        whole(median(rounds.iter().map(|(many, _)| *many))),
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
    let mut plan = plan(bench, &service.grpc, bench.options.buckets);
    allowed(&service, &rig::each_tenant_once(plan.clone()))?;
    let [held] = service.metrics([MEMORY_BUCKETS]);

    (plan.traffic.distribution, plan.duration) = (Distribution::Hot, lifetime(bench) + SWEEP_PATIENCE);
    let report = rig::load(&rig::open_loop(plan, bench.options.rate))?;
    rig::ensure_answered(&report)?;
    let [left] = service.metrics([MEMORY_BUCKETS]);
    ensure!(left < held / 2.0, "{left} of {held} buckets were never swept");
    Ok(vec![pause(&report), format!("{} to {}", whole(held), whole(left))])
}

fn floor_pause(bench: &Bench) -> anyhow::Result<Vec<String>> {
    let (_floor, address) = rig::start_floor(bench)?;
    let plan = Plan { in_flight: IN_FLIGHT_FOR_PAUSES, ..plan(bench, &address, bench.options.buckets) };
    let report = rig::load(&rig::each_tenant_once(plan))?;
    rig::ensure_allowed(&report)?;
    Ok(vec![format!("{:.1} ms", millis(report.latency(100.0)))])
}
