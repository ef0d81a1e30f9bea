//! What a store is told afterwards of the calls that it missed.

use futures_util::FutureExt;

use super::*;

const QUOTA: &str = "{key: a, limits: [{rate: 100000/day, algorithm: fixed_window}]}";

#[test]
fn a_quota_is_settled_in_full_and_a_rate_is_not() {
    with_paused_clock(async || {
        let region = Region::new(
            "{key: a, limits: [{rate: 10/hour, algorithm: fixed_window}]}, {key: b, limits: [{rate: 10/59min}]}",
        );
        let replicas = [region.replica(), region.replica()];
        for replica in &replicas {
            replica.set_trip(Trip::Refused);
            assert_eq!(replica.admitted("a=1 b=1", 12).await, 10);
        }
        replicas.iter().for_each(|replica| replica.set_trip(Trip::millis(900, 900)));
        sleep_millis(3000).await;
        assert_eq!((region.used("a=1").await, region.used("b=1").await), (20, 0));
        let outage = replicas[0].engine.latest_outage().unwrap();
        assert_eq!((outage.admitted, outage.refused, outage.owed[0].delivered), (10, 2, 10));
    });
}

#[test]
fn a_token_bucket_settles_less_what_has_refilled() {
    with_paused_clock(async || {
        let region = Region::new("{key: a, limits: [{rate: 3600/hour}]}");
        let replica = region.replica();
        replica.set_trip(Trip::Refused);
        assert!(replica.hits("a=1", 1000).await.allowed());
        sleep_millis(100_500).await;
        replica.set_trip(HEALTHY);
        assert_eq!(region.used("a=1").await, 1000 - 100 - 2);
        assert_eq!(replica.dropped(OwedKind::Usage, DropCause::Expired), 100);
    });
}

#[test]
fn a_refund_that_overtakes_another_replicas_settlement_is_tried_again() {
    with_paused_clock(async || {
        let region = Region::new(QUOTA);
        let (reserving, refunding) = (region.replica(), region.replica());
        [&reserving, &refunding].iter().for_each(|replica| replica.set_trip(Trip::Refused));
        reserving.hits("a=1", 4000).await;
        refunding.hits("a=1", -1900).await;
        refunding.set_trip(HEALTHY);
        refunding.hits("a=1", -2000).await;
        sleep_millis(5000).await;
        reserving.set_trip(HEALTHY);
        assert_eq!(region.used("a=1").await, 100);

        sleep_millis(10_000).await;
        refunding.hits("a=1", -500).await;
        reserving.hits("a=1", 7).await;
        assert_eq!((region.used("a=1").await, refunding.dropped(OwedKind::Refund, DropCause::NotCharged)), (7, 400));
    });
}

#[test]
fn reports_and_releases_are_delivered_even_if_their_caller_hangs_up() {
    with_paused_clock(async || {
        let region = Region::new(
            "{key: a, limits: [{rate: 100/min, algorithm: fixed_window, charge: after}]}, {key: b, limits: [{concurrent: 1}]}",
        );
        let replica = region.replica();
        assert!(replica.check("b=1,slot=x").await.allowed());
        replica.set_trip(Trip::Refused);
        assert!(replica.hits("a=1", 70).now_or_never().is_none());
        replica.hits("a=1", 70).await;
        replica.set_trip(Trip::Lost { after: Duration::from_millis(5), arrived: false });
        replica.hits("b=1,slot=x", -1).await;
        replica.set_trip(HEALTHY);
        assert_eq!((region.used("a=1").await, region.used("b=1").await), (140, 0));
    });
}

#[test]
fn a_call_that_the_store_charged_late_is_not_settled_and_is_refunded_if_it_was_refused() {
    for (policy, expected) in [("local", 1), ("deny", 0)] {
        with_paused_clock(async || {
            let region = Region::new(&QUOTA.replace("limits", &format!("on_failure: {policy}, limits")));
            let replica = region.replica();
            replica.set_trip(Trip::millis(1, 100));
            assert_eq!(replica.admitted("a=1", 1).await as u64, expected);
            assert_eq!(region.used("a=1").await, expected, "{policy}");
        });
    }
}

#[test]
fn a_charge_of_unknown_fate_is_counted_and_not_repeated() {
    for arrived in [false, true] {
        with_paused_clock(async || {
            let region = Region::new(QUOTA);
            let replica = region.replica();
            replica.set_trip(Trip::Lost { after: Duration::from_millis(5), arrived });
            assert!(replica.hits("a=1", 9).await.allowed());
            replica.set_trip(HEALTHY);
            assert_eq!(region.used("a=1").await, if arrived { 9 } else { 0 });
            assert_eq!(replica.engine.owed_totals(OwedKind::Usage).unknown, 9);
        });
    }
}

#[test]
fn an_idempotent_check_is_charged_once_whether_its_retry_or_its_settlement_comes_first() {
    let lost = |arrived| Trip::Lost { after: Duration::from_millis(5), arrived };
    for trip in [Trip::Refused, lost(false), lost(true)] {
        for retry_after in [0, 2000] {
            with_paused_clock(async || {
                let region = Region::new(QUOTA);
                let (first, second) = (region.replica(), region.replica());
                let check = || Request { request_id: Some(b"order"), ..request("a=1") };
                first.set_trip(trip);
                assert!(first.send(check()).await.allowed());
                sleep_millis(20).await;
                first.set_trip(HEALTHY);
                sleep_millis(retry_after).await;
                assert!(second.send(check()).await.allowed());
                assert_eq!(region.used("a=1").await, 1);
            });
        }
    }
}

#[test]
fn what_is_owed_from_before_a_windows_end_or_a_reset_is_dropped() {
    for cause in [DropCause::Expired, DropCause::Reset] {
        with_paused_clock(async || {
            let region = Region::new("{key: a, limits: [{rate: 50/hour, algorithm: fixed_window}]}");
            let replica = region.replica();
            sleep_millis(3_590_000).await;
            replica.set_trip(Trip::Refused);
            assert_eq!(replica.admitted("a=1", 60).await, 50);
            sleep_millis(5).await;
            match cause {
                DropCause::Reset => region.replica().reset("a=1").await,
                _ => sleep_millis(11_000).await,
            }
            replica.set_trip(HEALTHY);
            assert_eq!((region.used("a=1").await, replica.dropped(OwedKind::Usage, cause)), (0, 50));
            replica.set_trip(Trip::Refused);
            assert_eq!(replica.admitted("a=1", 60).await, 50, "{cause:?}");
        });
    }
}

#[test]
fn an_undo_that_fails_is_delivered_later() {
    with_paused_clock(async || {
        let region = Region::new(&format!("{QUOTA}, {{key: b, limits: [{{rate: 0/day}}]}}"));
        let replica = region.replica();
        replica.regional.set_network(|it| if it.charges[0].take < 0 { Trip::Refused } else { HEALTHY });
        assert!(!replica.check("a=1 b=1").await.allowed());
        assert_eq!(region.used("a=1").await, 1);
        replica.set_trip(HEALTHY);
        assert_eq!((region.used("a=1").await, replica.engine.owed_totals(OwedKind::Refund).delivered), (0, 1));
    });
}

#[test]
fn a_replica_that_stops_sends_what_it_owes_or_counts_it_as_dropped() {
    for (trip, stored, dropped) in [(HEALTHY, 7, 0), (Trip::Refused, 0, 7)] {
        with_paused_clock(async || {
            let region = Region::new(QUOTA);
            let replica = region.replica();
            replica.set_trip(Trip::Refused);
            replica.hits("a=1", 7).await;
            replica.set_trip(trip);
            replica.limiter.close().await;
            replica.set_trip(Trip::Refused);
            assert_eq!(
                (region.used("a=1").await, replica.dropped(OwedKind::Usage, DropCause::Shutdown)),
                (stored, dropped)
            );
        });
    }
}

#[test]
fn the_policy_answers_if_deciding_a_split_request_panics() {
    for (policy, expected) in [("deny", 0), ("local", 2)] {
        with_paused_clock(async || {
            let rule = |key| format!("{{key: {key}, on_failure: {policy}, limits: [{{rate: 2/min}}]}}");
            let replica = Region::new(&[rule("a"), rule("b")].join(",")).replica();
            replica.regional.set_network(|_| std::panic::resume_unwind(Box::new("a bug")));
            assert_eq!(replica.admitted("a=1 b=1", 5).await, expected, "{policy}");
        });
    }
}

#[test]
fn a_connection_that_has_gone_silent_does_not_hold_up_settlement() {
    with_paused_clock(async || {
        let region = Region::new(QUOTA);
        let replica = region.replica();
        replica.set_trip(Trip::Refused);
        replica.hits("a=1", 7).await;
        replica.set_trip(Trip::Lost { after: Duration::from_secs(60), arrived: false });
        sleep_millis(3000).await;
        replica.set_trip(HEALTHY);
        assert_eq!(region.used("a=1").await, 7);
    });
}

#[test]
fn a_short_refund_is_dropped_after_ten_seconds_though_other_calls_keep_failing() {
    with_paused_clock(async || {
        let region = Region::new(QUOTA);
        let replica = region.replica();
        replica.set_trip_of("=other", Trip::Refused);
        replica.check("a=other").await;
        replica.hits("a=1", -500).await;
        for _ in 0..3 {
            sleep_millis(4000).await;
            replica.check("a=other").await;
        }
        replica.hits("a=1", 400).await;
        assert_eq!((region.used("a=1").await, replica.dropped(OwedKind::Refund, DropCause::NotCharged)), (400, 500));
    });
}

#[test]
fn a_token_buckets_refill_is_subtracted_once_however_its_usage_comes_to_be_owed() {
    let refuse_writes = |it: &Decision| if it.charges[0].take == 0 { HEALTHY } else { Trip::Refused };
    let networks: [fn(&Decision) -> Trip; 3] = [refuse_writes, |_| Trip::millis(30_000, 1), |_| Trip::Refused];
    for (case, network) in networks.into_iter().enumerate() {
        let (calls, idempotent) = (1000, case == 2);
        with_paused_clock(async || {
            let region = Region::new("{key: a, limits: [{rate: 3600/hour}]}");
            let replica = region.replica();
            replica.regional.set_network(network);
            let ids: Vec<_> = (0..calls).map(|id| id.to_string()).collect();
            let send = |id: &String| {
                let (replica, id) = (replica.clone(), id.clone());
                async move {
                    replica.send(Request { request_id: idempotent.then_some(id.as_bytes()), ..request("a=1") }).await
                }
            };
            assert!(futures_util::future::join_all(ids.iter().map(send)).await.iter().all(Checked::allowed));
            sleep_millis(200_000).await;
            replica.set_trip(HEALTHY);
            sleep_millis(37_000).await;
            let used = region.used("a=1").await;
            assert!((calls - 242..=calls - 205).contains(&used), "case {case}: {used} tokens in use after 240 s");
        });
    }
}

#[test]
fn several_hits_on_a_short_rate_limit_count_once_in_the_next_outage() {
    with_paused_clock(async || {
        let region = Region::new("{key: a, rate_limit: {unit: minute, requests_per_unit: 1000}}");
        let replica = region.replica();
        replica.set_trip(Trip::Refused);
        replica.hits("a=1", 400).await;
        replica.set_trip(HEALTHY);
        assert_eq!(region.used("a=1").await, 400);
        replica.set_trip(Trip::Refused);
        assert_eq!(replica.admitted("a=1", 700).await, 600);
    });
}
