//! Measures how long large rule files take to check and to reload.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::ensure;
use serde_json::json;

use crate::machine::peak_bytes;
use crate::output::{judged, line, median, megabytes, millis};
use crate::service::Service;
use crate::support::{PATIENCE, http};
use crate::{Bench, rules};

pub fn run(bench: &Bench) {
    let sizes = [("file of 10 rules", 10), ("file of 10,000 rules", 10_000), ("file of 100,000 rules", 100_000)];
    let wanted = sizes.into_iter().filter(|(name, _)| bench.wants("matrix", name));
    let columns = ["size", "check", "from rename to first decision", "longest call meanwhile", "peak memory"];
    bench.tables.print(
        "matrix: rule files",
        &columns,
        wanted.map(|(name, count)| line(name, || measure(bench, count))),
    );
}

fn measure(bench: &Bench, count: usize) -> anyhow::Result<Vec<String>> {
    let text = rules::many(count);
    let file = tempfile::Builder::new().suffix(".yaml").tempfile()?;
    fs::write(&file, &text)?;
    let (mut checks, mut reloads, mut waits) = (Vec::new(), Vec::new(), Vec::new());
    let service = Service::start(bench, &text, &[])?;
    for version in 1..=bench.rounds("matrix") {
        let mut command = Command::new(&bench.options.binary);
        let start = Instant::now();
        let output =
            bench.machine.on_service_cores(1, || command.env_clear().arg("check").arg(file.path()).output())?;
        checks.push(millis(start.elapsed()));
        ensure!(output.status.success(), "check failed: {}", String::from_utf8_lossy(&output.stderr));

        service.replace_rules(&format!("version: {version}\n{text}"))?;
        let (reload, wait) = await_version(&service, version)?;
        reloads.push(millis(reload));
        waits.push(millis(wait));
    }
    let time = |millis: f64| match count {
        10_000 => judged(format!("{millis:.0} ms"), "under 1 s", millis < 1000.0),
        _ => format!("{millis:.0} ms"),
    };
    Ok(vec![
        format!("{} kB", text.len().div_ceil(1000)),
        time(median(checks)),
        time(median(reloads)),
        format!("{:.1} ms", median(waits)),
        megabytes(peak_bytes(service.process.pid())?),
    ])
}

/// Returns how long it takes until that version of the rules decides calls, and the longest call until then.
fn await_version(service: &Service, version: usize) -> anyhow::Result<(Duration, Duration)> {
    let (start, mut longest) = (Instant::now(), Duration::ZERO);
    loop {
        let asked = Instant::now();
        let answer = http::post_json(&format!("http://{}/v1/check", service.http), &json!({"tenant_id": "probe"}));
        longest = longest.max(asked.elapsed());
        if answer.json()["applied_rule_version"] == version {
            return Ok((start.elapsed(), longest));
        }
        ensure!(start.elapsed() < PATIENCE, "the new rules never applied");
        thread::sleep(Duration::from_millis(5));
    }
}
