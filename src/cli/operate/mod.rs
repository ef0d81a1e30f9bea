//! Commands for a running deployment.

mod reach;
mod views;

use std::io::Write;
use std::process::ExitCode;

use self::reach::Reach;
use self::views::View;
use super::rules::EntryArgument;
use crate::api::admin::reports::{BucketsReport, ModeReport, StatusReport, TopReport};
use crate::api::admin::{Call, DEFAULT_ROWS, Target, TargetEntry, Turn};
use crate::fleet::Position;

/// `inspect`, `reset`, `status`, `top` and `mode`.
#[derive(clap::Subcommand)]
pub enum OperateCommand {
    /// Show a descriptor's live buckets, without spending from them
    ///
    /// Exits with 3 if a bucket is refusing, and with 4 if no limit applies.
    Inspect(DescriptorArguments),
    /// Refill every bucket that a descriptor draws on
    ///
    /// Exits with 4 if no limit applies.
    Reset(DescriptorArguments),
    /// Show every replica, its rule version, and the store's health
    ///
    /// Exits with 3 if anything needs attention.
    Status(Common),
    /// Show the last minute's hottest and most refused buckets, over all replicas
    ///
    /// Exits with 3 if a replica is missing from the counts.
    Top {
        /// The buckets in each list
        #[arg(long, short = 'n', value_name = "COUNT", default_value_t = DEFAULT_ROWS, value_parser = Call::parse_rows)]
        limit: usize,
        #[command(flatten)]
        common: Common,
    },
    /// Turn a domain's kill switch, on every replica
    ///
    /// Exits with 3 unless every replica has confirmed it.
    Mode {
        #[arg(value_name = "MODE", ignore_case = true)]
        position: Position,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct DescriptorArguments {
    /// The descriptor, such as tenant=acme route=/export
    #[arg(value_name = "KEY=VALUE", required = true)]
    entries: Vec<EntryArgument>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
pub struct Common {
    /// The domain, if several are loaded
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reach: Reach,
}

impl OperateCommand {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Inspect(arguments) => arguments.common.run::<BucketsReport>(Call::Inspect(arguments.target())),
            Self::Reset(arguments) => arguments.common.run::<BucketsReport>(Call::Reset(arguments.target())),
            Self::Status(common) => common.run::<StatusReport>(Call::Status { domain: common.domain.clone() }),
            Self::Top { limit, common } => common.run::<TopReport>(Call::Top { domain: common.domain.clone(), limit }),
            Self::Mode { position, common } => {
                common.run::<ModeReport>(Call::Mode(Turn { domain: common.domain.clone(), mode: position }))
            }
        }
    }
}

impl DescriptorArguments {
    fn target(&self) -> Target {
        let entry = |entry: &EntryArgument| TargetEntry { key: entry.key.clone(), value: entry.value.clone() };
        Target { domain: self.common.domain.clone(), entries: self.entries.iter().map(entry).collect() }
    }
}

impl Common {
    fn run<R: View>(&self, call: Call) -> anyhow::Result<ExitCode> {
        let report: R = self.reach.call(call)?;
        let text = if self.json { serde_json::to_string_pretty(&report)? } else { report.sections().join("\n\n") };
        writeln!(std::io::stdout(), "{text}")?;
        Ok(ExitCode::from(report.finding() as u8))
    }
}
