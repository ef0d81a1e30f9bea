//! Sends this replica's heartbeats each second, and applies the replies: member counts and the kill switch.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{MissedTickBehavior, interval_at, timeout};
use tokio_util::sync::DropGuard;

use super::activity::rows_per_replica;
use super::keys::{FleetKeys, HeartbeatReply};
use super::member_count::MemberCount;
use super::{DomainState, Fleet, HEARTBEAT_PERIOD};
use crate::process::essential;
use crate::rules::Domain;
use crate::store::StoreError;
use crate::store::redis::{Redis, RedisStore};

/// The longest that an unresponsive Redis delays the start, before the first heartbeat's own timeout.
const CONNECT_WAIT: Duration = Duration::from_secs(2);

/// Sends the first heartbeats, and spawns the task that sends the rest. It drops `left` once it has withdrawn them.
pub(super) async fn start(fleet: Fleet, left: DropGuard) {
    let stores = fleet.0.engine.stores();
    let regional = async {
        let store = connect(stores.redis()?).await;
        send_replica_heartbeats(&fleet, &store).await;
        Some(store)
    };
    let global = async {
        let region = stores.region()?;
        let store = connect(stores.global_redis()?).await;
        send_region_heartbeats(&fleet, &store, region).await;
        Some((store, region.to_owned()))
    };
    let (regional, global) = tokio::join!(regional, global);

    essential::spawn_local("the heartbeat", async move {
        // Three loops, so that neither Redis can delay the other's heartbeats, or the sampling.
        let sampling = every_period(async || {
            fleet.0.tracker.tick(Instant::now());
            forget_unloaded(&fleet);
        });
        let replica = async {
            let Some(store) = &regional else { return };
            every_period(async || send_replica_heartbeats(&fleet, store).await).await;
        };
        let region = async {
            let Some((store, region)) = &global else { return };
            every_period(async || send_region_heartbeats(&fleet, store, region).await).await;
        };
        fleet.0.leaving.run_until_cancelled(async { tokio::join!(sampling, replica, region) }).await;

        if let Some(store) = &regional {
            let rules = fleet.rules();
            let withdraw = async |name| FleetKeys::of_replicas(store, &rules, name).withdraw(&fleet.0.id).await;
            join_all(rules.domains().iter().map(|domain| withdraw(&domain.name))).await;
        }
        drop(left);
    });
}

async fn connect(redis: &Redis) -> RedisStore {
    let store = redis.connect(None);
    wait_for_connection(&store).await;
    store
}

pub(super) async fn wait_for_connection(store: &RedisStore) {
    // A command then fails by itself if Redis is still out of reach.
    let _ = timeout(CONNECT_WAIT, store.settled()).await;
}

async fn every_period(work: impl AsyncFn()) {
    let mut ticks = interval_at(tokio::time::Instant::now() + HEARTBEAT_PERIOD, HEARTBEAT_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        work().await;
    }
}

/// Drops the state of domains that are no longer loaded. One with a kill switch is kept, in case it comes back.
fn forget_unloaded(fleet: &Fleet) {
    let rules = fleet.rules();
    let wanted = |name: &str, state: &DomainState| {
        rules.domain(name.as_bytes()).is_some() || state.switch.age(Instant::now()).is_some()
    };
    fleet.0.domains.lock().retain(|name, state| wanted(name, state));
}

async fn send_replica_heartbeats(fleet: &Fleet, store: &RedisStore) {
    let rules = fleet.rules();
    let send = async |domain: &Domain| {
        if let Err(error) = sync_domain(fleet, &FleetKeys::of_replicas(store, &rules, &domain.name), domain).await {
            tracing::debug!(domain = domain.name, fault = %error, "a heartbeat failed");
        }
    };
    join_all(rules.domains().iter().map(send)).await;
    fleet.0.engine.controls().set_replicas(member_counts(fleet, |state| &state.replicas));
}

async fn sync_domain(fleet: &Fleet, keys: &FleetKeys<'_>, domain: &Domain) -> Result<(), StoreError> {
    let (reply, switch_changed) = send_heartbeat(fleet, keys, domain).await?;
    if switch_changed {
        // Report the new value at once, since the `mode` command is waiting for every replica to confirm it.
        send_heartbeat(fleet, keys, domain).await?;
    }
    if reply.activity_request.is_some()
        && fleet.with_state(&domain.name, |state| state.answered_request != reply.activity_request)
    {
        let activity = fleet.0.tracker.activity(&domain.name, rows_per_replica(reply.members));
        keys.publish_activity(&fleet.0.id, reply.now, &activity).await?;
        fleet.with_state(&domain.name, |state| state.answered_request = reply.activity_request);
    }
    Ok(())
}

/// Sends one heartbeat, and returns the reply and whether it changed the local kill switch.
async fn send_heartbeat(
    fleet: &Fleet,
    keys: &FleetKeys<'_>,
    domain: &Domain,
) -> Result<(HeartbeatReply, bool), StoreError> {
    let report = fleet.report(domain);
    let reply = keys.heartbeat(&report.id, &serde_json::json!(report).to_string(), domain.version).await;
    fleet.with_state(&domain.name, |state| update_count(&mut state.replicas, &reply));
    let reply = reply?;
    fleet.with_state(&domain.name, |state| state.newest_version = reply.newest_version);
    let (newer, value) = fleet
        .with_switch(&domain.name, |switch| (switch.merge(reply.switch, reply.now, Instant::now()), switch.value()));
    if let Some(switch) = newer {
        keys.store_switch(switch).await?;
    }
    Ok((reply, value != report.switch))
}

async fn send_region_heartbeats(fleet: &Fleet, store: &RedisStore, region: &str) {
    let rules = fleet.rules();
    let send = async |domain: &Domain| {
        let reply = FleetKeys::of_regions(store, &rules, &domain.name).heartbeat(region, "", domain.version).await;
        fleet.with_state(&domain.name, |state| update_count(&mut state.regions, &reply));
    };
    join_all(rules.domains().iter().filter(|domain| domain.rules().any(|rule| rule.global)).map(send)).await;
    fleet.0.engine.controls().set_regions(member_counts(fleet, |state| &state.regions));
}

/// Copies one of each domain's member counts, for the limiter.
fn member_counts(fleet: &Fleet, select: fn(&DomainState) -> &MemberCount) -> HashMap<String, u32> {
    fleet.0.domains.lock().iter().map(|(name, state)| (name.clone(), select(state).count())).collect()
}

fn update_count(count: &mut MemberCount, reply: &Result<HeartbeatReply, StoreError>) {
    match reply {
        Ok(reply) => count.observe(reply.members, reply.added, Instant::now()),
        Err(_) => count.record_failure(),
    }
}
