//! The examples while Redis stalls or is down.

use super::production::Production;
use super::*;
use crate::support::Call;

#[test]
fn refunds_of_reservations_made_in_a_stall_erase_no_earlier_usage() {
    let rules = example_rules("reserve").replace("100000/day", "1/day, burst: 100000");
    let production = Production::start(Envoy::example("envoy/reserve/envoy.yaml"), &rules);
    let (tenant, admitted) = production.run_through_outage(|run| {
        for (replica, hits) in production.replicas.iter().zip([95_000, 0]) {
            let call = Call::new("api", &format!("tenant={}", run.tenant)).hits(hits);
            replica.grpc().send(&call);
            eventually("the replica sees the usage", || replica.grpc().send(&call.clone().hits(0)).remaining() == 5000);
        }
        production.redis.freeze();
        let reserve = |_: &u8| {
            let status = run.get("/", &[("x-reply-x-unused-tokens", "3900")], 1).status;
            production.await_idle();
            status == 200
        };
        let admitted = (0..2).filter(reserve).count() as i64;
        production.redis.thaw();
        (run.tenant.clone(), admitted)
    });
    assert!(admitted > 0, "there is room for one reservation");
    let stored = || production.redis.stored_usage(&format!("{{{tenant}}}:api:tb@tokens"));
    eventually("only the unused tokens have come back", || stored() == 95_000 + 100 * admitted);
}

#[test]
fn requests_one_at_a_time_all_get_a_slot_while_redis_is_down() {
    let mut production =
        Production::start(Envoy::example("envoy/concurrency/envoy.yaml"), &example_rules("concurrency"));
    let all_show = |production: &Production, metric, value| {
        eventually(metric, || production.replicas.iter().all(|it| it.metric(metric, &[]) >= Some(value)));
    };
    all_show(&production, "tidegate_replicas", 2.0);
    production.redis.kill();
    all_show(&production, "tidegate_redis_breaker_open", 1.0);
    assert_eq!(production.run_through_outage(|run| [(); 10].map(|()| run.get("/", &[], 2).status)), [200; 10]);
}
