//! A global budget stays one budget through probes, outages and a full table of leases.

use super::*;

const BUDGET: &str = "{key: a, limits: [{rate: 1/day, burst: 50, scope: global}]}";

#[test]
fn probes_alone_lose_no_tokens() {
    with_paused_clock(async || {
        let region = Region::new(BUDGET);
        let replica = region.replica();
        for _ in 0..70 {
            assert!(replica.hits("a=1", 0).await.allowed());
            sleep_millis(1000).await;
            region.regional.sweep();
        }
        assert_eq!(replica.admitted("a=1", 100).await, 50);
    });
}

#[test]
fn a_region_that_is_cut_off_starts_from_the_last_reading_and_settles_afterwards() {
    with_paused_clock(async || {
        let region = Region::new(BUDGET);
        let replicas = [region.replica(), region.replica()];
        assert_eq!(replicas[0].admitted("a=1", 30).await, 30);
        sleep_millis(15_000).await;
        assert!(replicas[1].hits("a=1", 0).await.allowed());
        sleep_millis(15_000).await;
        let mut admitted = 0;
        for replica in &replicas {
            replica.global.set_network(|_| Trip::Refused);
            admitted += replica.admitted("a=1", 15).await;
        }
        assert_eq!(admitted, 20);
        replicas.iter().for_each(|replica| replica.global.set_network(|_| HEALTHY));
        assert_eq!((region.used("a=1").await, replicas[0].admitted("a=1", 5).await), (50, 0));
    });
}

#[test]
fn a_bucket_that_gets_no_lease_is_still_charged_in_a_distant_store() {
    for rate in ["1/day", "1/min"] {
        with_paused_clock(async || {
            let first = Region::new(&BUDGET.replace("1/day", rate));
            let mut admitted = 0;
            for replica in [first.replica(), first.neighbour().replica()] {
                replica.global.set_network(|_| Trip::millis(40, 40));
                let fill: Vec<String> = (0..2000).map(|tenant| format!("a=other-{tenant}")).collect();
                futures_util::future::join_all(fill.iter().map(|descriptor| replica.check(descriptor))).await;
                sleep_millis(1500).await;
                for _ in 0..30 {
                    admitted += replica.admitted("a=1", 1).await;
                    sleep_millis(200).await;
                }
            }
            assert!((50..=52).contains(&admitted), "{rate}: {admitted}");
            assert_eq!(first.used("a=1").await, admitted as u64, "{rate}");
        });
    }
}

#[test]
fn a_refund_that_the_global_store_misses_is_delivered_later() {
    with_paused_clock(async || {
        let region = Region::new(BUDGET);
        let replica = region.replica();
        assert_eq!(replica.admitted("a=1", 60).await, 50);
        replica.global.set_network(|_| Trip::Refused);
        replica.hits("a=1", -20).await;
        sleep_millis(15_000).await;
        replica.global.set_network(|_| HEALTHY);
        assert_eq!(region.used("a=1").await, 30);
    });
}

#[test]
fn a_lowered_limit_does_not_spend_the_pool_that_the_old_one_filled() {
    with_paused_clock(async || {
        let rules = |count| format!("{{key: a, limits: [{{rate: {count}/h, scope: global}}]}}");
        let region = Region::new(&rules(100_000));
        let replicas = [region.replica(), region.replica()];
        assert_eq!(replicas[0].admitted("a=1", 222).await, 222);
        region.rules.publish(parse_rules(&rules(5)));
        let admitted = replicas[1].admitted("a=1", 50).await + replicas[0].admitted("a=1", 50).await;
        // The first call and the region's share pass, and the tokens that go back can refill the bucket once.
        assert!(admitted <= 1 + 5 + 5, "{admitted}");
    });
}
