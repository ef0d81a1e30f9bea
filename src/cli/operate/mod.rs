//! Commands for a running deployment.

use std::process::ExitCode;

/// `inspect`, `reset`, `status`, `top` and `mode`.
#[derive(clap::Subcommand)]
pub enum OperateCommand {}

impl OperateCommand {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {}
    }
}
