//! Logs on stderr, as text or as envoyproxy/ratelimit's JSON.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::io::{self, IsTerminal};
use std::time::SystemTime;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::process::stderr::{self, QueuedStderr};

/// The target of the few lines that are shown at every level.
pub const ALWAYS: &str = "tidegate::always";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct LogSettings {
    /// The least severe lines to show
    #[arg(long, env = "LOG_LEVEL", value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: LogLevel,

    /// How lines are written to stderr
    #[arg(long, env = "LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogLevel {
    #[value(alias = "fatal", alias = "panic")]
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    #[value(alias = "trace")]
    Debug,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn start(settings: &LogSettings) -> io::Result<()> {
    let level = match settings.log_level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    // Istio's sample sets debug, at which the libraries would log every frame.
    let filter = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_target("tidegate", level)
        .with_target(ALWAYS, LevelFilter::INFO);
    let lines = tracing_subscriber::fmt::layer().with_writer(|| QueuedStderr).log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.with_target(false).with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.event_format(Json).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    std::panic::set_hook(Box::new(log_panic));
    stderr::start()
}

/// The default hook writes to standard error itself, which can block.
fn log_panic(panic: &std::panic::PanicHookInfo<'_>) {
    if crate::rules::yaml::is_parser_panic(panic) {
        return;
    }
    let backtrace = Some(Backtrace::capture()).filter(|backtrace| backtrace.status() == BacktraceStatus::Captured);
    tracing::error!(
        thread = std::thread::current().name(),
        at = panic.location().map(tracing::field::display),
        backtrace = backtrace.map(tracing::field::display),
        "panicked: {}",
        panic.payload_as_str().unwrap_or("no message")
    );
}

/// Formats an event as one JSON object, with envoyproxy/ratelimit's field names.
struct Json;

impl<S, N> FormatEvent<S, N> for Json
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let level = match *event.metadata().level() {
            Level::WARN => "warning".into(),
            level => level.as_str().to_ascii_lowercase(),
        };
        let mut line = JsonLine::default();
        event.record(&mut line);
        line.0.insert("@timestamp".into(), humantime::format_rfc3339_nanos(SystemTime::now()).to_string().into());
        line.0.insert("level".into(), level.into());
        writeln!(writer, "{}", Value::Object(line.0))
    }
}

/// Collects an event's fields.
#[derive(Default)]
struct JsonLine(Map<String, Value>);

impl JsonLine {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        let name = if field.name() == "message" { "@message" } else { field.name() };
        self.0.insert(name.into(), value.into());
    }
}

impl Visit for JsonLine {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}
