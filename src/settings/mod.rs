//! Flags and variables. Each part of the service declares its own; this gathers them.

pub mod parse;

use crate::api::admin::AdminSettings;
use crate::limiter::LimiterSettings;
use crate::rules::RuleSettings;
use crate::store::redis::RedisSettings;
use crate::telemetry::TelemetrySettings;

#[derive(Clone, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub rules: RuleSettings,
    #[command(flatten)]
    pub limiter: LimiterSettings,
    #[command(flatten)]
    pub redis: RedisSettings,
    #[command(flatten)]
    pub admin: AdminSettings,
    #[command(flatten)]
    pub telemetry: TelemetrySettings,
}
