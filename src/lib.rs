//! A rate limit service for Envoy and Istio.
//!
//! This crate is a program, and has no stable Rust API. Its interfaces are the `tidegate` command, the rule files, the
//! ports and the metrics, which the README and `docs/` describe. A module is `pub` only because the binary, the tests,
//! the benchmarks or the fuzz targets use it, and it may change in any release.
//!
//! | Module | Job |
//! |---|---|
//! | `cli` | Parses the command line, and runs a command |
//! | `server` | Starts the threads and listeners, and shuts them down |
//! | `api` | Decodes gRPC and HTTP calls, and encodes the answers |
//! | `limiter` | Turns a request into charges, sends them to a store and builds the answer |
//! | `rules` | Loads the rules, and finds those that match a descriptor |
//! | `controls` | Holds the overrides, grants and blocks, and finds those that apply to a descriptor |
//! | `store` | Keeps the buckets, in Redis or in memory |
//! | `bucket` | Holds the arithmetic of the algorithms |
//! | `telemetry` | Exports metrics and traces |
//! | `fleet` | Shares heartbeats, activity, controls and the kill switch between replicas |
//! | `operate` | Runs an operator's actions, for the admin port and the command line |
//! | `rehearse` | Runs test files and access logs through the limiter, on a virtual clock |
//! | `settings` | Helps the other modules read flags and environment variables |
//! | `process` | Watches essential tasks, queues log lines and counts protocol errors |
//! | `clock` | Supplies the time |

#[doc(hidden)]
pub mod api;
#[doc(hidden)]
pub mod bucket;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod clock;
#[doc(hidden)]
pub mod controls;
#[doc(hidden)]
pub mod fleet;
#[doc(hidden)]
pub mod limiter;
mod operate;
mod process;
mod rehearse;
#[doc(hidden)]
pub mod rules;
#[doc(hidden)]
pub mod server;
#[doc(hidden)]
pub mod settings;
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod telemetry;
