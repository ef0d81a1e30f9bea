//! Runs replicas under a steady load, with or without a Redis fault, and measures what they admit and how promptly.

pub mod catalog;
mod setup;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;

use self::catalog::{Comparison, Fault, Scenario};
use crate::loadgen::{Report, Workload};
use crate::output::{judged, line, millis, with_commas};
use crate::service::{REDIS_DECISIONS, STORE_FAILURES, Service};
use crate::{Bench, load, rules};

pub const ENVOY_TIMEOUT: Duration = Duration::from_millis(20);
/// A service has recovered once its failure policy has answered no call for this long. With a longer period, a stall of
/// the machine would more often be counted as part of the outage.
const QUIET_PERIOD: Duration = Duration::from_millis(250);
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(20);
const RECOVERY_POLL: Duration = Duration::from_millis(50);

const COLUMNS: [&str; 9] = [
    "calls",
    "not answered in 20 ms",
    "by the policy",
    "recovery",
    "p99 ms",
    "Redis decisions",
    "one exact bucket admits",
    "admitted",
    "bound",
];

/// The results of a scenario that the next one may be compared with.
#[derive(Clone, Copy)]
struct Figures {
    p99_millis: f64,
    redis_decisions_a_call: f64,
}

pub fn run(bench: &Bench, suite: &str, scenarios: Vec<Scenario>) {
    let wanted = |scenario: &Scenario| bench.wants(suite, scenario.name);
    let is_needed =
        |index: usize| scenarios.get(index + 1).is_some_and(|next| next.comparison.is_some() && wanted(next));
    let mut previous = None;
    let selected = scenarios.iter().enumerate().filter(|&(index, scenario)| wanted(scenario) || is_needed(index));
    let lines = selected.map(|(_, scenario)| {
        line(scenario.name, || {
            let (cells, figures) = measure(bench, scenario, previous.take())?;
            previous = Some(figures);
            Ok(cells)
        })
    });
    bench.tables.print(&format!("{suite}: {} calls a second", with_commas(bench.options.rate as f64)), &COLUMNS, lines);
}

/// Returns the calls that the failure policy answered and the decisions sent to Redis, summed over all replicas.
fn totals(services: &[Service]) -> [f64; 2] {
    let each = services.iter().map(|service| service.metrics([STORE_FAILURES, REDIS_DECISIONS]));
    each.fold([0.0; 2], |sum, own| [sum[0] + own[0], sum[1] + own[1]])
}

/// Waits for recovery, and returns how long after `since` the failure policy gave its last answer.
pub fn await_recovery(services: &[Service], since: Instant) -> anyhow::Result<Duration> {
    let (mut before, mut last_failure) = (totals(services), since);
    loop {
        thread::sleep(RECOVERY_POLL);
        let [failures, decisions] = totals(services);
        if failures > before[0] {
            last_failure = Instant::now();
        } else if last_failure.elapsed() > QUIET_PERIOD && decisions > before[1] {
            return Ok(last_failure - since);
        }
        before = [failures, decisions];
        ensure!(
            since.elapsed() < RECOVERY_TIMEOUT,
            "the policy still answers {RECOVERY_TIMEOUT:?} after Redis is back"
        );
    }
}

pub fn recovery_cell(recovery: Duration) -> String {
    judged(format!("{:.2} s", recovery.as_secs_f64()), "under 1", recovery < Duration::from_secs(1))
}

fn measure(bench: &Bench, scenario: &Scenario, previous: Option<Figures>) -> anyhow::Result<(Vec<String>, Figures)> {
    let (mut setup, phase) = ((scenario.setup)(), bench.options.seconds * 2);
    let rate = scenario.rate.unwrap_or(bench.options.rate);
    let offered = rate / scenario.tenants;
    let limit = if scenario.over_limit { offered / 2 } else { offered * 2 };
    let node =
        format!("key: tenant, on_failure: {}, limits: [{{rate: {limit}/s, {}}}]", scenario.on_failure, scenario.limit);
    let rules = format!("domain: {}\ndescriptors: [{{{node}}}]\n", rules::DOMAIN);
    let settings = setup.regions.iter().flat_map(|region| std::iter::repeat_n(region, scenario.replicas));
    let services = settings.map(|settings| Service::start(bench, &rules, settings)).collect::<Result<Vec<_>, _>>()?;
    let workloads = || {
        Vec::from_iter(services.iter().map(|service| {
            let mut workload = Workload { connections: 1, ..load::standard(&service.grpc, Duration::MAX) };
            (workload.traffic.tenants, workload.traffic.descriptors) =
                (scenario.tenants, load::descriptors([load::TENANT]));
            workload.timeout = if scenario.fault == Fault::None { workload.timeout } else { ENVOY_TIMEOUT };
            load::open_loop(workload, rate / services.len() as u64)
        }))
    };

    // The warm-up spends the burst and lets leases start. Only what it admits is counted.
    let start = Instant::now();
    let (warm_up, ()) = load::run_during(&workloads(), || thread::sleep(phase))?;
    let before = totals(&services);
    let (reports, outage) = load::run_during(&workloads(), || {
        if matches!(scenario.fault, Fault::None | Fault::Distance) {
            thread::sleep(phase * 2);
            return Ok(None);
        }
        thread::sleep(phase / 2);
        let broken = Instant::now();
        (setup.inject_fault)(&|| thread::sleep(phase));
        let down = broken.elapsed();
        let recovery = await_recovery(&services, Instant::now())?;
        thread::sleep(phase / 2);
        anyhow::Ok(Some((down + recovery, recovery)))
    })?;
    let (time, outage, after) = (start.elapsed().as_secs_f64(), outage?, totals(&services));
    let [by_policy, in_redis] = [after[0] - before[0], after[1] - before[1]];

    reports.iter().try_for_each(if scenario.over_limit { load::ensure_answered } else { load::ensure_allowed })?;
    ensure!(scenario.fault != Fault::None || by_policy == 0.0, "the failure policy answered {by_policy} calls");
    ensure!(scenario.fault != Fault::Outage || by_policy > 0.0, "no call met the fault");
    ensure!(reports.iter().all(|report| !report.unlimited), "the calls match no limit");

    let sum = |reports: &[Report], count: fn(&Report) -> u64| reports.iter().map(count).sum::<u64>() as f64;
    let (calls, late) = (sum(&reports, Report::calls), sum(&reports, |report| report.late));
    let admitted = sum(&warm_up, |report| report.allowed) + sum(&reports, |report| report.allowed);
    let tokens_a_second = (limit * scenario.tenants) as f64;
    let exact = (tokens_a_second * (1.0 + time)).min(calls + sum(&warm_up, Report::calls));
    let (down, recovery) = outage.unwrap_or_default();
    let (formula, bound) = scenario.bound.of(time, down.as_secs_f64(), recovery.as_secs_f64(), services.len() as f64);
    let bound = bound * tokens_a_second;

    let p99_millis = reports.iter().map(|report| millis(report.latency(99.0))).fold(0.0, f64::max);
    let figures = Figures { p99_millis, redis_decisions_a_call: in_redis / calls };
    let mut p99 = format!("{p99_millis:.2}");
    // A node that fails over takes its count with it.
    let mut decisions = if outage.is_none() { with_commas(in_redis) } else { String::new() };
    match scenario.comparison.zip(previous) {
        Some((Comparison::P99WithinAMillisecond, other)) => {
            p99 = judged(p99, "within 1 of the row above", p99_millis <= other.p99_millis + 1.0);
        }
        Some((Comparison::HundredTimesFewerDecisions, other)) => {
            let fewer = other.redis_decisions_a_call / figures.redis_decisions_a_call;
            decisions = judged(format!("{decisions}, {fewer:.0} times fewer"), "at least 100", fewer >= 100.0);
        }
        None => {}
    }
    let late_percent = 100.0 * late / calls;
    let mut policy = with_commas(by_policy);
    if scenario.fault == Fault::Distance {
        let percent = 100.0 * by_policy / calls;
        policy = judged(format!("{policy}, {percent:.2}%"), "under 1", percent < 1.0);
    }
    let cells = vec![
        with_commas(calls),
        outage.map(|_| judged(format!("{late_percent:.3}%"), "under 0.01", late_percent < 0.01)).unwrap_or_default(),
        policy,
        outage.map(|(_, recovery)| recovery_cell(recovery)).unwrap_or_default(),
        p99,
        decisions,
        with_commas(exact),
        judged(
            format!("{}, {:.1}%", with_commas(admitted), 100.0 * admitted / exact),
            "within the bound",
            admitted <= bound,
        ),
        format!("{formula} = {}", with_commas(bound)),
    ];
    Ok((cells, figures))
}
