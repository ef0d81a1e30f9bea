//! Flags and variables. Each part of the service declares its own; this gathers them.

pub mod environment;
pub mod go;
pub mod parse;
#[cfg(test)]
mod tests;

use crate::api::admin::AdminSettings;
use crate::api::wire::ResponseSettings;
use crate::limiter::LimiterSettings;
use crate::rules::RuleSettings;
use crate::server::{LogSettings, ServerSettings, TlsSettings};
use crate::store::StoreSettings;
use crate::telemetry::TelemetrySettings;

#[derive(Clone, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub rules: RuleSettings,
    #[command(flatten)]
    pub limiter: LimiterSettings,
    #[command(flatten)]
    pub response: ResponseSettings,
    #[command(flatten)]
    pub store: StoreSettings,
    #[command(flatten)]
    pub server: ServerSettings,
    #[command(flatten)]
    pub tls: TlsSettings,
    #[command(flatten)]
    pub admin: AdminSettings,
    #[command(flatten)]
    pub log: LogSettings,
    #[command(flatten)]
    pub telemetry: TelemetrySettings,
}
