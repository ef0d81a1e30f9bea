//! Failovers, resharding and proxies, under load.

use std::thread;
use std::time::Duration;

use super::{BURST, call, service, under_load, used, wait_for_breaker};
use crate::redis::sharding_proxy::envoy_in_front_of;
use crate::support::{RedisCluster, RedisSentinel, RedisServer, Tidegate, eventually};

const TENANTS: usize = 8;

fn hash_tag(tenant: usize) -> String {
    format!("{{{tenant}}}")
}

fn charged(replica: &Tidegate) -> Vec<u32> {
    let client = replica.grpc();
    (0..TENANTS).map(|tenant| used(&client, tenant)).collect()
}

#[test]
fn sentinel_replaces_a_dead_primary() {
    let mut set = RedisSentinel::start();
    let replicas = [service(&set.addresses()).env("REDIS_TYPE", "sentinel").start()];
    let client = replicas[0].grpc();
    assert_eq!(client.admitted(&call("tenant", "early"), 7), 7);
    under_load(&replicas, TENANTS, |_| {
        eventually("the replica has the bucket", || !set.replica.keys("*early*").is_empty());
        set.primary.kill();
        set.wait_until_promoted();
    });
    assert_eq!(used(&client, "early"), 7);
}

#[test]
fn a_cluster_replaces_a_dead_primary() {
    let mut cluster = RedisCluster::start(3);
    let promoted = cluster.add_replica(0);
    let safe: Vec<usize> = (0..TENANTS).filter(|&tenant| cluster.owner(&hash_tag(tenant)) != 0).collect();
    assert!((1..TENANTS).contains(&safe.len()));
    let replicas = [service(&cluster.addresses()).env("REDIS_TYPE", "cluster").start()];
    let allowed = under_load(&replicas, TENANTS, |_| {
        cluster.set_node_timeout("2000");
        cluster.nodes[0].kill();
        eventually("the replica is promoted", || cluster.nodes[promoted].info("role").unwrap() == "master");
    });
    let charged = charged(&replicas[0]);
    assert!(safe.iter().all(|&tenant| charged[tenant] == allowed[tenant]), "{charged:?} {allowed:?}");
    wait_for_breaker(&replicas[0], false);
}

#[test]
fn a_live_resharding_loses_no_count() {
    let cluster = RedisCluster::start(2);
    let replicas = [service(&cluster.url()).start()];
    let allowed = under_load(&replicas, TENANTS, |load| {
        // One way only: two nodes that swap slots at once can each come to believe that the other has them.
        let tags = (0..TENANTS).map(hash_tag).filter(|tag| cluster.owner(tag) == 0);
        let slots: Vec<i64> = tags.map(|tag| cluster.slot(&tag)).collect();
        slots.iter().for_each(|&slot| cluster.begin_migration(slot, 0, 1));
        load.wait_for_progress();
        assert!(slots.iter().map(|&slot| cluster.migrate_keys(slot, 0, 1, 10)).sum::<usize>() > 1);
        load.wait_for_progress();
        slots.iter().for_each(|&slot| cluster.finish_migration(slot, 0, 1));
    });
    assert_eq!(charged(&replicas[0]), allowed);
    assert_eq!(replicas[0].metric("tidegate_store_failures_total", &[]).unwrap_or(0.0), 0.0);
}

#[test]
fn tenants_on_other_shards_get_exact_decisions_while_one_is_frozen() {
    let cluster = RedisCluster::start(2);
    let (sick, well): (Vec<usize>, Vec<usize>) =
        (0..TENANTS).partition(|&tenant| cluster.owner(&hash_tag(tenant)) == 0);
    let replica = service(&cluster.url()).env("THREADS", "1").start();
    let client = replica.grpc();
    cluster.nodes[0].freeze();
    thread::scope(|scope| {
        let stuck = scope.spawn(|| client.send(&call("tenant", sick[0]).timeout(Duration::from_secs(2))));
        assert!(well.iter().all(|tenant| client.admitted(&call("tenant", tenant), 20) == 20));
        assert_eq!(stuck.join().unwrap().problem()["reason"], "store_unavailable");
    });
    wait_for_breaker(&replica, true);
    assert!(
        well.iter().all(|tenant| client.admitted(&call("tenant", tenant), 20) == 20 && used(&client, tenant) == 40)
    );
}

/// Every call needs one scarce bucket and a tenant's, which lie in different slots.
fn assert_never_over_admits(redis_url: &str) {
    let builder = service(redis_url);
    let replicas = [builder.start(), builder.start()];
    let admitted: Vec<u32> = thread::scope(|scope| {
        let caller = |tenant: usize| {
            let client = replicas[tenant % 2].grpc();
            scope.spawn(move || client.admitted(&call("tenant", tenant).and("scarce=one"), BURST) as u32)
        };
        (0..TENANTS).map(caller).collect::<Vec<_>>().into_iter().map(|caller| caller.join().unwrap()).collect()
    });
    assert_eq!(admitted.iter().sum::<u32>(), BURST as u32);
    eventually("refused calls have been refunded", || charged(&replicas[0]) == admitted);
}

#[test]
fn requests_that_span_slots_never_over_admit() {
    assert_never_over_admits(&RedisCluster::start(2).url());
}

#[test]
fn decisions_are_exact_through_envoys_redis_proxy() {
    let shards = [RedisServer::start(), RedisServer::start()];
    let envoy = envoy_in_front_of(&shards);
    assert_never_over_admits(&envoy.address().to_string());
}
