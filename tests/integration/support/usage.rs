//! Reads usage straight from Redis, where it can be above the limit.

use super::RedisServer;

impl RedisServer {
    /// The tokens in use in the bucket whose key ends with `suffix`, as last written. It is 0 if there is none.
    pub fn stored_usage(&self, suffix: &str) -> i64 {
        let read = "return (struct.unpack('<d', redis.call('GET', KEYS[1]), 5))";
        self.keys(&format!("rl:*{suffix}")).iter().map(|key| self.command(&["EVAL", read, "1", key]).integer()).sum()
    }
}
