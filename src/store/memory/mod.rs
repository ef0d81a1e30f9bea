//! The embedded store: the default, and the fallback while Redis is away.

/// Shared by every core.
pub struct MemoryStore;

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryStats {
    pub buckets: u64,
    /// Buckets dropped before they were full, to stay within the bound.
    pub evicted: u64,
}

impl MemoryStore {
    pub fn stats(&self) -> MemoryStats {
        todo!()
    }
}
