//! A seeded simulation that checks the books: a quota is charged what was admitted, less what is counted as dropped.

use std::cell::Cell;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::*;
use crate::limiter::OwedTotals;

const MINUTES: u64 = 12;
const QUOTAS: [&str; 5] = [
    "rate: COUNT/hour, algorithm: fixed_window",
    "rate: COUNT/hour, algorithm: sliding_window",
    "rate: COUNT/day",
    "rate: COUNT/hour, algorithm: fixed_window, charge: after",
    "rate: COUNT/month, charge: after",
];

/// The quota shares requests with a limit on slots in another partition, which refuses some of them.
fn rules(quota: &str, count: u64, policy: &str) -> String {
    let quota = quota.replace("COUNT", &count.to_string());
    format!(
        "{{key: a, on_failure: {policy}, limits: [{{{quota}}}]}}, {{key: b, limits: [{{concurrent: 3, timeout: 50min}}]}}"
    )
}

/// Puts one replica's network through a random series of faults, and heals it at the end.
async fn disturb(replica: Replica, mut random: StdRng, loses: bool, end: Instant) {
    while Instant::now() < end {
        let (mut trips, mut seconds) = (StdRng::seed_from_u64(random.random()), random.random_range(1..30));
        let stall_ends = Instant::now() + Duration::from_secs(seconds);
        match random.random_range(0..7) {
            0 => replica.set_trip(Trip::Refused),
            1 => replica.regional.set_network(move |_| Trip::Delayed {
                request: stall_ends.saturating_duration_since(Instant::now()),
                reply: Duration::from_millis(1),
            }),
            2 if loses => replica.regional.set_network(move |_| match trips.random_bool(0.1) {
                true => Trip::Lost { after: Duration::from_millis(trips.random_range(1..40)), arrived: trips.random() },
                false => HEALTHY,
            }),
            kind @ (3 | 4) => {
                let longest = if kind == 3 { 25 } else { 1500 };
                seconds += 120;
                replica
                    .regional
                    .set_network(move |_| Trip::millis(trips.random_range(1..longest), trips.random_range(1..longest)));
            }
            _ => replica.set_trip(HEALTHY),
        }
        sleep_millis(seconds * 1000).await;
    }
    replica.set_trip(HEALTHY);
}

/// One request from its arrival to its end, which another replica hears of. Returns the tokens that it really used.
async fn serve(replicas: Rc<[Replica]>, mut random: StdRng, reports: bool) -> i64 {
    let [first, last] = [(); 2].map(|()| &replicas[random.random_range(0..replicas.len())]);
    let (id, tokens) = (random.random::<u64>().to_string(), random.random_range(2..60));
    let (slot, has_slot) = (format!("b=1,slot={id}"), random.random_bool(0.5));
    let descriptors = if has_slot { format!("a=1 {slot}") } else { "a=1".to_owned() };
    let mut arrival = request(&descriptors);
    arrival.descriptors[0].hits = (!reports).then_some(tokens as u64);
    arrival.request_id = (!has_slot && random.random_bool(0.3)).then_some(id.as_bytes());
    if !first.send(arrival).await.allowed() {
        return 0;
    }
    sleep_millis(random.random_range(20..4000)).await;
    if has_slot {
        last.hits(&slot, -1).await;
    }
    let unused = if reports || random.random_bool(0.5) { 0 } else { random.random_range(1..tokens) };
    if reports || unused > 0 {
        last.hits("a=1", if reports { tokens } else { -unused }).await;
    }
    tokens - unused
}

/// Returns the totals of each kind, over all replicas.
async fn simulate(seed: u64) -> [OwedTotals; 4] {
    let mut random = StdRng::seed_from_u64(seed);
    let (quota, loses) = (QUOTAS[seed as usize % QUOTAS.len()], seed % 2 == 1);
    let policy = ["local", "share", "allow", "deny"][seed as usize / QUOTAS.len() % 4];
    let region = Region::new(&rules(quota, 5000, policy));
    let replicas: Rc<[Replica]> = (0..3).map(|_| region.replica()).collect();
    // The hour ends halfway through.
    sleep_millis((60 - MINUTES / 2) * 60_000).await;
    let end = Instant::now() + Duration::from_secs(MINUTES * 60);
    for replica in replicas.iter() {
        replica.set_fleet(3, 1);
        spawn_local(disturb(replica.clone(), StdRng::seed_from_u64(random.random()), loses, end));
    }

    let (admitted, operator) = (Rc::new(Cell::new(0)), region.replica());
    while Instant::now() < end {
        sleep_millis(random.random_range(1..1500)).await;
        match random.random_range(0..300) {
            0 => operator.reset("a=1").await,
            1 | 2 => region.rules.publish(parse_rules(&rules(quota, random.random_range(1000..12_000), policy))),
            _ => {
                let request = serve(replicas.clone(), StdRng::seed_from_u64(random.random()), quota.contains("after"));
                let admitted = admitted.clone();
                spawn_local(async move {
                    let tokens = request.await;
                    admitted.update(|sum| sum + tokens);
                });
            }
        }
    }
    sleep_millis(200_000).await;

    let totals = OwedKind::ALL.map(|kind| {
        replicas.iter().map(|replica| replica.engine.owed_totals(kind)).fold(OwedTotals::default(), |sum, it| {
            OwedTotals {
                delivered: sum.delivered + it.delivered,
                unknown: sum.unknown + it.unknown,
                dropped: std::array::from_fn(|cause| sum.dropped[cause] + it.dropped[cause]),
            }
        })
    });
    let [usage, reports, refunds, _] = totals.map(|totals| totals.dropped.iter().sum::<u64>() as i64);
    let unknown: u64 = totals[..3].iter().map(|totals| totals.unknown).sum();
    let is_quota = |key: &String| key.contains("{a=1}") && !key.contains('#');
    let stored: i64 =
        region.regional.charged.borrow().iter().filter(|(key, _)| is_quota(&key.to_string())).map(|it| it.1).sum();
    let expected = admitted.get() - usage - reports + refunds;
    let case = format!("seed {seed}, {quota}, {policy}: {stored} stored, {expected} expected, {totals:?}");
    assert!(stored.abs_diff(expected) <= unknown && stored > 1000, "{case}");
    assert!(if loses { unknown < stored as u64 / 10 } else { unknown == 0 }, "{case}");
    assert!(replicas.iter().all(|replica| replica.engine.owed_entries() == 0), "{case}");
    assert_eq!(region.used("b=1").await, 0, "every slot is released: {case}");
    totals
}

#[test]
fn stored_usage_is_admitted_usage_less_what_is_counted_as_dropped() {
    let runs: Vec<_> = (0..20).map(|seed| with_paused_clock(async || simulate(seed).await)).collect();
    let happened =
        |is_case: &dyn Fn(&OwedTotals) -> bool, kind: OwedKind| runs.iter().any(|run| is_case(&run[kind as usize]));
    assert!(OwedKind::ALL.into_iter().all(|kind| happened(&|totals| totals.delivered > 0, kind)));
    assert!(happened(&|totals| totals.unknown > 0, OwedKind::Usage));
    for cause in [DropCause::Expired, DropCause::Reset] {
        assert!(happened(&|totals| totals.dropped[cause as usize] > 0, OwedKind::Usage), "{cause:?}");
    }
}
