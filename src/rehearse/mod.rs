//! Runs rules against requests that are written down, for `tidegate test` and `tidegate replay`.
//!
//! `cases` reads and runs test files, and `replay` judges an access log. Both send their requests to a `service`, which
//! is the limiter that serves, on the embedded store and a virtual clock.

pub mod cases;
mod descriptor;
pub mod replay;
mod service;
mod time;

pub use service::run_locally;
