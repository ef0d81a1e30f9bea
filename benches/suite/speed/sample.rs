//! One measurement of one row, on a fresh process.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, ensure};
use tidegate::load::{Api, Distribution, Plan, Report};

use super::stores::Backing;
use crate::Bench;
use crate::machine::{cpu_time, peak_bytes};
use crate::output::millis;
use crate::rig::{self, Service};
use crate::row::{Row, Store, Subject};
use crate::support::Envoy;

/// CPU times are for each call. What does not apply, or is not known of a peer, is `None`.
pub struct Sample {
    pub throughput: f64,
    pub service_micros: Option<f64>,
    pub redis_micros: Option<f64>,
    /// With Envoy's, where calls go through it.
    pub load_micros: f64,
    pub redis_decisions: Option<f64>,
    pub p50_millis: f64,
    pub p99_millis: f64,
    pub peak_bytes: Option<f64>,
}

impl Sample {
    pub fn cpu_micros(&self) -> f64 {
        self.service_micros.into_iter().chain(self.redis_micros).sum()
    }
}

pub struct Sampler<'b> {
    bench: &'b Bench,
    /// Kept between rows, since a cluster takes seconds to form.
    stores: HashMap<Store, Backing>,
    floor_throughput: Option<f64>,
}

impl<'b> Sampler<'b> {
    pub fn new(bench: &'b Bench) -> Sampler<'b> {
        Sampler { bench, stores: HashMap::new(), floor_throughput: None }
    }

    pub fn measure(&mut self, row: &Row) -> anyhow::Result<Sample> {
        let mut plan = rig::plan("", self.bench.options.seconds);
        (row.load)(&mut plan);
        if row.open_loop {
            plan = rig::open_loop(plan, (self.floor_throughput.context("the floor failed")? / 10.0) as u64);
            // A service that falls behind must not be left with a backlog that takes the next row's core.
            plan.in_flight = 4096;
        }
        match &row.subject {
            Subject::Floor => {
                let (floor, address) = rig::start_floor(self.bench)?;
                let sample = sample(row, Plan { address, ..plan }, &[floor.pid()], None)?;
                self.floor_throughput = if row.open_loop { self.floor_throughput } else { Some(sample.throughput) };
                Ok(sample)
            }
            Subject::Peer(peer) => sample(row, Plan { address: peer.address.clone(), ..plan }, &peer.pids, None),
            Subject::Tidegate(store) => {
                let backing = match self.stores.entry(*store) {
                    Entry::Occupied(started) => started.into_mut(),
                    Entry::Vacant(place) => place.insert(Backing::start(*store)?),
                };
                let service = Service::start_on(row.cores, self.bench, &row.rules, &backing.settings)?;
                let is_http = matches!(plan.traffic.api, Api::Check | Api::Json);
                plan.address = if is_http { service.http.clone() } else { service.grpc.clone() };
                let pids = [vec![service.process.pid()], backing.pids()?].concat();
                let sample = sample(row, plan, &pids, Some(&service));
                drop(service);
                backing.empty();
                sample
            }
        }
    }
}

/// `pids` are the service's, then its store's.
fn sample(row: &Row, mut plan: Plan, pids: &[u32], tidegate: Option<&Service>) -> anyhow::Result<Sample> {
    let (service, store) = pids.split_at(pids.len().min(1));
    let mut load = vec![std::process::id()];
    let mut envoy = None;
    if plan.traffic.api == Api::Get {
        let started = envoy.insert(
            Envoy::with_config(include_str!("envoy.yaml")).cluster("limiter", &[plan.address.parse()?]).start(),
        );
        plan.address = started.address().to_string();
        load.push(started.pid());
    }

    // Redis is not in its steady state until keys expire as fast as they are made, which takes two seconds.
    let keys_expire = !store.is_empty() && plan.traffic.distribution != Distribution::Hot;
    let duration = if keys_expire { plan.duration * 4 / 3 } else { plan.duration / 5 };
    let mut warm_up = Plan { duration, ..plan.clone() };
    warm_up.traffic.seed = rand::random();
    rig::load(&if row.refused { rig::each_tenant_once(warm_up) } else { warm_up })?;

    let groups = [service, store, &load];
    let mut spent = Vec::new();
    let mut measure = || {
        let before = groups.map(cpu_time);
        let report = rig::load(&plan)?;
        for (before, group) in before.into_iter().zip(groups) {
            let micros = cpu_time(group)?.saturating_sub(before?).as_secs_f64() * 1e6 / report.answered() as f64;
            spent.push((!group.is_empty()).then_some(micros));
        }
        check_answers(row, &report)?;
        Ok(report)
    };
    let (report, in_redis) = match tidegate {
        Some(tidegate) => tidegate.audited(row.buckets, measure)?,
        None => (measure()?, 0.0),
    };
    let redis_decisions = (tidegate.is_some() && !store.is_empty()).then(|| in_redis / report.answered() as f64);
    ensure!(row.leased || redis_decisions.is_none_or(|share| share >= 1.0), "only {in_redis} calls reached Redis");
    Ok(Sample {
        throughput: report.throughput(),
        service_micros: spent[0],
        redis_micros: spent[1],
        load_micros: spent[2].unwrap_or_default(),
        redis_decisions,
        p50_millis: millis(report.latency(50.0)),
        p99_millis: millis(report.latency(99.0)),
        peak_bytes: service.first().map(|&pid| peak_bytes(pid)).transpose()?,
    })
}

fn check_answers(row: &Row, report: &Report) -> anyhow::Result<()> {
    match row.subject {
        // A peer may not keep up, which shows as a throughput below the floor's.
        Subject::Peer(_) if row.open_loop => {
            ensure!(report.allowed > 0 && report.refused == 0, "calls were not allowed")
        }
        _ if row.refused => {
            rig::ensure_answered(report)?;
            ensure!(report.allowed == 0, "{} of {} calls were allowed", report.allowed, report.answered());
        }
        _ => rig::ensure_allowed(report)?,
    }
    ensure!(row.is_floor() || !report.unlimited, "the calls match no limit");
    Ok(())
}
