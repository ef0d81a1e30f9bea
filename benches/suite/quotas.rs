//! Measures what an outage does to quotas: what is admitted meanwhile, and how soon Redis is told of it.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::loadgen::Workload;
use crate::machine::peak_bytes;
use crate::output::{judged, line, megabytes, millis, with_commas};
use crate::scenarios::ENVOY_TIMEOUT;
use crate::service::{Service, redis_number};
use crate::support::{Call, Grpc, RedisServer, eventually};
use crate::{Bench, load, rules};

const QUOTA: u64 = 100_000;
const REMAINDER: u64 = QUOTA / 100;
const REPLICAS: u64 = 3;
/// The outage lasts this many times `--seconds`, which is 30 seconds by default.
const OUTAGE_LENGTH: u32 = 20;
/// What docs/bounds.md allows for debts and for the fallback's buckets, plus an idle replica.
const STATED_MEMORY: f64 = 400e6;

pub fn run(bench: &Bench) {
    let name = |policy: &str| format!("monthly quota at 99%, {policy}");
    let policies = ["local", "share"].into_iter().filter(|policy| bench.wants("faults", &name(policy)));
    let columns = ["admitted in the outage", "most by one replica", "p99 ms", "in Redis afterwards", "settled after"];
    bench.tables.print(
        "faults: quotas",
        &columns,
        policies.map(|policy| line(&name(policy), || outage(bench, policy))),
    );

    let name = "a million owed buckets";
    let row = bench.wants("faults", name).then(|| line(name, || many_debts(bench)));
    bench.tables.print("faults: debts", &["owed buckets", "peak memory", "settled after"], row);
}

fn monthly_quota(policy: &str) -> String {
    let limit = format!("{{name: monthly, rate: {QUOTA}/month, algorithm: fixed_window}}");
    format!("{{domain: {}, on_failure: {policy}, descriptors: [{{key: tenant, limits: [{limit}]}}]}}", rules::DOMAIN)
}

fn outage(bench: &Bench, policy: &str) -> anyhow::Result<Vec<String>> {
    let redis = RedisServer::start();
    let start = |_| Service::start(bench, &monthly_quota(policy), &[("REDIS_URL", redis.url())]);
    let services = (0..REPLICAS).map(start).collect::<anyhow::Result<Vec<_>>>()?;
    for (index, service) in services.iter().enumerate() {
        eventually("the replicas count each other", || service.metrics(["tidegate_replicas"]) == [REPLICAS as f64]);
        let hits = if index == 0 { QUOTA - REMAINDER } else { 0 };
        let answer = Grpc::new(service.grpc.parse()?).send(&Call::new(rules::DOMAIN, "tenant=acme").hits(hits));
        ensure!(u64::from(answer.remaining()) == REMAINDER, "the quota is not at 99%");
    }

    let workloads = Vec::from_iter(services.iter().map(|service| {
        let mut workload =
            Workload { connections: 1, timeout: ENVOY_TIMEOUT, ..load::standard(&service.grpc, Duration::MAX) };
        workload.traffic.descriptors = load::descriptors(["tenant=acme"]);
        load::open_loop(workload, bench.options.rate / REPLICAS)
    }));
    redis.freeze();
    let run = load::run_during(&workloads, || thread::sleep(bench.options.seconds * OUTAGE_LENGTH));
    redis.thaw();
    let (back, (reports, ())) = (Instant::now(), run?);
    reports.iter().try_for_each(load::ensure_answered)?;
    let admitted: u64 = reports.iter().map(|report| report.allowed).sum();
    let expected = (QUOTA - REMAINDER + admitted) as i64;
    while redis.stored_usage("@monthly") != expected && back.elapsed() < Duration::from_secs(20) {
        thread::sleep(Duration::from_millis(10));
    }
    let (settled_after, stored) = (back.elapsed(), redis.stored_usage("@monthly"));

    let most = reports.iter().map(|report| report.allowed).max().unwrap_or(0);
    let p99 = reports.iter().map(|report| millis(report.latency(99.0))).fold(0.0, f64::max);
    let bound = if policy == "share" { REMAINDER + REPLICAS } else { REMAINDER * REPLICAS };
    Ok(vec![
        judged(with_commas(admitted as f64), &format!("at most {bound}"), admitted <= bound),
        judged(with_commas(most as f64), &format!("at most {REMAINDER}"), most <= REMAINDER),
        judged(format!("{p99:.2}"), "under 5", p99 < 5.0),
        judged(with_commas(stored as f64), &with_commas(expected as f64), stored == expected),
        judged(format!("{:.2} s", settled_after.as_secs_f64()), "under 5", settled_after.as_secs() < 5),
    ])
}

fn many_debts(bench: &Bench) -> anyhow::Result<Vec<String>> {
    let (mut redis, buckets) = (RedisServer::start(), bench.options.buckets / 10);
    let service = Service::start(bench, &monthly_quota("local"), &[("REDIS_URL", redis.url())])?;
    redis.kill();
    eventually("the breaker opens", || service.metrics(["tidegate_redis_breaker_open"]) > [0.0]);
    let mut workload = load::standard(&service.grpc, Duration::MAX);
    (workload.traffic.tenants, workload.traffic.descriptors) = (buckets, load::descriptors([load::TENANT]));
    load::ensure_allowed(&load::run(&load::each_tenant_once(workload))?)?;
    let [owed] = service.metrics(["tidegate_owed_entries"]);
    ensure!(owed == buckets as f64, "{owed} of {buckets} buckets are owed");

    redis.restart();
    let back = Instant::now();
    while service.metrics(["tidegate_owed_tokens_delivered_total"]) < [owed] {
        ensure!(back.elapsed() < Duration::from_secs(300), "the debts were not settled in five minutes");
        thread::sleep(Duration::from_millis(250));
    }
    ensure!(redis_number(&redis, "rdb_changes_since_last_save")? >= owed, "Redis was not written to");
    let peak = peak_bytes(service.process.pid())?;
    let memory = judged(megabytes(peak), &format!("under {}", megabytes(STATED_MEMORY)), peak < STATED_MEMORY);
    Ok(vec![with_commas(owed), memory, format!("{:.0} s", back.elapsed().as_secs_f64())])
}
