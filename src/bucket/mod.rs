//! The arithmetic of limits, free of I/O and of clocks: times are microseconds since the Unix epoch, passed in.

mod decision;
mod key;
mod limit;

pub use decision::{Charge, Decision, Outcome, Reading, Record, Role, Taking};
pub use key::Key;
pub use limit::{Algorithm, Limit, MAX_COUNT, MAX_LOG_ENTRIES, MAX_TOKENS, Period};
