//! Counters of the Go service are imported once, and reading them ends.

use super::*;

const DAILY: &str = "{key: tenant, rate_limit: {unit: day, requests_per_unit: 100}}";
/// The start of the day on which the paused clock starts.
const TODAY: u64 = 1_799_971_200;

fn region_with(descriptors: &str, key: &str, hits: u64) -> Region {
    let region = Region::new(descriptors);
    region.regional.set_go_counter(key, hits);
    region
}

#[test]
fn replicas_that_ask_at_once_import_once() {
    with_paused_clock(async || {
        let region = region_with(DAILY, &format!("api_tenant_acme_{TODAY}"), 70);
        let replicas = [(); 5].map(|()| region.replica());
        replicas.iter().for_each(|replica| replica.set_trip(Trip::millis(0, 0)));
        let admitted = futures_util::future::join_all(replicas.iter().map(|it| it.admitted("tenant=acme", 20))).await;
        assert_eq!(admitted.iter().sum::<usize>(), 30);
        assert_eq!(region.regional.go_reads.get(), 5);
    });
}

#[test]
fn a_count_past_the_limit_is_capped_so_that_a_raised_limit_frees_tokens() {
    with_paused_clock(async || {
        let region = region_with(DAILY, &format!("api_tenant_acme_{TODAY}"), 5000);
        assert_eq!(region.used("tenant=acme").await, 100);
    });
}

#[test]
fn the_key_has_every_entry_and_a_shared_pattern_in_place_of_its_value() {
    with_paused_clock(async || {
        let rules = "{key: plan, descriptors: [
            {key: file, value: 'a/*', share_threshold: true, rate_limit: {unit: hour, requests_per_unit: 50}}]}";
        let region = region_with(rules, "api_plan__file_a/*_1800000000", 12);
        assert_eq!(region.used("plan=,file=a/b").await, 12);
    });
}

#[test]
fn short_windows_and_limits_are_not_read() {
    with_paused_clock(async || {
        let rules = "{key: a, rate_limit: {unit: minute, requests_per_unit: 5}}, {key: b, limits: [{rate: 5/day}]}";
        let region = region_with(rules, "api_a_x_1800000000", 5);
        assert_eq!(region.replica().admitted("a=x b=x", 9).await, 5);
        assert_eq!(region.regional.go_reads.get(), 0);
    });
}

#[test]
fn a_slow_or_lost_import_delays_no_answer_and_is_added_once() {
    let lost = |arrived| Trip::Lost { after: Duration::from_millis(50), arrived };
    for trip in [Trip::millis(300, 300), lost(true), lost(false), Trip::Refused] {
        with_paused_clock(async || {
            let region = region_with(DAILY, &format!("api_tenant_acme_{TODAY}"), 70);
            let replica = region.replica();
            replica.set_trip_of("#imported", trip);
            for _ in 0..3 {
                assert_eq!(replica.check("tenant=acme").await.errors, [None]);
            }
            sleep_millis(2000).await;
            replica.set_trip(HEALTHY);
            replica.check("tenant=acme").await;
            assert_eq!(region.used("tenant=acme").await, 74);
        });
    }
}

#[test]
fn a_bucket_that_was_reset_is_not_imported_again() {
    for imported_first in [false, true] {
        with_paused_clock(async || {
            let region = region_with(DAILY, &format!("api_tenant_acme_{TODAY}"), 70);
            if imported_first {
                assert_eq!(region.used("tenant=acme").await, 70);
            }
            region.replica().reset("tenant=acme").await;
            assert_eq!(region.used("tenant=acme").await, 0);
        });
    }
}

#[test]
fn reads_end_when_the_domain_has_no_counter_or_no_window_can_have_one() {
    with_paused_clock(async || {
        let reads_for = async |replica: &Replica, region: &Region, tenant: &str| {
            let before = region.regional.go_reads.get();
            replica.check(&format!("tenant={tenant}")).await;
            sleep_millis(100).await;
            region.regional.go_reads.get() - before
        };
        let region = region_with(DAILY, &format!("apis_tenant_acme_{TODAY}"), 70);
        let replica = region.replica();
        assert_eq!([reads_for(&replica, &region, "a").await, reads_for(&replica, &region, "b").await], [1, 0]);

        let region = region_with(DAILY, &format!("api_tenant_acme_{TODAY}"), 70);
        let replica = region.replica();
        assert_eq!([reads_for(&replica, &region, "a").await, reads_for(&replica, &region, "b").await], [1, 1]);
        assert_eq!(reads_for(&replica, &region, "b").await, 0);
        sleep_millis(86_400_000).await;
        assert_eq!(reads_for(&replica, &region, "c").await, 0);
    });
}
