//! `tidegate bench`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub struct BenchCommand {}

impl BenchCommand {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        todo!()
    }
}
