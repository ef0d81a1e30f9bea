//! Commands that read rule files and need no running service.

mod check;
mod explain;

use std::process::ExitCode;

use crate::rules::json_schema;

/// `check`, `explain` and `schema`.
#[derive(clap::Subcommand)]
pub enum RuleCommand {
    /// Find every mistake in rule files, and show what a change alters
    Check(Box<check::Check>),
    /// Show which rules a descriptor matches, why, and its Redis keys
    Explain(Box<explain::Explain>),
    /// Print the JSON Schema of rule files, for editors
    Schema,
}

impl RuleCommand {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            RuleCommand::Check(check) => Ok(check.run()),
            RuleCommand::Explain(explain) => explain.run(),
            RuleCommand::Schema => {
                println!("{:#}", json_schema());
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}
