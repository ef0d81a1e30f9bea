//! Lists the replicas, sets their kill switch and collects their traffic, for the operator's actions.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::activity::{Activity, MAX_ROWS};
use super::keys::{FleetKeys, ListReply};
use super::replica::{ReplicaReport, mark_lagging};
use super::{Fleet, KillSwitch, heartbeat};
use crate::rules::Domain;
use crate::store::StoreError;
use crate::store::redis::RedisStore;

/// How long the other replicas get to respond: a few heartbeats.
const FANOUT_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(150);

/// Queries all replicas through Redis. Without Redis, or while it is down, it reaches only this one.
pub struct FleetClient {
    fleet: Fleet,
    store: Option<RedisStore>,
}

/// A domain's live replicas.
pub struct ReplicaList {
    /// Sorted by name.
    pub replicas: Vec<ReplicaReport>,
    /// Why other replicas may be missing.
    pub error: Option<StoreError>,
}

/// Which replicas responded to a request that was sent to all of them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FanoutResult {
    pub reached: Vec<String>,
    /// The replicas that are alive but did not respond in time.
    pub silent: Vec<String>,
    /// Why the other replicas could not be asked.
    pub store_error: Option<String>,
}

impl FanoutResult {
    pub fn is_complete(&self) -> bool {
        !self.reached.is_empty() && self.silent.is_empty() && self.store_error.is_none()
    }
}

impl FleetClient {
    /// Call it inside a local runtime.
    pub fn new(fleet: Fleet) -> FleetClient {
        let store = fleet.0.engine.stores().redis().map(|redis| redis.connect(None));
        FleetClient { fleet, store }
    }

    /// This process's own view, which needs no trip to Redis.
    pub fn local(&self) -> &Fleet {
        &self.fleet
    }

    /// Resolves once the first attempt to reach Redis has succeeded or failed.
    pub async fn settled(&self) {
        if let Some(store) = &self.store {
            heartbeat::wait_for_connection(store).await;
        }
    }

    pub async fn list_replicas(&self, domain: &Domain) -> ReplicaList {
        let listed = match self.keys(domain) {
            Some(keys) => self.other_replicas(&keys, domain).await.map(|reply| reply.replicas),
            None => Ok(Vec::new()),
        };
        let (error, mut replicas) = (listed.as_ref().err().copied(), listed.unwrap_or_default());
        replicas.extend(self.fleet.id().map(|_| self.fleet.report(domain)));
        replicas.sort_by(|a, b| a.id.cmp(&b.id));
        mark_lagging(&mut replicas);
        ReplicaList { replicas, error }
    }

    /// Sets the kill switch here and in Redis, and waits for the other replicas to confirm it.
    pub async fn set_switch(&self, domain: &Domain, value: KillSwitch) -> FanoutResult {
        // Read Redis first, so that the new timestamp is later than that of any write not yet seen here.
        let mut list = self.list_replicas(domain).await;
        let switch = self.fleet.with_switch(&domain.name, |switch| {
            switch.set(value, Instant::now());
            switch.record()
        });
        let mut error = list.error;
        if let (Some(keys), Some(switch)) = (self.keys(domain), switch) {
            error = keys.store_switch(switch).await.err();
        }

        let deadline = Instant::now() + FANOUT_TIMEOUT;
        let confirmed =
            |replica: &ReplicaReport| replica.switch == value || Some(replica.id.as_str()) == self.fleet.id();
        while error.is_none() && !list.replicas.iter().all(confirmed) && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
            let latest = self.list_replicas(domain).await;
            if latest.error.is_none() {
                list = latest;
            }
        }
        let mut fanout = FanoutResult { store_error: error.map(|error| error.to_string()), ..FanoutResult::default() };
        for replica in list.replicas {
            if confirmed(&replica) { &mut fanout.reached } else { &mut fanout.silent }.push(replica.id);
        }
        fanout
    }

    /// The last minute's traffic over all replicas. They publish theirs only when asked, so this takes a heartbeat.
    pub async fn activity(&self, domain: &Domain) -> (Activity, FanoutResult) {
        let (mut sum, mut fanout) = (Activity::default(), FanoutResult::default());
        if let Err(error) = self.collect_activity(domain, &mut sum, &mut fanout).await {
            fanout.store_error = Some(error.to_string());
        }
        if let Some(id) = self.fleet.id() {
            sum.merge(self.fleet.0.tracker.activity(&domain.name, MAX_ROWS));
            fanout.reached.push(id.to_owned());
        }
        fanout.reached.sort();
        (sum, fanout)
    }

    async fn collect_activity(
        &self,
        domain: &Domain,
        sum: &mut Activity,
        fanout: &mut FanoutResult,
    ) -> Result<(), StoreError> {
        let Some(keys) = self.keys(domain) else { return Ok(()) };
        let others = self.other_replicas(&keys, domain).await?;
        fanout.silent = others.replicas.into_iter().map(|replica| replica.id).collect();
        if !fanout.silent.is_empty() {
            keys.request_activity(others.now).await?;
        }
        let deadline = Instant::now() + FANOUT_TIMEOUT;
        while !fanout.silent.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(POLL_INTERVAL).await;
            let replies = join_all(fanout.silent.iter().map(|id| keys.activity_since(id, others.now))).await;
            for (id, reply) in std::mem::take(&mut fanout.silent).into_iter().zip(replies) {
                if let Ok(Some(activity)) = reply {
                    sum.merge(activity);
                    fanout.reached.push(id);
                } else {
                    fanout.silent.push(id);
                }
            }
        }
        Ok(())
    }

    /// Lists the replicas other than this one, and brings the local kill switch up to date.
    async fn other_replicas(&self, keys: &FleetKeys<'_>, domain: &Domain) -> Result<ListReply, StoreError> {
        let mut reply = keys.list_replicas().await?;
        self.fleet.with_switch(&domain.name, |switch| switch.merge(reply.switch, reply.now, Instant::now()));
        reply.replicas.retain(|replica| replica.id != self.fleet.0.id);
        Ok(reply)
    }

    fn keys(&self, domain: &Domain) -> Option<FleetKeys<'_>> {
        Some(FleetKeys::of_replicas(self.store.as_ref()?, &self.fleet.rules(), &domain.name))
    }
}
