//! The command line.

pub mod bench;
pub mod operate;
pub mod rules;
pub mod table;

pub fn run() -> std::process::ExitCode {
    todo!()
}
