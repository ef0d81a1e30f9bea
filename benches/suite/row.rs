//! Describes what one row of a speed table measures.

use std::str::FromStr;

use anyhow::Context;

use crate::loadgen::Workload;
use crate::rules;

/// Another rate limit service, already running, that is named with `--peer`.
#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub address: String,
    /// The service's process id comes first, and then those of its store.
    pub pids: Vec<u32>,
}

impl FromStr for Peer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Peer> {
        let (name, rest) = text.split_once('=').context("write it as NAME=ADDRESS[,PID...]")?;
        let mut parts = rest.split(',');
        let address = parts.next().unwrap_or_default().into();
        Ok(Peer { name: name.into(), address, pids: parts.map(str::parse).collect::<Result<_, _>>()? })
    }
}

/// Where a measured tidegate keeps its buckets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Store {
    Embedded,
    Redis,
    TlsRedis,
    Cluster,
}

/// The server that a row measures.
pub enum Subject {
    /// This is the server that does nothing. The rows that follow are compared with it.
    Floor,
    Tidegate(Store),
    Peer(Peer),
}

/// A goal for a row, as a ratio to its baseline row.
#[derive(Clone, Copy)]
pub enum Target {
    ThroughputAtLeast(f64),
    /// This counts the CPU time for each call of the service and Redis together.
    CpuAtMost(f64),
    P99AtMost(f64),
}

/// One row of a speed table: a server, its rules, its load and what is expected of it.
pub struct Row {
    pub name: String,
    pub subject: Subject,
    pub rules: String,
    /// Changes the usual load.
    pub load: Box<dyn Fn(&mut Workload)>,
    /// How many buckets each call must reach.
    pub buckets: u64,
    /// Whether every call must be refused. Otherwise every call must be allowed.
    pub refused: bool,
    pub leased: bool,
    /// Whether the calls come at a fixed rate.
    pub open_loop: bool,
    /// That rate, unless it is a tenth of the floor's throughput.
    pub rate: Option<u64>,
    pub cores: usize,
    pub target: Option<Target>,
    /// The earlier row that the target is a ratio to, if that is not the floor.
    pub baseline: Option<String>,
}

impl Row {
    pub fn new(name: impl Into<String>, subject: Subject) -> Row {
        Row {
            name: name.into(),
            subject,
            rules: rules::ordinary(),
            load: Box::new(|_| {}),
            buckets: 2,
            refused: false,
            leased: false,
            open_loop: false,
            rate: None,
            cores: 1,
            target: None,
            baseline: None,
        }
    }

    pub fn rules(self, rules: String) -> Row {
        Row { rules, ..self }
    }

    pub fn load(self, change: impl Fn(&mut Workload) + 'static) -> Row {
        Row { load: Box::new(change), ..self }
    }

    pub fn target(self, target: Target) -> Row {
        Row { target: Some(target), ..self }
    }

    pub fn against(self, baseline: &str) -> Row {
        Row { baseline: Some(baseline.into()), ..self }
    }

    pub fn is_floor(&self) -> bool {
        matches!(self.subject, Subject::Floor)
    }
}
