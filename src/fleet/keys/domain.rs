//! The keys of one domain: its kill switch, its activity for `top`, and the heartbeat that 0.1.0 keeps for it.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{KeyGroup, LIFETIME_MILLIS, Scope, items, json, text};
use crate::fleet::activity::Activity;
use crate::fleet::kill_switch::StoredSwitch;
use crate::fleet::replica::ReplicaReport;
use crate::rules::RuleSet;
use crate::store::StoreError;
use crate::store::redis::{RedisStore, Value};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// One domain's keys in one Redis.
pub(in crate::fleet) struct DomainKeys<'s>(KeyGroup<'s>);

/// What a domain's replicas share.
pub(in crate::fleet) struct DomainReply {
    pub now: i64,
    pub switch: Option<StoredSwitch>,
    /// A value that changes each time that an operator asks for the replicas' activity.
    pub activity_request: Option<String>,
    /// Set while replicas of 0.1.0 serve the domain.
    pub v010: Option<V010Members>,
}

/// The members of the heartbeat that 0.1.0 keeps for a domain, with the later replicas that have joined it.
#[derive(Clone, Copy)]
pub(in crate::fleet) struct V010Members {
    pub count: u32,
    pub newest_version: u64,
}

/// The stored kill switch, and the reports in the heartbeat that 0.1.0 keeps.
pub(in crate::fleet) struct ListReply {
    pub now: i64,
    pub switch: Option<StoredSwitch>,
    pub replicas: Vec<ReplicaReport>,
}

impl<'s> DomainKeys<'s> {
    pub fn new(store: &'s RedisStore, rules: &RuleSet, scope: Scope, domain: &str) -> DomainKeys<'s> {
        DomainKeys(KeyGroup::new(store, rules, scope, utf8_percent_encode(domain, ESCAPED)))
    }

    /// `member` and `report` are stored only while replicas of 0.1.0 are there to read them.
    pub async fn poll(&self, member: &str, report: &str) -> Result<DomainReply, StoreError> {
        let keys = ["switch", "asked", "alive", "reports", "versions"];
        let arguments = [member, &LIFETIME_MILLIS.to_string(), report];
        let reply = self.0.script(include_str!("poll_domain.lua"), &keys, &arguments).await?;
        let [Value::Integer(now), switch, asked, Value::Integer(members), versions] = items(&reply) else {
            return Err(StoreError::ErrorReply);
        };
        let count = u32::try_from(*members).unwrap_or(u32::MAX);
        let newest_version = items(versions).iter().filter_map(|item| text(item)?.parse().ok()).max();
        Ok(DomainReply {
            now: *now,
            switch: text(switch).and_then(StoredSwitch::decode),
            activity_request: text(asked).map(str::to_owned),
            v010: newest_version.map(|newest_version| V010Members { count, newest_version }),
        })
    }

    pub async fn withdraw_from_v010(&self, member: &str) -> Result<(), StoreError> {
        self.0.withdraw(member).await
    }

    pub async fn list_v010_replicas(&self) -> Result<ListReply, StoreError> {
        let reply = self.0.script(include_str!("list_v010_replicas.lua"), &["alive", "reports", "switch"], &[]).await?;
        let [Value::Integer(now), switch, reports] = items(&reply) else {
            return Err(StoreError::ErrorReply);
        };
        let replicas = items(reports).iter().filter_map(json).collect();
        Ok(ListReply { now: *now, switch: text(switch).and_then(StoredSwitch::decode), replicas })
    }

    pub async fn store_switch(&self, switch: StoredSwitch) -> Result<(), StoreError> {
        self.0.script(include_str!("store_switch.lua"), &["switch"], &[&switch.encode()]).await.map(drop)
    }

    /// Has every replica publish its activity when it next polls the domain.
    pub async fn request_activity(&self, now: i64) -> Result<(), StoreError> {
        self.set_briefly("asked", &now.to_string()).await
    }

    pub async fn publish_activity(&self, member: &str, now: i64, activity: &Activity) -> Result<(), StoreError> {
        self.set_briefly(&format!("activity:{member}"), &format!("{now} {}", serde_json::json!(activity))).await
    }

    pub async fn activity_since(&self, member: &str, since: i64) -> Result<Option<Activity>, StoreError> {
        let key = format!("activity:{member}");
        Ok(json(&self.0.script(include_str!("read_activity.lua"), &[&key], &[&since.to_string()]).await?))
    }

    async fn set_briefly(&self, key: &str, value: &str) -> Result<(), StoreError> {
        self.0.command("SET", key, &[value, "PX", &LIFETIME_MILLIS.to_string()]).await.map(drop)
    }
}
