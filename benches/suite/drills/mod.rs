//! Replicas under a steady load, with or without a fault: what they answer in time, and what they admit.

pub mod catalog;
mod stage;

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use tidegate::load::{self, DescriptorPattern, Plan, Report};

use self::catalog::{Comparison, Drill, Fault};
use crate::output::{judged, line, millis, whole};
use crate::rig::{self, REDIS_DECISIONS, STORE_FAILURES, Service};
use crate::{Bench, rules};

pub const ENVOY_TIMEOUT: Duration = Duration::from_millis(20);
/// A service has recovered once the policy has answered nothing for this long. Any longer, and a stall of the machine
/// would more often be taken for the end of the outage.
const QUIET: Duration = Duration::from_millis(250);
const RECOVERY_PATIENCE: Duration = Duration::from_secs(20);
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

/// What the next drill is compared with.
#[derive(Clone, Copy)]
struct Figures {
    p99_millis: f64,
    redis_decisions_a_call: f64,
}

pub fn run(bench: &Bench, suite: &str, drills: Vec<Drill>) {
    let wanted = |drill: &Drill| bench.wants(suite, drill.name);
    let is_needed = |index: usize| drills.get(index + 1).is_some_and(|next| next.comparison.is_some() && wanted(next));
    let mut previous = None;
    let selected = drills.iter().enumerate().filter(|&(index, drill)| wanted(drill) || is_needed(index));
    let lines = selected.map(|(_, drill)| {
        line(drill.name, || {
            let (cells, figures) = perform(bench, drill, previous.take())?;
            previous = Some(figures);
            Ok(cells)
        })
    });
    bench.tables.print(&format!("{suite}: {} calls a second", whole(bench.options.rate as f64)), &COLUMNS, lines);
}

/// Runs each plan on a thread of its own for as long as `meanwhile` takes.
pub fn under_load<T>(plans: &[Plan], meanwhile: impl FnOnce() -> T) -> anyhow::Result<(Vec<Report>, T)> {
    /// Also on a panic, so that the threads end.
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
        let loads = Vec::from_iter(plans.iter().map(|plan| scope.spawn(move || load::run(plan, until_done))));
        let result = meanwhile();
        drop(finish);
        let reports = loads.into_iter().map(|load| Ok(load.join().map_err(|_| anyhow!("the load panicked"))??));
        Ok((reports.collect::<anyhow::Result<_>>()?, result))
    })
}

/// The calls that the policy answered and the decisions sent to Redis, over all replicas.
fn totals(services: &[Service]) -> [f64; 2] {
    let each = services.iter().map(|service| service.metrics([STORE_FAILURES, REDIS_DECISIONS]));
    each.fold([0.0; 2], |sum, own| [sum[0] + own[0], sum[1] + own[1]])
}

/// How long after `since` the policy gave its last answer, to within a poll.
pub fn await_recovery(services: &[Service], since: Instant) -> anyhow::Result<Duration> {
    let (mut before, mut last_failure) = (totals(services), since);
    loop {
        thread::sleep(RECOVERY_POLL);
        let [failures, decisions] = totals(services);
        if failures > before[0] {
            last_failure = Instant::now();
        } else if last_failure.elapsed() > QUIET && decisions > before[1] {
            return Ok(last_failure - since);
        }
        before = [failures, decisions];
        ensure!(
            since.elapsed() < RECOVERY_PATIENCE,
            "the policy still answers {RECOVERY_PATIENCE:?} after Redis is back"
        );
    }
}

pub fn recovery_cell(recovery: Duration) -> String {
    judged(format!("{:.2} s", recovery.as_secs_f64()), "under 1", recovery < Duration::from_secs(1))
}

fn perform(bench: &Bench, drill: &Drill, previous: Option<Figures>) -> anyhow::Result<(Vec<String>, Figures)> {
    let (mut stage, phase) = ((drill.stage)(), bench.options.seconds * 2);
    let offered = bench.options.rate / drill.tenants;
    let limit = if drill.over_limit { offered / 2 } else { offered * 2 };
    let node = format!("key: tenant, on_failure: {}, limits: [{{rate: {limit}/s, {}}}]", drill.on_failure, drill.limit);
    let rules = format!("domain: {}\ndescriptors: [{{{node}}}]\n", rules::DOMAIN);
    let settings = stage.regions.iter().flat_map(|region| std::iter::repeat_n(region, drill.replicas));
    let services = settings.map(|settings| Service::start(bench, &rules, settings)).collect::<Result<Vec<_>, _>>()?;
    let plans = || {
        Vec::from_iter(services.iter().map(|service| {
            let mut plan = Plan { connections: 1, ..rig::plan(&service.grpc, Duration::MAX) };
            (plan.traffic.tenants, plan.traffic.descriptors) =
                (drill.tenants, rig::descriptors([DescriptorPattern::TENANT]));
            plan.timeout = if drill.fault == Fault::None { plan.timeout } else { ENVOY_TIMEOUT };
            rig::open_loop(plan, bench.options.rate / services.len() as u64)
        }))
    };

    // The warm-up spends the burst and lets leases start. Only what it admits is counted.
    let start = Instant::now();
    let (warm_up, ()) = under_load(&plans(), || thread::sleep(phase))?;
    let before = totals(&services);
    let (reports, outage) = under_load(&plans(), || {
        if drill.fault == Fault::None {
            thread::sleep(phase * 2);
            return Ok(None);
        }
        thread::sleep(phase / 2);
        let broken = Instant::now();
        (stage.fault)(&|| thread::sleep(phase));
        let down = broken.elapsed();
        let recovery = await_recovery(&services, Instant::now())?;
        thread::sleep(phase / 2);
        anyhow::Ok(Some((down + recovery, recovery)))
    })?;
    let (time, outage, after) = (start.elapsed().as_secs_f64(), outage?, totals(&services));
    let [by_policy, in_redis] = [after[0] - before[0], after[1] - before[1]];

    reports.iter().try_for_each(if drill.over_limit { rig::ensure_answered } else { rig::ensure_allowed })?;
    ensure!(drill.fault != Fault::None || by_policy == 0.0, "the failure policy answered {by_policy} calls");
    ensure!(drill.fault != Fault::Outage || by_policy > 0.0, "no call met the fault");
    ensure!(reports.iter().all(|report| !report.unlimited), "the calls match no limit");

    let sum = |reports: &[Report], count: fn(&Report) -> u64| reports.iter().map(count).sum::<u64>() as f64;
    let (calls, late) = (sum(&reports, Report::calls), sum(&reports, |report| report.late));
    let admitted = sum(&warm_up, |report| report.allowed) + sum(&reports, |report| report.allowed);
    let tokens_a_second = (limit * drill.tenants) as f64;
    let exact = (tokens_a_second * (1.0 + time)).min(calls + sum(&warm_up, Report::calls));
    let (down, recovery) = outage.unwrap_or_default();
    let (formula, bound) = drill.bound.of(time, down.as_secs_f64(), recovery.as_secs_f64(), services.len() as f64);
    let bound = bound * tokens_a_second;

    let p99_millis = reports.iter().map(|report| millis(report.latency(99.0))).fold(0.0, f64::max);
    let figures = Figures { p99_millis, redis_decisions_a_call: in_redis / calls };
    let mut p99 = format!("{p99_millis:.2}");
    // A node that fails over takes its count with it.
    let mut decisions = if outage.is_none() { whole(in_redis) } else { String::new() };
    match drill.comparison.zip(previous) {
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
    let cells = vec![
        whole(calls),
        outage.map(|_| judged(format!("{late_percent:.3}%"), "under 0.01", late_percent < 0.01)).unwrap_or_default(),
        whole(by_policy),
        outage.map(|(_, recovery)| recovery_cell(recovery)).unwrap_or_default(),
        p99,
        decisions,
        whole(exact),
        judged(format!("{}, {:.1}%", whole(admitted), 100.0 * admitted / exact), "within the bound", admitted <= bound),
        format!("{formula} = {}", whole(bound)),
    ];
    Ok((cells, figures))
}
