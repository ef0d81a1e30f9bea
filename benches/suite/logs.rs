//! Measures what a full log of 10,000 costs Redis, beside a token bucket under the same calls.

use anyhow::ensure;

use crate::load::{self, TENANT, descriptors};
use crate::loadgen::{Distribution, Workload};
use crate::output::{judged, line, median};
use crate::service::{Service, redis_number};
use crate::support::RedisServer;
use crate::{Bench, rules};

/// One row: `tenants` fill a limit of 10,000 a `period`, and then share `rate` calls a second.
struct Case {
    name: &'static str,
    tenants: u64,
    period: &'static str,
    rate: u64,
    refused: bool,
}

const CASES: [Case; 2] = [
    Case { name: "64 full logs, refused", tenants: 64, period: "year", rate: 3000, refused: true },
    Case { name: "one full log, admitted", tenants: 1, period: "5s", rate: 1800, refused: false },
];

pub fn run(bench: &Bench) {
    let wanted = CASES.iter().filter(|case| bench.wants("logs", case.name));
    let columns = ["Redis µs a call", "with a token bucket", "× a token bucket"];
    bench.tables.print("logs", &columns, wanted.map(|case| line(case.name, || compare(bench, case))));
}

fn compare(bench: &Bench, case: &Case) -> anyhow::Result<Vec<String>> {
    let (log, bucket) = (redis_micros(bench, case, "sliding_log")?, redis_micros(bench, case, "token_bucket")?);
    let ratio = judged(format!("{:.2}", log / bucket), "at most 3", log <= 3.0 * bucket);
    Ok(vec![format!("{log:.1}"), format!("{bucket:.1}"), ratio])
}

/// Redis's CPU time for each call.
fn redis_micros(bench: &Bench, case: &Case, algorithm: &str) -> anyhow::Result<f64> {
    let redis = RedisServer::start();
    let rules = rules::both(&format!("algorithm: {algorithm}, rate: 10000/{}", case.period));
    let service = Service::start(bench, &rules, &[("REDIS_URL", redis.url()), ("STORE_TIMEOUT", "1s".into())])?;
    let mut workload = load::standard(&service.grpc, bench.options.seconds);
    (workload.traffic.descriptors, workload.traffic.tenants) = (descriptors([TENANT]), case.tenants);
    workload.traffic.distribution = Distribution::Sequential;
    let paced = load::open_loop(workload.clone(), case.rate);
    let filling = if case.refused { workload } else { paced.clone() };
    load::run(&Workload {
        calls: Some(case.tenants * 10_000),
        duration: std::time::Duration::from_secs(120),
        ..filling
    })?;

    let cpu = || anyhow::Ok(redis_number(&redis, "used_cpu_user")? + redis_number(&redis, "used_cpu_sys")?);
    let round = |_| {
        let before = cpu()?;
        let (report, _) = service.run_verified(1, || load::run(&paced))?;
        let expected = if case.refused { report.refused } else { report.allowed };
        ensure!(expected == report.answered(), "{} of {} calls were refused", report.refused, report.answered());
        Ok((cpu()? - before) * 1e6 / report.answered() as f64)
    };
    Ok(median((0..bench.rounds("logs")).map(round).collect::<anyhow::Result<Vec<_>>>()?))
}
