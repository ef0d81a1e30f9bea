//! The built binary while Redis fails.

mod deadlines;
mod outages;
mod readiness;
mod topologies;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use crate::support::{Call, Grpc, Tidegate, TidegateBuilder, eventually, eventually_some};

const BURST: usize = 12;
const PLENTY: u32 = 1_000_000;

/// No bucket refills within a test. A `tenant` or `scarce` call is allowed only if Redis has decided it.
const RULES: &str = "
domain: api
descriptors:
  - key: tenant
    limits: [{rate: 1/year, burst: 1000000}]
    on_failure: deny
  - key: scarce
    limits: [{rate: 1/year, burst: 12}]
    on_failure: deny
  - {key: local, limits: [{rate: 1/year, burst: 12}]}
  - {key: share, limits: [{rate: 1/year, burst: 12}], on_failure: share}
  - {key: allow, limits: [{rate: 1/year, burst: 12}], on_failure: allow}
  - {key: error, limits: [{rate: 1/year, burst: 12}], on_failure: error}
";

fn service(redis_url: &str) -> TidegateBuilder {
    Tidegate::with_rules(RULES).env("REDIS_URL", redis_url)
}

fn call(key: &str, value: impl ToString) -> Call {
    Call::new("api", &format!("{key}={}", value.to_string()))
}

/// How many of a tenant's tokens are in use, once Redis answers.
#[track_caller]
fn used(client: &Grpc, tenant: impl ToString) -> u32 {
    let probe = call("tenant", tenant).hits(0).timeout(Duration::from_secs(1));
    PLENTY
        - eventually_some("Redis decides", || Some(client.send(&probe)).filter(|answer| answer.allowed())).remaining()
}

#[track_caller]
fn wait_for_breaker(replica: &Tidegate, open: bool) {
    let is_open = || replica.metric("tidegate_redis_breaker_open", &[]).is_some_and(|count| count > 0.0);
    eventually(if open { "a breaker opens" } else { "every breaker closes" }, || is_open() == open);
}

/// Runs `scenario` while each replica gets steady calls for `tenants` tenants. Any gRPC error fails the test.
/// Returns how many calls were allowed for each tenant.
fn under_load(replicas: &[Tidegate], tenants: usize, scenario: impl FnOnce(&Load)) -> Vec<u32> {
    let load = Load { stopped: AtomicBool::new(false), allowed: (0..tenants).map(|_| AtomicUsize::new(0)).collect() };
    thread::scope(|scope| {
        for replica in replicas.iter().flat_map(|replica| [replica; 2]) {
            scope.spawn(|| load.drive(&replica.grpc()));
        }
        let _stops = Stop(&load);
        load.wait_for_progress();
        scenario(&load);
        load.wait_for_progress();
    });
    load.counts()
}

struct Load {
    stopped: AtomicBool,
    allowed: Vec<AtomicUsize>,
}

impl Load {
    fn drive(&self, client: &Grpc) {
        for (tenant, allowed) in self.allowed.iter().enumerate().cycle().take_while(|_| !self.stopped.load(Relaxed)) {
            allowed.fetch_add(client.send(&call("tenant", tenant)).allowed().into(), Relaxed);
            thread::sleep(Duration::from_millis(4));
        }
    }

    fn counts(&self) -> Vec<u32> {
        self.allowed.iter().map(|count| count.load(Relaxed) as u32).collect()
    }

    /// Until Redis has decided more calls for every tenant.
    #[track_caller]
    fn wait_for_progress(&self) {
        let before = self.counts();
        eventually("every tenant is served", || self.counts().iter().zip(&before).all(|(now, then)| *now > then + 2));
    }
}

/// Ends the load even if the scenario panics.
struct Stop<'a>(&'a Load);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.stopped.store(true, Relaxed);
    }
}
