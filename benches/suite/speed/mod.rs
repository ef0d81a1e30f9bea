//! Measures rows in interleaved rounds, and prints their medians.

mod sample;
mod stores;

use anyhow::anyhow;

pub use self::sample::{Sample, Sampler};
use crate::Bench;
use crate::output::{Bar, catch_panic, judged, median, megabytes, with_commas};
use crate::row::{Row, Subject, Target};

const COLUMNS: [&str; 12] = [
    "calls/s",
    "range",
    "× floor",
    "service µs",
    "Redis µs",
    "load µs",
    "Redis decisions a call",
    "decisions a script",
    "p50 ms",
    "p99 ms",
    "peak memory",
    "compared",
];

/// A row with its samples, one a round, or the first thing that went wrong.
type Measured = (Row, anyhow::Result<Vec<Sample>>);

/// Measures and prints one table, and returns its closed-loop, one-core rows for the plot.
pub fn run(bench: &Bench, suite: &str, rows: Vec<Row>) -> Vec<Bar> {
    let mut rows: Vec<Measured> = select(bench, suite, rows).into_iter().map(|row| (row, Ok(Vec::new()))).collect();
    let mut sampler = Sampler::new(bench);
    for round in 1..=bench.rounds(suite) {
        for (row, result) in &mut rows {
            let Ok(samples) = result else { continue };
            eprint!("{suite}, round {round}: {}: ", row.name);
            match catch_panic(|| sampler.measure(row)) {
                Ok(sample) => {
                    eprintln!("{} calls/s", with_commas(sample.throughput));
                    samples.push(sample);
                }
                Err(error) => {
                    eprintln!("FAILED: {error:#}");
                    *result = Err(error);
                }
            }
        }
    }

    let is_repeat =
        |index: usize| rows[index].1.is_ok() && rows[..index].iter().any(|(row, _)| row.name == rows[index].0.name);
    let shown = Vec::from_iter((0..rows.len()).filter(|&index| !is_repeat(index)));
    let title = format!("{suite}: medians of {} rounds of {:?}", bench.rounds(suite), bench.options.seconds);
    bench.tables.print(
        &title,
        &COLUMNS,
        shown.iter().map(|&index| (rows[index].0.name.clone(), cells(&rows[..=index]))),
    );

    let bar = |(row, samples): &Measured| {
        let throughput = median(samples.as_ref().ok()?.iter().map(|sample| sample.throughput));
        let ours = matches!(row.subject, Subject::Tidegate(_));
        (!row.open_loop && row.cores == 1).then(|| Bar { name: row.name.clone(), throughput, ours })
    };
    shown.iter().filter_map(|&index| bar(&rows[index])).collect()
}

/// Returns the rows that were asked for, with the floors and baselines that they need.
fn select(bench: &Bench, suite: &str, rows: Vec<Row>) -> Vec<Row> {
    let (mut selected, mut needs_floor, mut needs_closed_floor) = (Vec::<Row>::new(), false, false);
    for row in rows.into_iter().rev() {
        let is_baseline = selected.iter().any(|later| later.baseline.as_ref() == Some(&row.name));
        let is_needed_floor = row.is_floor() && (needs_floor || (needs_closed_floor && !row.open_loop));
        if bench.wants(suite, &row.name) || is_baseline || is_needed_floor {
            needs_floor = !row.is_floor();
            needs_closed_floor = row.open_loop || (needs_closed_floor && !row.is_floor());
            selected.push(row);
        }
    }
    selected.reverse();
    selected
}

/// Formats the last of `rows`. Each ratio is taken within a round, so that the machine's drift cancels.
fn cells(rows: &[Measured]) -> anyhow::Result<Vec<String>> {
    let latest = |wanted: &dyn Fn(&Row) -> bool| {
        let (row, samples) = rows.iter().rfind(|(row, _)| wanted(row)).expect("what a row needs comes before it");
        samples.as_ref().map(|samples| (row, samples)).map_err(|error| anyhow!("{}: {error:#}", row.name))
    };
    let (row, samples) = latest(&|_| true)?;
    let (floor, floor_samples) = latest(&Row::is_floor)?;
    let (baseline, baseline_samples) = match &row.baseline {
        Some(name) => latest(&|row| row.name == *name)?,
        None => (floor, floor_samples),
    };
    let ratio = |others: &[Sample], figure: fn(&Sample) -> f64| {
        median(samples.iter().zip(others).map(|(own, other)| figure(own) / figure(other)))
    };
    let compare = |what: &str, figure| {
        let ratio = ratio(baseline_samples, figure);
        (format!("{what} {ratio:.2} × {}", baseline.name), ratio)
    };
    let at_most = |(text, ratio): (String, f64), most: f64| judged(text, &format!("at most {most}"), ratio <= most);
    let compared = match row.target {
        Some(Target::ThroughputAtLeast(least)) => {
            let (text, ratio) = compare("calls/s", |sample| sample.throughput);
            judged(text, &format!("at least {least}"), ratio >= least)
        }
        Some(Target::CpuAtMost(most)) => at_most(compare("CPU", Sample::cpu_micros), most),
        Some(Target::P99AtMost(most)) => at_most(compare("p99", |sample| sample.p99_millis), most),
        None if row.baseline.is_some() => compare("calls/s", |sample| sample.throughput).0,
        None => String::new(),
    };

    let cell = |figure: fn(&Sample) -> Option<f64>, show: fn(f64) -> String| {
        samples.iter().map(figure).collect::<Option<Vec<_>>>().map(median).map(show).unwrap_or_default()
    };
    let throughputs = || samples.iter().map(|sample| sample.throughput);
    Ok(vec![
        with_commas(median(throughputs())),
        format!(
            "{}–{}",
            with_commas(throughputs().fold(f64::MAX, f64::min)),
            with_commas(throughputs().fold(0.0, f64::max))
        ),
        format!("{:.2}", ratio(floor_samples, |sample| sample.throughput)),
        cell(|sample| sample.service_micros, |micros| format!("{micros:.2}")),
        cell(|sample| sample.redis_micros, |micros| format!("{micros:.2}")),
        cell(|sample| Some(sample.load_micros), |micros| format!("{micros:.2}")),
        cell(|sample| sample.redis_decisions, |share| format!("{share:.4}")),
        cell(|sample| sample.script_size, |size| format!("{size:.1}")),
        cell(|sample| Some(sample.p50_millis), |millis| format!("{millis:.3}")),
        cell(|sample| Some(sample.p99_millis), |millis| format!("{millis:.3}")),
        cell(|sample| sample.peak_bytes, megabytes),
        compared,
    ])
}
