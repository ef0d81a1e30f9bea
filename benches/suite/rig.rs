//! The processes that are measured, and the load on them.

use std::ops::ControlFlow;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, ensure};
use tempfile::TempDir;
use tidegate::load::{self, Api, DescriptorPattern, Distribution, Plan, Report, Traffic};

use crate::support::{self, Process, RedisServer, http};
use crate::{Bench, rules};

pub type Settings = Vec<(&'static str, String)>;

pub const STORE_FAILURES: &str = "tidegate_store_failures_total";
pub const REDIS_DECISIONS: &str = "tidegate_redis_decisions_total";
pub const MEMORY_BUCKETS: &str = "tidegate_memory_buckets";
const DECISIONS: &str = "tidegate_decisions_total";

/// The usual load: two descriptors, 100,000 tenants with ten routes each, and 256 calls in flight.
pub fn plan(address: &str, duration: Duration) -> Plan {
    let traffic = Traffic {
        api: Api::Grpc,
        domain: rules::DOMAIN.into(),
        descriptors: descriptors([DescriptorPattern::TENANT, DescriptorPattern::TENANT_AND_ROUTE]),
        tenants: 100_000,
        routes: 10,
        distribution: Distribution::Uniform,
        value_size: 0,
        seed: rand::random(),
    };
    let timeout = Duration::from_secs(1);
    Plan {
        address: address.into(),
        traffic,
        rate: None,
        in_flight: 256,
        connections: 4,
        duration,
        calls: None,
        timeout,
    }
}

pub fn descriptors(patterns: impl IntoIterator<Item: AsRef<str>>) -> Vec<DescriptorPattern> {
    patterns.into_iter().map(|pattern| pattern.as_ref().parse().expect("a valid pattern")).collect()
}

/// Calls go at their planned times, however many are unanswered.
pub fn open_loop(plan: Plan, rate: u64) -> Plan {
    Plan { rate: Some(rate), in_flight: 100_000, ..plan }
}

/// One call for each tenant.
pub fn each_tenant_once(mut plan: Plan) -> Plan {
    plan.traffic.distribution = Distribution::Sequential;
    Plan { calls: Some(plan.traffic.tenants), duration: Duration::MAX, ..plan }
}

pub fn load(plan: &Plan) -> anyhow::Result<Report> {
    Ok(load::run(plan, |_| ControlFlow::Continue(()))?)
}

pub fn ensure_answered(report: &Report) -> anyhow::Result<()> {
    ensure!(report.errors() == 0, "calls failed: {:?}", report.summary().errors_by_cause);
    ensure!(report.answered() > 0, "no call was made");
    Ok(())
}

pub fn ensure_allowed(report: &Report) -> anyhow::Result<()> {
    ensure_answered(report)?;
    ensure!(report.refused == 0, "{} of {} calls were refused", report.refused, report.answered());
    Ok(())
}

pub fn redis_number(redis: &RedisServer, field: &str) -> anyhow::Result<f64> {
    Ok(redis.info(field).with_context(|| format!("Redis reports no {field}"))?.parse()?)
}

pub fn start_floor(bench: &Bench) -> anyhow::Result<(Process, String)> {
    let address = support::free_address();
    let mut command = Command::new(env::current_exe()?);
    command.arg("--floor").arg(address.port().to_string());
    let process = bench.machine.on_service_cores(1, || Process::spawn(&mut command));
    process.wait_until_ready(|| std::net::TcpStream::connect(address).ok());
    Ok((process, address.to_string()))
}

/// A tidegate on its default settings, but for those given.
pub struct Service {
    pub process: Process,
    pub grpc: String,
    pub http: String,
    rules: TempDir,
}

impl Service {
    pub fn start(bench: &Bench, rules: &str, settings: &[(&str, String)]) -> anyhow::Result<Service> {
        Self::start_on(1, bench, rules, settings)
    }

    /// It runs a thread for each core that it gets.
    pub fn start_on(cores: usize, bench: &Bench, rules: &str, settings: &[(&str, String)]) -> anyhow::Result<Service> {
        let folder = TempDir::new()?;
        fs::write(folder.path().join("rules.yaml"), rules)?;
        let mut command = Command::new(&bench.options.binary);
        command.env_clear().env("RULES", folder.path()).env("LOG_FORMAT", "json").envs(settings.iter().cloned());
        command.envs(["GRPC_PORT", "PORT", "DEBUG_PORT"].map(|name| (name, "0")));
        command.envs(bench.options.env.iter().map(|setting| (&setting.key, &setting.value)));
        let process = bench.machine.on_service_cores(cores, || Process::spawn(&mut command));
        let address = |listener: &str| {
            process.wait_until_ready(|| {
                let logs = process.logs();
                let mut lines = logs.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
                lines.find(|line| line["listener"] == listener)?["address"].as_str().map(String::from)
            })
        };
        let (grpc, http) = (address("grpc"), address("http"));
        process.wait_until_ready(|| {
            http::try_get(&format!("http://{http}/healthcheck")).ok().filter(|it| it.status == 200)
        });
        Ok(Service { process, grpc, http, rules: folder })
    }

    pub fn replace_rules(&self, rules: &str) -> std::io::Result<()> {
        let draft = self.rules.path().join(".draft");
        fs::write(&draft, rules)?;
        fs::rename(draft, self.rules.path().join("rules.yaml"))
    }

    /// Each is summed over its labels.
    pub fn metrics<const N: usize>(&self, names: [&str; N]) -> [f64; N] {
        let scrape = http::get(&format!("http://{}/metrics", self.http)).body;
        names.map(|name| support::metric(&scrape, name, &[]).unwrap_or(0.0))
    }

    /// Runs `work`, and fails unless the store decided `buckets` buckets for each call that it reports. Also gives the
    /// decisions that went to Redis.
    pub fn audited(
        &self,
        buckets: u64,
        work: impl FnOnce() -> anyhow::Result<Report>,
    ) -> anyhow::Result<(Report, f64)> {
        let names = [STORE_FAILURES, DECISIONS, REDIS_DECISIONS];
        let before = self.metrics(names);
        let report = work()?;
        let after = self.metrics(names);
        let [failures, decisions, in_redis] = std::array::from_fn(|index| after[index] - before[index]);
        let calls = report.answered();
        ensure!(failures == 0.0, "the failure policy answered {failures} of {calls} calls");
        ensure!(decisions == (calls * buckets) as f64, "{calls} calls reached {decisions} buckets, not {buckets} each");
        Ok((report, in_redis))
    }
}
