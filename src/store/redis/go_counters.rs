//! Reads the counters that envoyproxy/ratelimit has left in Redis.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{FutureExt, LocalBoxFuture};
use futures_util::stream::{self, LocalBoxStream, StreamExt};

use super::{RedisStore, Value};
use crate::bucket::Key;
use crate::store::{CommandError, GoCounters, StoreError};

const TIMEOUT: Duration = Duration::from_secs(1);
/// A counter's key ends with the start of its window, in Unix seconds.
const COUNTER_PATTERN: &str = "*_[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]";
const KEYS_A_STEP: &str = "1000";

impl GoCounters for RedisStore {
    fn read<'a>(&'a self, key: &'a Key) -> LocalBoxFuture<'a, Result<u64, CommandError>> {
        let reply = self.try_command(key, vec!["GET".into(), key.0.clone()], TIMEOUT);
        reply.map(|reply| Ok(reply?.number().unwrap_or(0))).boxed_local()
    }

    fn scan(&self) -> LocalBoxStream<'_, Result<Vec<Bytes>, CommandError>> {
        match self.primaries() {
            Some(primaries) => stream::iter(primaries).flat_map(|primary| self.scan_node(primary)).boxed_local(),
            None => stream::iter([Err(StoreError::Unreachable.into())]).boxed_local(),
        }
    }
}

impl RedisStore {
    /// Scans the node that owns the key `primary`.
    fn scan_node(&self, primary: Key) -> LocalBoxStream<'_, Result<Vec<Bytes>, CommandError>> {
        let step = move |cursor: Option<Bytes>| {
            let primary = primary.clone();
            async move {
                let Some(cursor) = cursor else { return Ok(None) };
                let options = ["MATCH", COUNTER_PATTERN, "COUNT", KEYS_A_STEP].map(Bytes::from);
                let command = ["SCAN".into(), cursor].into_iter().chain(options).collect();
                let reply = self.try_command(&primary, command, TIMEOUT).await?;
                let [Value::Bytes(next), keys] = reply.items() else { return Err(StoreError::ErrorReply.into()) };
                let bytes = |key: &Value| if let Value::Bytes(key) = key { Some(key.clone()) } else { None };
                Ok(Some((keys.items().iter().filter_map(bytes).collect(), Some(next.clone()).filter(|it| it != "0"))))
            }
        };
        stream::try_unfold(Some("0".into()), step).boxed_local()
    }
}
