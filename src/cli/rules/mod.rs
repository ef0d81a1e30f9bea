//! Commands that read rule files and need no running service.

mod check;
mod explain;

use std::process::ExitCode;

use crate::rules::{Entry, json_schema};

/// `check`, `explain` and `schema`.
#[derive(clap::Subcommand)]
pub enum RuleCommand {
    /// Find every mistake in rule files, and show what a change alters
    Check(check::Check),
    /// Show which rules a descriptor matches, why, and its Redis keys
    Explain(explain::Explain),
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

/// A `key=value` argument.
#[derive(Clone, Debug)]
pub struct EntryArgument {
    pub key: String,
    pub value: String,
}

impl EntryArgument {
    pub fn entry(&self) -> Entry<'_> {
        Entry { key: self.key.as_bytes(), value: self.value.as_bytes() }
    }
}

impl std::str::FromStr for EntryArgument {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text.split_once('=').ok_or("write each entry as key=value, such as tenant=acme")?;
        Ok(EntryArgument { key: key.into(), value: value.into() })
    }
}
