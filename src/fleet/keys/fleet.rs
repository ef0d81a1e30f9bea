//! The keys that all replicas share, whatever their domains: the heartbeats, the roster and the log of events.

use std::sync::Arc;

use super::{KeyGroup, LIFETIME_MILLIS, Scope, items, json, text};
use crate::fleet::event::{Event, MAX_EVENTS};
use crate::fleet::replica::{HeartbeatReport, ReplicaHealth};
use crate::fleet::roster::{DomainList, Member, Roster};
use crate::rules::RuleSet;
use crate::store::StoreError;
use crate::store::redis::{RedisStore, Value};

/// No domain has this tag, since `@` is escaped in a domain's name.
const TAG: &str = "@all";
/// A replica that was cut off from Redis for less than a day still learns what it missed.
const EVENTS_LIFETIME_MILLIS: u64 = 24 * 3600 * 1000;
/// A replica that expires without withdrawing its heartbeat is listed as missing for this long.
const MISSING_MILLIS: u64 = 60_000;

/// The fleet's keys in one Redis.
pub(in crate::fleet) struct FleetKeys<'s>(KeyGroup<'s>);

/// What a replica says in each heartbeat.
pub(in crate::fleet) struct Heartbeat<'a> {
    pub replica: &'a str,
    /// The name that it counts under: its own, or its region's.
    pub name: &'a str,
    pub report: &'a str,
    pub domains: &'a DomainList,
    /// From the last reply. The first heartbeat has none, and gets no events.
    pub newest_event: Option<i64>,
}

/// The reply to a heartbeat.
pub(in crate::fleet) struct HeartbeatReply {
    /// Whether Redis did not count this replica as alive.
    pub added: bool,
    /// It changes when a replica joins, leaves or changes its domain list.
    pub roster_revision: String,
    pub newest_event: i64,
    pub events: Vec<Event>,
    /// Whether so many events are new that the log may have dropped some.
    pub overflowed: bool,
}

impl<'s> FleetKeys<'s> {
    pub fn new(store: &'s RedisStore, rules: &RuleSet, scope: Scope) -> FleetKeys<'s> {
        FleetKeys(KeyGroup::new(store, rules, scope, TAG))
    }

    /// Sends the domain list only if Redis lacks it, so that a heartbeat's cost does not grow with the domains.
    pub async fn heartbeat(&self, heartbeat: Heartbeat<'_>) -> Result<HeartbeatReply, StoreError> {
        let keys = ["alive", "reports", "roster", "domains", "revision", "events"];
        let (lifetime, entry) = (LIFETIME_MILLIS.to_string(), format!("{} {}", heartbeat.domains.id, heartbeat.name));
        let seen = heartbeat.newest_event.map(|seen| seen.to_string()).unwrap_or_default();
        let missing_for = MISSING_MILLIS.to_string();
        let send = async |list: &str| {
            let arguments = [heartbeat.replica, &lifetime, &missing_for, heartbeat.report, &entry, list, &seen];
            self.0.script(include_str!("heartbeat.lua"), &keys, &arguments).await
        };
        let reply = match send("").await? {
            Value::Nil => send(&heartbeat.domains.encode()).await?,
            reply => reply,
        };
        let [Value::Integer(added), revision, Value::Integer(newest_event), events] = items(&reply) else {
            return Err(StoreError::ErrorReply);
        };
        Ok(HeartbeatReply {
            added: *added == 1,
            roster_revision: text(revision).unwrap_or_default().to_owned(),
            newest_event: *newest_event,
            events: items(events).iter().filter_map(json).collect(),
            overflowed: items(events).len() >= MAX_EVENTS,
        })
    }

    pub async fn withdraw(&self, replica: &str) -> Result<(), StoreError> {
        self.0.withdraw(replica).await
    }

    /// Reads the replicas that are alive or missing. Domain lists that `previous` holds are not sent again.
    pub async fn roster(&self, previous: &Roster, with_health: bool) -> Result<Roster, StoreError> {
        let mut lists = previous.domain_lists();
        let arguments: Vec<_> =
            [if with_health { "1" } else { "0" }].into_iter().chain(lists.keys().copied()).collect();
        let keys = ["alive", "reports", "roster", "domains"];
        let reply = self.0.script(include_str!("read_roster.lua"), &keys, &arguments).await?;
        let members = items(&reply).iter().filter_map(|member| {
            let [id, Value::Integer(overdue), entry, report, list] = items(member) else { return None };
            let (list_id, name) = text(entry)?.split_once(' ')?;
            if let Some(domains) = json(list) {
                lists.insert(list_id, Arc::new(DomainList { id: list_id.to_owned(), domains }));
            }
            let HeartbeatReport { health, details } = json(report).unwrap_or_default();
            let health = ReplicaHealth {
                id: text(id)?.to_owned(),
                heartbeat_age_ms: LIFETIME_MILLIS.saturating_add_signed(overdue / 1000),
                ..health
            };
            Some(Member {
                name: name.to_owned(),
                is_alive: *overdue < 0,
                health,
                details,
                list: lists.get(list_id)?.clone(),
            })
        });
        Ok(Roster { members: members.collect() })
    }

    /// Every replica gets these events in the reply to its next heartbeat. Returns the last one's position in the log.
    pub async fn announce(&self, events: &[Event]) -> Result<i64, StoreError> {
        let bounds = [MAX_EVENTS.to_string(), EVENTS_LIFETIME_MILLIS.to_string()];
        let events = events.iter().map(|event| serde_json::json!(event).to_string());
        let arguments: Vec<_> = bounds.into_iter().chain(events).collect();
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        match self.0.script(include_str!("announce.lua"), &["events"], &arguments).await? {
            Value::Integer(position) => Ok(position),
            _ => Err(StoreError::ErrorReply),
        }
    }
}
