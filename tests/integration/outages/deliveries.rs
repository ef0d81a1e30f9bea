//! Reports and releases reach Redis however late, and slots lock nobody out meanwhile.

use super::*;

const SLOTS: &str = "{key: tenant, limits: [{concurrent: 4, timeout: 5min}]}";

fn slot(id: usize) -> Call {
    call(&format!("tenant=acme,slot={id}"))
}

#[test]
fn releases_that_fall_in_a_dropped_connection_free_their_slots() {
    let pair = Pair::start(SLOTS);
    // A slot that the policy admits is not in Redis, so this goes on until four are.
    let mut held = 0;
    eventually("four slots are taken", || {
        held += 1;
        !pair.send(held % 2, &slot(held)).allowed()
    });
    pair.proxy.cut();
    (1..held).for_each(|id| _ = pair.send((id + 1) % 2, &slot(id).refund(1)));
    pair.proxy.heal();
    pair.wait_until_both_see("tenant=acme", 4);
}

#[test]
fn every_report_in_a_freeze_is_counted() {
    let pair = Pair::start(
        "{key: tenant, limits: [{name: tokens, rate: 1000000/day, algorithm: fixed_window, charge: after}]}",
    );
    pair.redis.freeze();
    let (frozen, mut reports) = (std::time::Instant::now(), 0);
    while frozen.elapsed() < Duration::from_secs(1) || reports < 200 {
        assert!(pair.send(reports % 2, &call("tenant=acme").hits(3)).allowed());
        reports += 1;
    }
    pair.redis.thaw();
    pair.wait_for_usage("@tokens", 3 * reports as i64);
    assert!(pair.replicas.iter().all(|it| it.metric("tidegate_owed_tokens_unknown_total", &[]).unwrap_or(0.0) == 0.0));
}

#[test]
fn requests_one_at_a_time_all_pass_though_each_release_reaches_the_other_replica() {
    let pair = Pair::start(SLOTS);
    pair.cut();
    for id in 0..12 {
        assert!(pair.send(0, &slot(id)).allowed(), "request {id}");
        pair.send(1, &slot(id).refund(1));
    }
}
