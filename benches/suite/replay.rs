//! Measures how fast `tidegate replay` reads an access log, and how its time and memory grow with the log.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rand_distr::Zipf;
use serde_json::Value;

use crate::machine::{cpu_time, peak_bytes};
use crate::output::{judged, line, median, megabytes};
use crate::{Bench, rules};

const PIPE_BYTES: usize = 64 << 10;

pub fn run(bench: &Bench) {
    // The long log is read once, since it takes as long as ten rounds of the short one.
    let sizes = [
        ("replay of 1 million lines", 1_000_000, bench.rounds("matrix")),
        ("replay of 10 million lines", 10_000_000, 1),
    ];
    let wanted = sizes.into_iter().filter(|(name, ..)| bench.wants("matrix", name));
    let rows = wanted.map(|(name, lines, rounds)| line(name, || measure(bench, lines, rounds)));
    bench.tables.print("matrix: replay", &["refused", "CPU time", "lines a second of CPU", "peak memory"], rows);
}

/// The log is piped from the other core, because ten million lines would take over 2 GB of disk.
fn measure(bench: &Bench, lines: u64, rounds: usize) -> anyhow::Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let [rule_file, report] = ["rules.yaml", "report.json"].map(|name| folder.path().join(name));
    fs::write(&rule_file, rules::ordinary())?;
    let (mut seconds, mut bytes) = (Vec::new(), 0.0);
    for _ in 0..rounds {
        let mut command = Command::new(&bench.options.binary);
        command.env_clear().env("RULES", &rule_file).stdin(Stdio::piped()).stdout(File::create(&report)?);
        command.args(["replay", "--json", "--descriptor", "tenant={x_tenant},route={route}"]);
        let mut child = bench.machine.on_service_cores(1, || command.spawn())?;
        let written = write_log(child.stdin.take().context("the replay has no input")?, lines);
        // A process that has ended has no memory to report, but its CPU time can be read until it is waited for.
        while let Ok(peak) = peak_bytes(child.id()) {
            bytes = peak;
            thread::sleep(Duration::from_millis(10));
        }
        seconds.push(cpu_time(&[child.id()])?.as_secs_f64());
        ensure!(child.wait()?.success(), "the replay failed");
        written?;
    }
    let report: Value = serde_json::from_slice(&fs::read(report)?)?;
    ensure!(report["requests"] == lines && report["unlimited"] == 0, "not every line reached a limit");
    let seconds = median(seconds);
    let rate = lines as f64 / seconds;
    Ok(vec![
        report["refused"].to_string(),
        format!("{seconds:.2} s"),
        judged(format!("{rate:.0}"), "at least 500,000", rate >= 500_000.0),
        megabytes(bytes),
    ])
}

/// Writes 20,000 requests a second from 100,000 tenants. A line has about 260 bytes, and is up to two seconds late.
fn write_log(pipe: impl Write, lines: u64) -> anyhow::Result<()> {
    let (mut log, mut random) = (BufWriter::with_capacity(PIPE_BYTES, pipe), StdRng::seed_from_u64(1));
    let tenants = Zipf::new(100_000.0, 1.0)?;
    for number in 0..lines as i64 {
        let duration = random.random_range(1..2000);
        let time = jiff::Timestamp::from_microsecond(1_800_000_000_000_000 + number * 50 - duration * 1000)?;
        let (tenant, route, id): (f64, _, u128) = (random.sample(tenants), random.random_range(0..10), random.random());
        write!(log, r#"{{"start_time":"{time:.6}","method":"GET","route":"/v{route}/orders","status":200,"#)?;
        write!(log, r#""duration":{duration},"x_tenant":"tenant-{tenant}","request_id":"{id:032x}","#)?;
        writeln!(log, r#""user_agent":"orders-client/2.4 (linux; x86_64)","upstream_host":"10.0.3.17:8080"}}"#)?;
    }
    Ok(log.flush()?)
}
