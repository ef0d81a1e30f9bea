//! The `tidegate bench` command turns its flags into a workload, runs it and prints the report.

use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::value_parser;
use tidegate::cli::table;
use tidegate::settings::parse;

use super::{Api, DescriptorPattern, Distribution, Report, Traffic, Workload};

const CLOSED_LOOP_IN_FLIGHT: usize = 256;
/// An open loop should not wait for answers, so this limit only bounds memory.
const OPEN_LOOP_IN_FLIGHT: usize = 100_000;
const GRPC_CONNECTIONS: usize = 4;

/// The flags of `tidegate bench`.
#[derive(clap::Args)]
pub struct BenchCommand {
    /// host:port or unix:PATH, in plaintext [default: 127.0.0.1:8081 for gRPC, else 127.0.0.1:8080]
    #[arg(value_parser = address)]
    address: Option<String>,

    /// How to ask
    #[arg(long, default_value = "grpc")]
    api: Api,

    /// The domain of the rules
    #[arg(long, default_value = "api")]
    domain: String,

    /// A descriptor of each call; repeat it for more. A value may hold {tenant}, {route} or {address}
    #[arg(long = "descriptor", value_name = "KEY=VALUE,...", default_value = DescriptorPattern::TENANT_AND_ROUTE)]
    descriptors: Vec<DescriptorPattern>,

    /// How many values {tenant} takes
    #[arg(long, value_name = "COUNT", default_value = "100000", value_parser = value_parser!(u64).range(1..=1 << 50))]
    tenants: u64,

    /// How many values {route} takes
    #[arg(long, value_name = "COUNT", default_value = "10", value_parser = value_parser!(u64).range(1..=1 << 50))]
    routes: u64,

    /// How calls are spread over the tenants
    #[arg(long, default_value = "uniform")]
    distribution: Distribution,

    /// Pad each value that varies to this size
    #[arg(long, value_name = "BYTES", default_value = "0")]
    value_size: usize,

    /// Calls a second, whatever the answers do; latency then counts from each call's planned time [default: as fast as
    /// the service answers]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=100_000_000))]
    rate: Option<u64>,

    /// The most calls that await an answer [default: 256, or 100000 with --rate]
    #[arg(long, value_name = "COUNT", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1_000_000))]
    in_flight: Option<usize>,

    /// [default: 4 for gRPC; HTTP/1.1 needs one for each call in flight, and gets up to 256]
    #[arg(long, value_name = "COUNT", value_parser = RangedU64ValueParser::<usize>::new().range(1..=50_000))]
    connections: Option<usize>,

    /// How long to send [default: 10s, or until --calls are made]
    #[arg(long, value_parser = parse::timeout)]
    duration: Option<Duration>,

    /// Stop after this many calls
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    calls: Option<u64>,

    /// Sent as grpc-timeout; slower answers are counted as late. Envoy's is 20ms
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse::timeout)]
    timeout: Duration,

    /// The same seed gives the same calls
    #[arg(long, value_name = "NUMBER", default_value = "1")]
    seed: u64,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

fn address(text: &str) -> Result<String, &'static str> {
    if text.starts_with("unix:") {
        return Ok(text.into());
    }
    parse::host_and_port(text).or(Err("write it as host:port or unix:PATH; TLS is not supported"))
}

impl BenchCommand {
    /// Runs the load. The exit code is a failure if any call got no decision.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let json = self.json;
        let mut progress = Progress::default();
        let report = super::run(&self.workload(), |report| {
            progress.show(report);
            ControlFlow::Continue(())
        })?;
        progress.clear();
        let text = if json { serde_json::to_string_pretty(&report.summary())? } else { describe(&report) };
        writeln!(std::io::stdout(), "{text}")?;
        if report.unlimited {
            eprintln!("warning: an answer named no limit; do --domain and --descriptor match the service's rules?");
        }
        Ok(if report.errors() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn workload(self) -> Workload {
        let Self { api, domain, descriptors, tenants, routes, distribution, value_size, seed, .. } = self;
        let in_flight = self.in_flight.unwrap_or(self.rate.map_or(CLOSED_LOOP_IN_FLIGHT, |_| OPEN_LOOP_IN_FLIGHT));
        let (port, connections) =
            if api == Api::Grpc { (8081, GRPC_CONNECTIONS) } else { (8080, CLOSED_LOOP_IN_FLIGHT) };
        Workload {
            address: self.address.unwrap_or_else(|| format!("127.0.0.1:{port}")),
            traffic: Traffic { api, domain, descriptors, tenants, routes, distribution, value_size, seed },
            rate: self.rate,
            in_flight,
            connections: self.connections.unwrap_or(connections.min(in_flight)),
            duration: self.duration.unwrap_or(self.calls.map_or(Duration::from_secs(10), |_| Duration::MAX)),
            calls: self.calls,
            timeout: self.timeout,
        }
    }
}

fn describe(report: &Report) -> String {
    let row = |name: &str, value: String| vec![name.to_owned(), value];
    let mut rows = vec![
        row("calls", format!("{} in {:.2} s", report.calls(), report.elapsed.as_secs_f64())),
        row("allowed", report.allowed.to_string()),
        row("refused", report.refused.to_string()),
        row("errors", report.errors().to_string()),
    ];
    rows.extend(report.failures.iter().map(|(failure, count)| row(&format!("  {failure}"), count.to_string())));
    rows.push(row("late answers", report.late.to_string()));
    if report.answered() > 0 {
        let millis = |percentile| format!("{:.3} ms", report.latency(percentile).as_secs_f64() * 1e3);
        rows.extend(Report::PERCENTILES.map(|(name, percentile)| row(&format!("latency {name}"), millis(percentile))));
    }
    table::render(&["throughput", &format!("{:.0} calls/s", report.throughput())], rows)
}

/// Prints a progress line to standard error each second. On a terminal, each line replaces the last.
#[derive(Default)]
struct Progress {
    elapsed: Duration,
    answered: u64,
}

impl Progress {
    fn show(&mut self, report: &Report) {
        if report.elapsed.as_secs() == self.elapsed.as_secs() {
            return;
        }
        let rate = (report.answered() - self.answered) as f64 / (report.elapsed - self.elapsed).as_secs_f64();
        self.clear();
        eprint!(
            "{:>4} s  {rate:.0} calls/s  {} allowed  {} refused  {} errors{}",
            report.elapsed.as_secs(),
            report.allowed,
            report.refused,
            report.errors(),
            if std::io::stderr().is_terminal() { "" } else { "\n" },
        );
        *self = Progress { elapsed: report.elapsed, answered: report.answered() };
    }

    fn clear(&self) {
        if std::io::stderr().is_terminal() {
            eprint!("\r\x1b[K");
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Args;

    #[test]
    fn no_two_flags_collide() {
        super::BenchCommand::augment_args(clap::Command::new("bench")).debug_assert();
    }
}
