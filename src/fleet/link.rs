//! An operator's view of the fleet, and hand on its kill switch.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::activity::{Activity, MAX_ROWS};
use super::board::{Board, Roster};
use super::replica::{ReplicaReport, mark_lagging};
use super::{Fleet, Position, heartbeat};
use crate::rules::Domain;
use crate::store::StoreError;
use crate::store::redis::RedisStore;

/// How long the other replicas get to respond: a few heartbeats.
const PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(150);

/// Stays on its thread. Without Redis, or while it is down, the fleet is this replica alone.
pub struct Link {
    fleet: Fleet,
    store: Option<RedisStore>,
}

pub struct Members {
    /// Sorted by name.
    pub replicas: Vec<ReplicaReport>,
    /// Why others may be missing.
    pub fault: Option<StoreError>,
}

/// How far a request to every replica got.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Spread {
    pub reached: Vec<String>,
    /// Alive, but did not respond in time.
    pub silent: Vec<String>,
    /// Why the other replicas could not be asked.
    pub store_error: Option<String>,
}

impl Spread {
    pub fn is_complete(&self) -> bool {
        !self.reached.is_empty() && self.silent.is_empty() && self.store_error.is_none()
    }
}

pub struct FleetActivity {
    pub activity: Activity,
    pub spread: Spread,
}

impl Link {
    /// Call it inside a local runtime.
    pub fn new(fleet: Fleet) -> Link {
        let store = fleet.0.engine.stores().redis().map(|redis| redis.connect(None));
        Link { fleet, store }
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// Resolves once the first attempt to reach Redis has succeeded or failed.
    pub async fn settled(&self) {
        if let Some(store) = &self.store {
            heartbeat::settle(store).await;
        }
    }

    pub async fn members(&self, domain: &Domain) -> Members {
        let (mut replicas, fault) = match self.board(domain) {
            Some(board) => match self.others(&board, domain).await {
                Ok(roster) => (roster.replicas, None),
                Err(fault) => (Vec::new(), Some(fault)),
            },
            None => (Vec::new(), None),
        };
        replicas.extend(self.fleet.id().map(|_| self.fleet.report(domain)));
        replicas.sort_by(|a, b| a.id.cmp(&b.id));
        mark_lagging(&mut replicas);
        Members { replicas, fault }
    }

    /// Turns the kill switch here and in Redis, and waits for the other replicas to follow.
    pub async fn turn_switch(&self, domain: &Domain, position: Position) -> Spread {
        // Reading first dates this turn after any that we had not heard of yet.
        let mut members = self.members(domain).await;
        let switch = self.fleet.with_switch(&domain.name, |switch| {
            switch.turn(position, Instant::now());
            switch.dated()
        });
        let mut fault = members.fault;
        if let (Some(board), Some(switch)) = (self.board(domain), switch) {
            fault = board.offer(switch).await.err();
        }

        let deadline = Instant::now() + PATIENCE;
        let follows =
            |replica: &ReplicaReport| replica.switch == position || Some(replica.id.as_str()) == self.fleet.id();
        while fault.is_none() && !members.replicas.iter().all(follows) && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
            let latest = self.members(domain).await;
            if latest.fault.is_none() {
                members = latest;
            }
        }
        let mut spread = Spread { store_error: fault.map(|fault| fault.to_string()), ..Spread::default() };
        for replica in members.replicas {
            if follows(&replica) { &mut spread.reached } else { &mut spread.silent }.push(replica.id);
        }
        spread
    }

    /// The last minute's traffic over all replicas. They publish theirs only when asked, so this takes a heartbeat.
    pub async fn activity(&self, domain: &Domain) -> FleetActivity {
        let mut all = FleetActivity { activity: Activity::default(), spread: Spread::default() };
        if let Some(board) = self.board(domain) {
            all.spread.store_error = self.gather(&board, domain, &mut all).await.err().map(|fault| fault.to_string());
        }
        if let Some(id) = self.fleet.id() {
            all.activity.absorb(self.fleet.0.recorder.activity(&domain.name, MAX_ROWS));
            all.spread.reached.push(id.to_owned());
        }
        all.spread.reached.sort();
        all
    }

    async fn gather(&self, board: &Board<'_>, domain: &Domain, all: &mut FleetActivity) -> Result<(), StoreError> {
        let roster = self.others(board, domain).await?;
        all.spread.silent = roster.replicas.into_iter().map(|replica| replica.id).collect();
        if !all.spread.silent.is_empty() {
            board.ask_for_activity(roster.now).await?;
        }
        let deadline = Instant::now() + PATIENCE;
        while !all.spread.silent.is_empty() && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
            let awaited = std::mem::take(&mut all.spread.silent);
            let replies = join_all(awaited.iter().map(|id| board.activity_since(id, roster.now))).await;
            for (id, reply) in awaited.into_iter().zip(replies) {
                if let Ok(Some(activity)) = reply {
                    all.activity.absorb(activity);
                    all.spread.reached.push(id);
                } else {
                    all.spread.silent.push(id);
                }
            }
        }
        Ok(())
    }

    /// The roster without this replica. It also brings our copy of the kill switch up to date.
    async fn others(&self, board: &Board<'_>, domain: &Domain) -> Result<Roster, StoreError> {
        let mut roster = board.roster().await?;
        self.fleet.with_switch(&domain.name, |switch| switch.merge(roster.switch, roster.now, Instant::now()));
        roster.replicas.retain(|replica| replica.id != self.fleet.0.id);
        Ok(roster)
    }

    fn board(&self, domain: &Domain) -> Option<Board<'_>> {
        Some(Board::of_replicas(self.store.as_ref()?, &self.fleet.0.engine.rules().current(), &domain.name))
    }
}
