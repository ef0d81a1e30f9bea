//! The fallback starts from what the store last said.

use super::*;

const ALGORITHMS: [&str; 4] = ["token_bucket", "fixed_window", "sliding_window", "sliding_log"];

fn region(rate: &str, algorithm: &str, policy: &str) -> Region {
    Region::new(&format!("{{key: a, on_failure: {policy}, limits: [{{rate: {rate}, algorithm: {algorithm}}}]}}"))
}

#[test]
fn an_outage_admits_what_was_left_or_a_share_of_it() {
    for algorithm in ALGORITHMS {
        for (policy, expected) in [("local", 30), ("share", 10)] {
            with_paused_clock(async || {
                let replica = region("1000/month", algorithm, policy).replica();
                replica.set_fleet(3, 1);
                assert!(replica.hits("a=1", 970).await.allowed());
                replica.set_trip(Trip::Refused);
                assert_eq!(replica.admitted("a=1", 100).await, expected, "{algorithm}, {policy}");
            });
        }
    }
}

#[test]
fn the_fallback_sees_a_reset_a_refund_and_an_edit() {
    with_paused_clock(async || {
        let region = region("100/month", "fixed_window", "local");
        let replica = region.replica();
        let in_outage = async |calls| {
            replica.set_trip(Trip::Refused);
            let admitted = replica.admitted("a=1", calls).await;
            replica.set_trip(HEALTHY);
            sleep_millis(1000).await;
            admitted
        };
        assert_eq!((replica.admitted("a=1", 95).await, in_outage(10).await), (95, 5));
        replica.hits("a=1", -20).await;
        assert_eq!(in_outage(30).await, 20);
        region.rules.publish(parse_rules("{key: a, limits: [{rate: 110/month, algorithm: fixed_window}]}"));
        assert_eq!(in_outage(30).await, 10);
        replica.reset("a=1").await;
        assert_eq!(in_outage(200).await, 110);
    });
}

#[test]
fn a_late_reading_does_not_replace_a_newer_one() {
    with_paused_clock(async || {
        let replica = region("100/month", "fixed_window", "local").replica();
        replica.set_trip(Trip::millis(1, 500));
        assert!(replica.check("a=1").await.allowed());
        replica.set_trip(HEALTHY);
        assert!(replica.hits("a=1", 90).await.allowed());
        sleep_millis(1000).await;
        replica.set_trip(Trip::Refused);
        assert_eq!(replica.admitted("a=1", 100).await, 9);
    });
}

#[test]
fn a_rate_holds_while_the_store_answers_only_now_and_then() {
    for algorithm in ALGORITHMS {
        with_paused_clock(async || {
            let (replica, mut calls) = (region("100/30min", algorithm, "local").replica(), 0);
            replica.regional.set_network(move |_| {
                calls += 1;
                if calls % 20 == 0 { HEALTHY } else { Trip::Refused }
            });
            // The store itself admits each of its 50 calls, since it is not told of the others.
            let admitted = replica.admitted("a=1", 1000).await;
            assert!((100..=150).contains(&admitted), "{algorithm}: {admitted}");
        });
    }
}

#[test]
fn a_locked_login_stays_locked_until_its_wait_is_over() {
    with_paused_clock(async || {
        let replica = region("5/15min", "sliding_log", "local").replica();
        assert_eq!(replica.admitted("a=1", 6).await, 5);
        replica.set_trip(Trip::Refused);
        sleep_millis(14 * 60_000).await;
        assert_eq!(replica.admitted("a=1", 6).await, 0);
        sleep_millis(62_000).await;
        assert_eq!(replica.admitted("a=1", 6).await, 5);
    });
}

#[test]
fn only_a_replica_that_knows_it_is_alone_counts_slots_in_memory() {
    for (replicas, expected) in [(1, 2), (2, 5), (0, 5)] {
        with_paused_clock(async || {
            let replica = Region::new("{key: a, limits: [{concurrent: 2}]}").replica();
            replica.set_fleet(replicas, 1);
            replica.set_trip(Trip::Refused);
            assert_eq!(replica.admitted("a=1", 5).await, expected, "{replicas} replicas");
        });
    }
}
