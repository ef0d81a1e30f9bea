//! A new rule's whole way, through Envoy and two replicas.

use std::collections::BTreeSet;

use super::*;
use crate::support::{Backend, Envoy, RedisServer};

const TENANTS: usize = 1000;
/// The tenants whose traffic is compared between shadow and enforcement.
const REGULARS: usize = 80;

/// Two requests a route, and with `stage` a new rule that allows one export.
fn rules(version: u64, stage: Option<&str>) -> String {
    let older = "      - key: route\n        limits: [{rate: 2/day}]\n";
    let newer = stage.map(|stage| {
        format!("      - key: route\n        value: /export\n        limits: [{{rate: 1/day}}]\n        {stage}\n")
    });
    let newer = newer.unwrap_or_default();
    format!("domain: api\nversion: {version}\ndescriptors:\n  - key: tenant\n    descriptors:\n{older}{newer}")
}

/// How many of a tenant's exports get through.
fn exports(envoy: &Envoy, tenant: usize, requests: usize) -> usize {
    let admitted = |_: &usize| {
        let status = envoy.get("/export", &[("x-tenant-id", &format!("t{tenant}"))]).status;
        assert!(matches!(status, 200 | 429), "{status}");
        status == 200
    };
    (0..requests).filter(admitted).count()
}

/// Ten tenants at a time, with the results in order.
fn for_each_tenant(measure: impl Fn(usize) -> usize + Sync) -> Vec<usize> {
    let (measure, share) = (&measure, TENANTS / 10);
    std::thread::scope(|scope| {
        let spawn = |first| scope.spawn(move || (first..first + share).map(measure).collect::<Vec<_>>());
        let threads: Vec<_> = (0..TENANTS).step_by(share).map(spawn).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn with_one(counts: &[usize]) -> BTreeSet<usize> {
    (0..TENANTS).filter(|&tenant| counts[tenant] == 1).collect()
}

struct Deployment {
    redis: RedisServer,
    replicas: [Tidegate; 2],
    envoy: Envoy,
    _backend: Backend,
}

impl Deployment {
    fn start() -> Deployment {
        let (redis, backend) = (RedisServer::start(), Backend::start());
        let replicas = start(&with_redis(&rules(1, None), &redis.url()));
        let envoy = Envoy::example("envoy/envoy.yaml")
            .cluster("tidegate", &replicas.each_ref().map(|replica| replica.address("grpc")))
            .cluster("backend", &[backend.address()])
            .start();
        eventually("Envoy uses both replicas", || envoy.stat("cluster.tidegate.membership_healthy") == 2);
        Deployment { redis, replicas, envoy, _backend: backend }
    }

    /// Ships the rules, and starts every tenant afresh.
    fn ship(&self, version: u64, stage: &str) {
        self.replicas[0].write_rules(&rules(version, Some(stage)));
        eventually("status shows the new version on both replicas", || {
            let status = self.replicas[0].cli(&["status", "--json"]).json();
            list(&status["domains"][0]["replicas"]).iter().filter(|replica| replica["version"] == version).count() == 2
        });
        let buckets = self.redis.keys("rl:{*");
        self.redis.command(&["DEL", "none"].into_iter().chain(buckets.iter().map(String::as_str)).collect::<Vec<_>>());
    }

    /// One to four requests from each regular tenant. Returns the refusals.
    fn regular_traffic(&self) -> usize {
        (0..REGULARS).map(|tenant| tenant % 4 + 1 - exports(&self.envoy, tenant, tenant % 4 + 1)).sum()
    }

    /// The tenants that one replica holds to the new rule, by the limit that it reports.
    fn chosen(&self, replica: usize) -> BTreeSet<usize> {
        let client = self.replicas[replica].grpc();
        let limit = |tenant: usize| {
            let answer = client.check("api", &format!("tenant=t{tenant}, route=/export"));
            answer.0.statuses[0].current_limit.as_ref().unwrap().requests_per_unit as usize
        };
        with_one(&for_each_tenant(limit))
    }

    fn run(&self, code: i32, command: &[&str]) -> Output {
        until_exit(code, || self.replicas[1].cli(command))
    }
}

#[test]
fn a_rule_goes_from_draft_to_shadow_to_canary_to_all_and_is_pulled() {
    let deployment = Deployment::start();
    let Deployment { replicas, envoy, .. } = &deployment;

    // Write it, and see what it changes and what it would match.
    let drafts = tempfile::tempdir().unwrap();
    let [old, new] = ["old.yaml", "new.yaml"].map(|name| drafts.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&old, rules(1, None)).unwrap();
    std::fs::write(&new, rules(2, Some("shadow_mode: true"))).unwrap();
    let changes = expect(0, replicas[0].cli(&["check", &new, "--against", &old])).stdout;
    assert!(changes.contains("/export"), "{changes}");
    let explained = expect(0, replicas[0].cli(&["explain", "--rules", &new, "tenant=t1", "route=/export"])).stdout;
    assert!(["new.yaml:7", "new.yaml:10", "shadow"].iter().all(|part| explained.contains(part)), "{explained}");

    // In shadow only the older rule refuses, and `top` tells whom the new one would.
    deployment.ship(2, "shadow_mode: true");
    assert_eq!(deployment.regular_traffic(), REGULARS / 4 * (1 + 2));
    let top = deployment.run(0, &["top", "--json", "--limit", "200"]).json();
    let shadow = list(&top["rules"]).iter().find(|rule| rule["stage"] == "shadow").unwrap();
    let foretold = shadow["shadow_refused"].as_u64().unwrap();
    assert_eq!(list(&shadow["would_refuse"]).len(), REGULARS / 4 * 3);
    let metric = |replica: &Tidegate| replica.metric("tidegate_decisions_total", &[("outcome", "shadow_denied")]);
    let by_replica = replicas.each_ref().map(|replica| metric(replica).unwrap() as u64);
    assert!(by_replica.iter().all(|&count| count > 0) && by_replica.iter().sum::<u64>() == foretold, "{by_replica:?}");

    // At 10%, the chosen get one export and everybody else still gets the older rule's two.
    deployment.ship(3, "enforce: {percent: 10}");
    let admitted = for_each_tenant(|tenant| exports(envoy, tenant, 3));
    let tenth = with_one(&admitted);
    assert!((70..=130).contains(&tenth.len()), "{}", tenth.len());
    assert_eq!(admitted.iter().filter(|&&count| count == 2).count(), TENANTS - tenth.len());
    assert_eq!((&deployment.chosen(0), &deployment.chosen(1)), (&tenth, &tenth));

    deployment.ship(4, "enforce: {percent: 50}");
    let half = deployment.chosen(0);
    assert!((440..=560).contains(&half.len()) && half.is_superset(&tenth), "{}", half.len());

    // For all: the same traffic gets the refusals that shadow foretold.
    deployment.ship(5, "");
    assert_eq!(deployment.regular_traffic() as u64, foretold);
    assert_eq!(foretold as usize, REGULARS / 4 * (1 + 2 + 3));

    // Why is t3 getting 429?
    let bucket = deployment.run(3, &["inspect", "tenant=t3", "route=/export", "--json"]).json()["buckets"][0].take();
    assert!(bucket["refusing"] == true && bucket["rule"]["id"] == shadow["id"], "{bucket}");
    deployment.run(0, &["reset", "tenant=t3", "route=/export"]);
    assert_eq!(exports(envoy, 3, 4), 1);

    // Pull it, and put it back.
    assert!(deployment.run(0, &["mode", "shadow"]).stdout.contains("confirmed by 2 replicas"));
    assert_eq!(exports(envoy, 3, 8), 8);
    assert!(deployment.run(3, &["status"]).stdout.contains("kill switch shadow"));
    deployment.run(0, &["mode", "clear"]);
    assert_eq!(exports(envoy, 3, 8), 0);
}
