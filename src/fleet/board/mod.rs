//! The keys in Redis through which a domain's replicas talk. They share one hash tag, and all times are Redis's.

use std::time::Duration;

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::activity::Activity;
use super::replica::ReplicaReport;
use super::switch::Switch;
use crate::bucket::Key;
use crate::rules::RuleSet;
use crate::store::StoreError;
use crate::store::redis::{RedisStore, Value};

/// A member that is silent for this long is dead.
const LIFETIME_MILLIS: &str = "5000";
/// Under a heartbeat's period, so that a slow Redis never has two from one replica waiting.
const TIMEOUT: Duration = Duration::from_millis(900);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(super) struct Board<'s> {
    store: &'s RedisStore,
    stem: String,
}

/// The reply to a heartbeat.
pub(super) struct Echo {
    pub now: i64,
    pub members: u32,
    /// Whether Redis did not know this member.
    pub added: bool,
    pub newest_version: u64,
    pub switch: Option<Switch>,
    /// Changes each time that somebody asks for the replicas' activity.
    pub asked: Option<Bytes>,
}

pub(super) struct Roster {
    pub now: i64,
    pub switch: Option<Switch>,
    pub replicas: Vec<ReplicaReport>,
}

impl<'s> Board<'s> {
    pub fn of_replicas(store: &'s RedisStore, rules: &RuleSet, domain: &str) -> Board<'s> {
        Board::new(store, rules, "fleet", domain)
    }

    pub fn of_regions(store: &'s RedisStore, rules: &RuleSet, domain: &str) -> Board<'s> {
        Board::new(store, rules, "regions", domain)
    }

    /// Bucket keys have their hash tag right after the prefix, so `kind` keeps these apart from them.
    fn new(store: &'s RedisStore, rules: &RuleSet, kind: &str, domain: &str) -> Board<'s> {
        Board { store, stem: format!("{}{kind}:{{{}}}:", rules.key_prefix(), utf8_percent_encode(domain, ESCAPED)) }
    }

    pub async fn heartbeat(&self, member: &str, report: &str, version: u64) -> Result<Echo, StoreError> {
        let keys = ["alive", "reports", "versions", "switch", "asked"];
        let arguments = [member, LIFETIME_MILLIS, report, &version.to_string()];
        let reply = self.script(include_str!("heartbeat.lua"), &keys, &arguments).await?;
        let [Value::Integer(now), Value::Integer(members), Value::Integer(added), versions, switch, asked] =
            items(&reply)
        else {
            return Err(StoreError::ErrorReply);
        };
        Ok(Echo {
            now: *now,
            members: u32::try_from(*members).unwrap_or(u32::MAX),
            added: *added == 1,
            newest_version: items(versions).iter().filter_map(|item| text(item)?.parse().ok()).max().unwrap_or(0),
            switch: text(switch).and_then(Switch::decode),
            asked: text(asked).map(|asked| Bytes::copy_from_slice(asked.as_bytes())),
        })
    }

    pub async fn withdraw(&self, member: &str) -> Result<(), StoreError> {
        let arguments = [member];
        let alive = self.command("ZREM", "alive", &arguments);
        tokio::try_join!(alive, self.command("HDEL", "reports", &arguments)).map(drop)
    }

    pub async fn roster(&self) -> Result<Roster, StoreError> {
        let reply = self.script(include_str!("roster.lua"), &["alive", "reports", "switch"], &[]).await?;
        let [Value::Integer(now), switch, reports] = items(&reply) else {
            return Err(StoreError::ErrorReply);
        };
        let replicas = items(reports).iter().filter_map(json).collect();
        Ok(Roster { now: *now, switch: text(switch).and_then(Switch::decode), replicas })
    }

    pub async fn offer(&self, switch: Switch) -> Result<(), StoreError> {
        self.script(include_str!("offer.lua"), &["switch"], &[&switch.encode()]).await.map(drop)
    }

    /// Has every replica publish its activity after its next heartbeat.
    pub async fn ask_for_activity(&self, now: i64) -> Result<(), StoreError> {
        self.command("SET", "asked", &[&now.to_string(), "PX", LIFETIME_MILLIS]).await.map(drop)
    }

    pub async fn publish_activity(&self, member: &str, now: i64, activity: &Activity) -> Result<(), StoreError> {
        let stamped = format!("{now} {}", serde_json::json!(activity));
        self.command("SET", &format!("activity:{member}"), &[&stamped, "PX", LIFETIME_MILLIS]).await.map(drop)
    }

    pub async fn activity_since(&self, member: &str, since: i64) -> Result<Option<Activity>, StoreError> {
        let key = format!("activity:{member}");
        Ok(json(&self.script(include_str!("activity.lua"), &[&key], &[&since.to_string()]).await?))
    }

    fn key(&self, name: &str) -> Key {
        Key([&self.stem, name].concat().into())
    }

    async fn command(&self, name: &'static str, key: &str, arguments: &[&str]) -> Result<Value, StoreError> {
        let key = self.key(key);
        self.send(&key, vec![name.into(), key.0.clone()], arguments).await
    }

    async fn script(&self, source: &'static str, keys: &[&str], arguments: &[&str]) -> Result<Value, StoreError> {
        let mut start = vec!["EVAL".into(), source.into(), keys.len().to_string().into()];
        start.extend(keys.iter().map(|name| self.key(name).0));
        self.send(&self.key(keys[0]), start, arguments).await
    }

    async fn send(&self, key: &Key, mut command: Vec<Bytes>, arguments: &[&str]) -> Result<Value, StoreError> {
        command.extend(arguments.iter().map(|argument| Bytes::copy_from_slice(argument.as_bytes())));
        self.store.command(key, command, TIMEOUT).await
    }
}

fn items(value: &Value) -> &[Value] {
    if let Value::Array(items) = value { items } else { &[] }
}

fn text(value: &Value) -> Option<&str> {
    if let Value::Bytes(bytes) = value { str::from_utf8(bytes).ok() } else { None }
}

fn json<T: serde::de::DeserializeOwned>(value: &Value) -> Option<T> {
    serde_json::from_str(text(value)?).ok()
}
