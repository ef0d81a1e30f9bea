//! Traffic through real Envoy, replayed from the access log of the example configuration.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Folder;
use crate::support::{Backend, Envoy, RedisServer, eventually};

const RULES: &str = "
- key: tenant
  limits: [{rate: 40/day}]
  descriptors:
    - {key: route, value: /login, limits: [{rate: 5/15min, algorithm: sliding_log}]}
    - {key: route, value: /export, cost: 5, limits: [{rate: 30/day}]}
    - {key: route, value: other, limits: [{rate: 12/day}]}
- {key: tenant, value: fast, limits: [{rate: 5/s}]}";

#[test]
fn a_replay_of_envoys_log_refuses_what_the_service_refused() {
    let (folder, redis, backend) = (Folder::with_rules(RULES), RedisServer::start(), Backend::start());
    let tidegate = folder.tidegate().env("REDIS_URL", redis.url()).env("ON_FAILURE", "error").start();
    let envoy = Envoy::example("envoy/envoy.yaml").cluster("tidegate", &[tidegate.address("grpc")]);
    let envoy = envoy.cluster("backend", &[backend.address()]).start();

    let answers = Mutex::new(Vec::new());
    let send = |tenant: &'static str, path: &str| {
        let header = [("x-tenant-id", tenant)];
        let status = envoy.get(path, if tenant == "anonymous" { &[] } else { &header }).status;
        answers.lock().push((tenant, status));
    };
    for (tenant, count) in [("acme", 70), ("globex", 25), ("anonymous", 40)] {
        ["/login", "/export", "/", "/orders/7", "/"].iter().cycle().take(count).for_each(|path| send(tenant, path));
    }
    let start = Instant::now();
    let flood = || {
        while answers.lock().len() < 1000 || start.elapsed() < Duration::from_secs(2) {
            send("fast", "/orders/7");
        }
    };
    std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(flood))));
    let (sent, mut refused) = (answers.lock().len(), BTreeMap::<&str, u64>::new());
    for &(tenant, status) in answers.lock().iter().filter(|(_, status)| *status != 200) {
        assert_eq!(status, 429);
        *refused.entry(tenant).or_default() += 1;
    }
    eventually("every request is logged", || envoy.logs().matches("\"start_time\"").count() == sent);

    let report = folder.replay(envoy.logs(), &["--json", "--descriptor", "tenant={x_tenant},route={route}"]).json();
    let tenants = report["tenants"].as_array().unwrap().iter();
    let mut replayed: BTreeMap<_, _> =
        tenants.map(|it| (it["tenant"].as_str().unwrap(), it["refused"].as_u64().unwrap())).collect();
    println!("of {sent} requests, the service refused {refused:?} and the replay {replayed:?}");
    let (served_fast, replayed_fast) = (refused.remove("fast").unwrap(), replayed.remove("fast").unwrap());
    assert_eq!((&report["requests"], replayed), (&sent.into(), refused));
    assert!(served_fast.abs_diff(replayed_fast) * 100 <= served_fast, "{served_fast} and {replayed_fast}");
}
