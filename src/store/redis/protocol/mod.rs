//! Talks to one Redis server: its connection, its replies and errors, and what a new connection first asks it.

mod clock;
mod connection;
mod error;
mod handshake;
mod topology;

pub use clock::{ClockSample, RedisClock};
pub use connection::{Command, Connection, Value, WriteMode, slot_of};
pub use error::{Redirect, RedisError};
pub use handshake::{Handshake, check_writable, info_field, probe_key, time_micros};
pub use topology::{Topology, query_cluster, query_sentinel};
