//! Read access to the counters that envoyproxy/ratelimit, the Go service, has left in a store.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;

use super::CommandError;
use crate::bucket::Key;

/// One thread's way to the Go service's counters. Nothing here writes.
pub trait GoCounters {
    /// The hits in a counter. It is 0 if the key is missing or holds something else.
    fn read<'a>(&'a self, key: &'a Key) -> LocalBoxFuture<'a, Result<u64, CommandError>>;

    /// Walks the whole store for keys that end as counters do. Each item is one short step, taken when it is polled.
    fn scan(&self) -> LocalBoxStream<'_, Result<Vec<Bytes>, CommandError>>;
}
