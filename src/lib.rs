//! A rate limit service for Envoy and Istio.
//!
//! A request flows one way: [`server`] accepts it, [`api`] decodes it, [`limiter`] matches it against the [`rules`]
//! and has a [`store`] charge each [`bucket`]. [`telemetry`] and [`fleet`] watch the answers.

pub mod api;
pub mod bucket;
pub mod cli;
pub mod clock;
pub mod fleet;
pub mod limiter;
pub mod operate;
pub mod rules;
pub mod server;
pub mod settings;
pub mod store;
pub mod telemetry;
