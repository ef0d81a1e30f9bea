use std::time::Duration;

use super::ledger::{Ledger, Shortage, Step};
use super::{LeaseTier, SECOND};
use crate::bucket::{Algorithm, Limit, Period};
use crate::limiter::standing::{Level, Standing};

/// Ten tokens a second, with a burst of 1,000, and one call seen.
fn ledger(tier: LeaseTier) -> Ledger {
    let limit = Limit::new(Algorithm::TokenBucket, 10, Period::Micros(SECOND as u64), Some(1000));
    let mut ledger = Ledger::new(tier, limit, 1, 100.0, 0, 1);
    ledger.note_demand(1, 1, 0);
    ledger
}

/// Answers the renewal that is due from a bucket that holds `available`, and returns what was asked.
fn renew(ledger: &mut Ledger, available: i64, next_token: Duration, now: i64) -> i64 {
    let Step::Renew { tokens, .. } = ledger.next_step(1, now) else { panic!("a renewal is due") };
    let taken = tokens.min(available);
    let level = Some(Level { left: (available - taken) as u64, ..Level::default() });
    ledger.renewed(tokens, Some(&Standing { taken, level, wait: Some(next_token), ..Standing::passed() }), now);
    tokens
}

#[test]
fn the_wait_of_an_empty_bucket_grows_with_the_charge() {
    let mut ledger = ledger(LeaseTier::Replica);
    renew(&mut ledger, 0, Duration::from_millis(100), 0);
    assert_eq!(ledger.spend(400, 400, 0), Err(Shortage::Empty(40 * SECOND)));
    assert!(matches!(ledger.spend(1, 1, 0), Err(Shortage::Empty(..=SECOND))));
}

#[test]
fn a_costly_charge_among_cheap_ones_gets_its_renewal() {
    let mut ledger = ledger(LeaseTier::Region);
    renew(&mut ledger, 1000, Duration::ZERO, 0);
    ledger.note_demand(700, 700, 1);
    assert_eq!(ledger.shortage(700, 1), Shortage::Renewing);
    ledger.note_demand(1, 1, 2);
    renew(&mut ledger, 800, Duration::ZERO, 2);
    assert_eq!(ledger.spend(700, 700, 3), Ok(()));
}

#[test]
fn an_idle_region_remembers_that_the_global_bucket_is_empty() {
    let mut ledger = ledger(LeaseTier::Region);
    renew(&mut ledger, 0, Duration::from_secs(3600), 0);
    assert_eq!(ledger.next_step(1, 60 * SECOND), Step::SleepUntil(3600 * SECOND));
    assert_eq!(ledger.shortage(1, 600 * SECOND), Shortage::Empty(3000 * SECOND));
    assert_eq!(ledger.next_step(1, 3600 * SECOND), Step::Close { unspent: 0, owed: 0 });
}

#[test]
fn a_trickle_keeps_a_regions_lease_open_and_returns_what_it_does_not_need() {
    let mut ledger = ledger(LeaseTier::Region);
    let leased = renew(&mut ledger, 1000, Duration::ZERO, 0);
    ledger.note_demand(1, 1, 9 * SECOND);
    let Step::Return(excess) = ledger.next_step(1, 10 * SECOND) else { panic!("it must shrink") };
    assert!((leased - 10..leased).contains(&excess), "{excess} of {leased}");
    assert_eq!(ledger.spend(1, 1, 11 * SECOND), Ok(()));
}
