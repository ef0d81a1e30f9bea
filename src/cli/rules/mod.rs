//! Commands that read rule files and need no running service.

use std::process::ExitCode;

use crate::rules::Entry;

/// `check`, `explain` and `schema`.
#[derive(clap::Subcommand)]
pub enum RuleCommand {}

impl RuleCommand {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {}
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
