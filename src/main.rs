//! The `tidegate` binary joins the service's command line with the load generator.

#[path = "../loadgen/mod.rs"]
mod loadgen;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tidegate::cli::run(loadgen::BenchCommand::run)
}
