//! What a replica does each second.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{MissedTickBehavior, interval_at, timeout};
use tokio_util::sync::DropGuard;

use super::activity::rows_for_each;
use super::board::{Board, Echo};
use super::census::Census;
use super::{DomainState, Fleet, PERIOD};
use crate::rules::Domain;
use crate::store::StoreError;
use crate::store::redis::{Redis, RedisStore};

/// The longest that an unresponsive Redis delays the start, before the first heartbeat's own timeout.
const CONNECT_WAIT: Duration = Duration::from_secs(2);

/// Resolves after the first heartbeats. `left` is dropped once they have been withdrawn.
pub(super) async fn start(fleet: Fleet, left: DropGuard) {
    let engine = fleet.0.engine.clone();
    let home = async {
        let store = connect(engine.stores().redis()?).await;
        beat_replica(&fleet, &store).await;
        Some(store)
    };
    let global = async {
        let region = engine.stores().region()?;
        let store = connect(engine.stores().global_redis()?).await;
        beat_region(&fleet, &store, region).await;
        Some((store, region.to_owned()))
    };
    let (home, global) = tokio::join!(home, global);

    tokio::task::spawn_local(async move {
        // Three loops, so that neither Redis can delay the other's heartbeats, or the sampling.
        let sampling = repeat(async || {
            fleet.0.recorder.tick(Instant::now());
            forget_unloaded(&fleet);
        });
        let replica = async {
            let Some(store) = &home else { return };
            repeat(async || beat_replica(&fleet, store).await).await;
        };
        let region = async {
            let Some((store, region)) = &global else { return };
            repeat(async || beat_region(&fleet, store, region).await).await;
        };
        fleet.0.leaving.run_until_cancelled(async { tokio::join!(sampling, replica, region) }).await;

        if let Some(store) = &home {
            let rules = engine.rules().current().clone();
            let withdraw = async |name| Board::of_replicas(store, &rules, name).withdraw(&fleet.0.id).await;
            join_all(rules.domains().iter().map(|domain| withdraw(&domain.name))).await;
        }
        drop(left);
    });
}

async fn connect(redis: &Redis) -> RedisStore {
    let store = redis.connect(None);
    settle(&store).await;
    store
}

pub(super) async fn settle(store: &RedisStore) {
    // A command then fails by itself if Redis is still out of reach.
    let _ = timeout(CONNECT_WAIT, store.settled()).await;
}

async fn repeat(work: impl AsyncFn()) {
    let mut ticks = interval_at(tokio::time::Instant::now() + PERIOD, PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        work().await;
    }
}

/// A kill switch is kept, in case its domain comes back.
fn forget_unloaded(fleet: &Fleet) {
    let rules = fleet.0.engine.rules().current();
    let wanted = |name: &str, state: &DomainState| {
        rules.domain(name.as_bytes()).is_some() || state.switch.age(Instant::now()).is_some()
    };
    fleet.0.domains.lock().retain(|name, state| wanted(name, state));
}

async fn beat_replica(fleet: &Fleet, store: &RedisStore) {
    let rules = fleet.0.engine.rules().current().clone();
    let beat = async |domain: &Domain| {
        if let Err(fault) = beat_domain(fleet, &Board::of_replicas(store, &rules, &domain.name), domain).await {
            tracing::debug!(domain = domain.name, %fault, "a heartbeat failed");
        }
    };
    join_all(rules.domains().iter().map(beat)).await;
    fleet.0.engine.controls().set_replicas(counts(fleet, |state| &state.replicas));
}

async fn beat_domain(fleet: &Fleet, board: &Board<'_>, domain: &Domain) -> Result<(), StoreError> {
    let (echo, switch_moved) = exchange(fleet, board, domain).await?;
    if switch_moved {
        // Whoever turned it is waiting to hear that it has arrived.
        exchange(fleet, board, domain).await?;
    }
    if echo.asked.is_some() && fleet.with_state(&domain.name, |state| state.answered != echo.asked) {
        let activity = fleet.0.recorder.activity(&domain.name, rows_for_each(echo.members));
        board.publish_activity(&fleet.0.id, echo.now, &activity).await?;
        fleet.with_state(&domain.name, |state| state.answered = echo.asked);
    }
    Ok(())
}

/// One heartbeat. Also says whether it moved our kill switch.
async fn exchange(fleet: &Fleet, board: &Board<'_>, domain: &Domain) -> Result<(Echo, bool), StoreError> {
    let report = fleet.report(domain);
    let echo = board.heartbeat(&report.id, &serde_json::json!(report).to_string(), domain.version).await;
    fleet.with_state(&domain.name, |state| count(&mut state.replicas, &echo));
    let echo = echo?;
    fleet.with_state(&domain.name, |state| state.newest_version = echo.newest_version);
    let (newer, position) = fleet
        .with_switch(&domain.name, |switch| (switch.merge(echo.switch, echo.now, Instant::now()), switch.position()));
    if let Some(switch) = newer {
        board.offer(switch).await?;
    }
    Ok((echo, position != report.switch))
}

async fn beat_region(fleet: &Fleet, store: &RedisStore, region: &str) {
    let rules = fleet.0.engine.rules().current().clone();
    let beat = async |domain: &Domain| {
        let echo = Board::of_regions(store, &rules, &domain.name).heartbeat(region, "", domain.version).await;
        fleet.with_state(&domain.name, |state| count(&mut state.regions, &echo));
    };
    join_all(rules.domains().iter().filter(|domain| domain.rules().any(|rule| rule.global)).map(beat)).await;
    fleet.0.engine.controls().set_regions(counts(fleet, |state| &state.regions));
}

fn count(census: &mut Census, echo: &Result<Echo, StoreError>) {
    match echo {
        Ok(echo) => census.observe(echo.members, echo.added, Instant::now()),
        Err(_) => census.interrupt(),
    }
}

fn counts(fleet: &Fleet, census: fn(&DomainState) -> &Census) -> HashMap<String, u32> {
    fleet.0.domains.lock().iter().map(|(name, state)| (name.clone(), census(state).count())).collect()
}
