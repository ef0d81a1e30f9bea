//! Reads and writes the Redis keys that a domain's replicas share. All times are microseconds on Redis's clock.

use std::time::Duration;

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::activity::Activity;
use super::kill_switch::StoredSwitch;
use super::replica::ReplicaReport;
use crate::bucket::Key;
use crate::rules::RuleSet;
use crate::store::StoreError;
use crate::store::redis::{RedisStore, Value};

/// A member that sends no heartbeat for this long is dropped. Activity keys expire after the same time.
const LIFETIME_MILLIS: &str = "5000";
/// It is shorter than the heartbeat period, so that heartbeats do not pile up on a slow Redis.
const TIMEOUT: Duration = Duration::from_millis(900);
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// One domain's keys, under one hash tag. Its members are replicas, or regions in the global Redis.
pub(super) struct FleetKeys<'s> {
    store: &'s RedisStore,
    prefix: String,
}

/// The reply to a heartbeat.
pub(super) struct HeartbeatReply {
    pub now: i64,
    pub members: u32,
    /// Whether Redis did not know this member.
    pub added: bool,
    pub newest_version: u64,
    pub switch: Option<StoredSwitch>,
    /// A value that changes each time that an operator asks for the replicas' activity.
    pub activity_request: Option<Bytes>,
}

/// The live replicas' reports, and the stored kill switch.
pub(super) struct ListReply {
    pub now: i64,
    pub switch: Option<StoredSwitch>,
    pub replicas: Vec<ReplicaReport>,
}

impl<'s> FleetKeys<'s> {
    pub fn of_replicas(store: &'s RedisStore, rules: &RuleSet, domain: &str) -> FleetKeys<'s> {
        FleetKeys::new(store, rules, "fleet", domain)
    }

    pub fn of_regions(store: &'s RedisStore, rules: &RuleSet, domain: &str) -> FleetKeys<'s> {
        FleetKeys::new(store, rules, "regions", domain)
    }

    /// Bucket keys have their hash tag right after the prefix, so `kind` keeps these apart from them.
    fn new(store: &'s RedisStore, rules: &RuleSet, kind: &str, domain: &str) -> FleetKeys<'s> {
        FleetKeys {
            store,
            prefix: format!("{}{kind}:{{{}}}:", rules.key_prefix(), utf8_percent_encode(domain, ESCAPED)),
        }
    }

    pub async fn heartbeat(&self, member: &str, report: &str, version: u64) -> Result<HeartbeatReply, StoreError> {
        let keys = ["alive", "reports", "versions", "switch", "asked"];
        let arguments = [member, LIFETIME_MILLIS, report, &version.to_string()];
        let reply = self.script(include_str!("heartbeat.lua"), &keys, &arguments).await?;
        let [Value::Integer(now), Value::Integer(members), Value::Integer(added), versions, switch, asked] =
            items(&reply)
        else {
            return Err(StoreError::ErrorReply);
        };
        Ok(HeartbeatReply {
            now: *now,
            members: u32::try_from(*members).unwrap_or(u32::MAX),
            added: *added == 1,
            newest_version: items(versions).iter().filter_map(|item| text(item)?.parse().ok()).max().unwrap_or(0),
            switch: text(switch).and_then(StoredSwitch::decode),
            activity_request: text(asked).map(|asked| Bytes::copy_from_slice(asked.as_bytes())),
        })
    }

    pub async fn withdraw(&self, member: &str) -> Result<(), StoreError> {
        let arguments = [member];
        let alive = self.command("ZREM", "alive", &arguments);
        tokio::try_join!(alive, self.command("HDEL", "reports", &arguments)).map(drop)
    }

    pub async fn list_replicas(&self) -> Result<ListReply, StoreError> {
        let reply = self.script(include_str!("list_replicas.lua"), &["alive", "reports", "switch"], &[]).await?;
        let [Value::Integer(now), switch, reports] = items(&reply) else {
            return Err(StoreError::ErrorReply);
        };
        let replicas = items(reports).iter().filter_map(json).collect();
        Ok(ListReply { now: *now, switch: text(switch).and_then(StoredSwitch::decode), replicas })
    }

    pub async fn store_switch(&self, switch: StoredSwitch) -> Result<(), StoreError> {
        self.script(include_str!("store_switch.lua"), &["switch"], &[&switch.encode()]).await.map(drop)
    }

    /// Has every replica publish its activity after its next heartbeat.
    pub async fn request_activity(&self, now: i64) -> Result<(), StoreError> {
        self.command("SET", "asked", &[&now.to_string(), "PX", LIFETIME_MILLIS]).await.map(drop)
    }

    pub async fn publish_activity(&self, member: &str, now: i64, activity: &Activity) -> Result<(), StoreError> {
        let stamped = format!("{now} {}", serde_json::json!(activity));
        self.command("SET", &format!("activity:{member}"), &[&stamped, "PX", LIFETIME_MILLIS]).await.map(drop)
    }

    pub async fn activity_since(&self, member: &str, since: i64) -> Result<Option<Activity>, StoreError> {
        let key = format!("activity:{member}");
        Ok(json(&self.script(include_str!("read_activity.lua"), &[&key], &[&since.to_string()]).await?))
    }

    fn key(&self, name: &str) -> Key {
        Key([&self.prefix, name].concat().into())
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
