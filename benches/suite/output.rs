//! Markdown tables, and the plot.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// A row's name, and its other cells or why it has none.
pub type Line = (String, anyhow::Result<Vec<String>>);

#[derive(Default)]
pub struct Tables {
    rows: AtomicUsize,
    failures: AtomicUsize,
}

impl Tables {
    pub fn print(&self, title: &str, columns: &[&str], lines: impl IntoIterator<Item = Line>) {
        // Measured in full first, so that progress does not land inside the table.
        let lines = Vec::from_iter(lines);
        if lines.is_empty() {
            return;
        }
        println!("\n## {title}\n\n| | {} |\n|---|{}", columns.join(" | "), "---|".repeat(columns.len()));
        for (name, cells) in lines {
            self.rows.fetch_add(1, Relaxed);
            let mut cells = cells.unwrap_or_else(|error| {
                self.failures.fetch_add(1, Relaxed);
                vec![format!("**FAILED**: {error:#}").replace('\n', " ")]
            });
            cells.resize(columns.len(), String::new());
            println!("| {name} | {} |", cells.join(" | "));
        }
    }

    /// A missed target is a result. A row whose answers are not what it claims is a failure.
    pub fn conclude(&self) -> ExitCode {
        match (self.rows.load(Relaxed), self.failures.load(Relaxed)) {
            (0, _) => eprintln!("no suite or row has such a name"),
            (_, 0) => return ExitCode::SUCCESS,
            (rows, failures) => eprintln!("{failures} of {rows} rows FAILED"),
        }
        ExitCode::FAILURE
    }
}

/// Says what is being measured, and measures it.
pub fn line(name: &str, measure: impl FnOnce() -> anyhow::Result<Vec<String>>) -> Line {
    eprintln!("{name}");
    (name.into(), contained(measure))
}

/// The test support panics when a server does not start. That must cost one row, and not the whole table.
pub fn contained<T>(measure: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    catch_unwind(AssertUnwindSafe(measure)).unwrap_or_else(|_| Err(anyhow::anyhow!("it panicked; see standard error")))
}

pub fn judged(figure: String, target: &str, met: bool) -> String {
    format!("{figure} ({target}: {})", if met { "met" } else { "**missed**" })
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

pub fn megabytes(bytes: f64) -> String {
    format!("{:.0} MB", bytes / 1e6)
}

/// Rounded, with thousands apart.
pub fn whole(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

pub struct Bar {
    pub name: String,
    pub throughput: f64,
    pub ours: bool,
}

pub fn plot(bars: &[Bar]) -> String {
    const LABELS: f64 = 250.0;
    const LONGEST: f64 = 380.0;
    let most = bars.iter().map(|bar| bar.throughput).fold(1.0, f64::max);
    let height = 44 + 24 * bars.len();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 {height}" width="700" font-family="sans-serif" font-size="13">
<rect width="700" height="{height}" fill="#fff"/>
<text x="{LABELS}" y="22" font-weight="bold">Calls a second on one core</text>
"##
    );
    for (index, bar) in bars.iter().enumerate() {
        let (top, width) = (36 + 24 * index, LONGEST * bar.throughput / most);
        let name = bar.name.replace('&', "&amp;").replace('<', "&lt;");
        let (fill, figure) = (if bar.ours { "#0b6e99" } else { "#a5adb5" }, whole(bar.throughput));
        svg += &format!(
            r#"<g transform="translate({LABELS} {top})"><text x="-8" y="13" text-anchor="end">{name}</text><rect width="{width:.0}" height="17" fill="{fill}"/><text x="{width:.0}" dx="6" y="13">{figure}</text></g>
"#
        );
    }
    svg + "</svg>\n"
}
