//! What one row of a speed table measures.

use std::str::FromStr;

use anyhow::Context;
use tidegate::load::Plan;

use crate::rules;

#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub address: String,
    /// The service's own, then its store's.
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

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Store {
    Embedded,
    Redis,
    TlsRedis,
    Cluster,
}

pub enum Subject {
    /// The rows that follow are measured against it.
    Floor,
    Tidegate(Store),
    Peer(Peer),
}

/// A ratio to another row.
#[derive(Clone, Copy)]
pub enum Target {
    ThroughputAtLeast(f64),
    /// Of the service and Redis together, for each call.
    CpuAtMost(f64),
    P99AtMost(f64),
}

pub struct Row {
    pub name: String,
    pub subject: Subject,
    pub rules: String,
    /// Changes the usual load.
    pub load: Box<dyn Fn(&mut Plan)>,
    /// How many buckets each call must reach.
    pub buckets: u64,
    pub refused: bool,
    pub leased: bool,
    /// At a tenth of the floor's throughput.
    pub open_loop: bool,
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
            cores: 1,
            target: None,
            baseline: None,
        }
    }

    pub fn rules(self, rules: String) -> Row {
        Row { rules, ..self }
    }

    pub fn load(self, change: impl Fn(&mut Plan) + 'static) -> Row {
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
