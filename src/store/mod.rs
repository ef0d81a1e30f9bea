//! Where buckets live: in Redis, or in this process.

mod fault;
pub mod memory;
pub mod redis;

pub use fault::Fault;
