//! A global budget while the global Redis is away.

use super::*;

/// The pair's own Redis is the regional one.
fn with_global_budget() -> (Pair, RedisServer, TcpProxy) {
    let global = RedisServer::start();
    let link = TcpProxy::start(global.port());
    let rules =
        "{domain: api, descriptors: [{key: tenant, limits: [{name: budget, rate: 1/day, burst: 50, scope: global}]}]}";
    let pair = Pair::start_with(Tidegate::with_rules(rules).env("REGION", "east").env("GLOBAL_REDIS_URL", link.url()));
    (pair, global, link)
}

/// Spends until the global bucket is empty and both replicas refuse.
fn spend_all(pair: &Pair, global: &RedisServer) {
    let admitted = || (0..2).map(|replica| pair.admitted(replica, &call("tenant=acme"), 10)).sum::<usize>();
    eventually("the budget is spent", || admitted() == 0 && global.stored_usage("@budget") >= 50);
    // Each replica reads an empty bucket again within a second.
    std::thread::sleep(Duration::from_millis(1500));
    eventually("no token is left", || admitted() == 0);
}

#[test]
fn a_spent_budget_stays_spent_when_the_global_redis_stops() {
    let (pair, mut global, _link) = with_global_budget();
    spend_all(&pair, &global);
    global.kill();
    for replica in 0..2 {
        eventually("the policy answers", || {
            assert_eq!(pair.admitted(replica, &call("tenant=acme"), 10), 0);
            pair.replicas[replica].metric("tidegate_store_failures_total", &[("cause", "global_unreachable")])
                > Some(20.0)
        });
    }
}

#[test]
fn a_refund_that_the_global_redis_misses_is_delivered_later() {
    let (pair, global, link) = with_global_budget();
    spend_all(&pair, &global);
    let spent = global.stored_usage("@budget");
    link.cut();
    eventually("the breaker opens", || pair.replicas[0].metric("tidegate_global_redis_breaker_open", &[]) > Some(0.0));
    pair.send(0, &call("tenant=acme").refund(20));
    link.heal();
    let delivered = || pair.replicas[0].metric("tidegate_owed_tokens_delivered_total", &[("kind", "refund")]);
    eventually("the refund is delivered", || delivered() == Some(20.0));
    eventually("the unspent tokens go back", || global.stored_usage("@budget") == spent - 20);
}
