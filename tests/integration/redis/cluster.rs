use std::collections::BTreeSet;
use std::time::Duration;

use tidegate::store::StoreError;
use tidegate::store::redis::{NodeReport, Redis, Value};

use super::harness::{BRIEF, Store, assert_exact, take, tenant, used};
use crate::support::{PATIENCE, RedisCluster, RedisServer, eventually, free_address};

/// Those of the first 24 tenants that a node serves, and the others.
fn split_tenants(cluster: &RedisCluster, node: usize) -> (Vec<usize>, Vec<usize>) {
    (0..24).partition(|&number| cluster.owner(&tenant(number)) == node)
}

#[test]
fn every_shard_is_used_however_the_cluster_is_named() {
    let cluster = RedisCluster::start(3);
    let tenants: Vec<usize> = (0..24).collect();
    let dead_seed_first = format!("{},{}", free_address(), cluster.nodes[1].address());
    let stores = [
        Store::with_flags(&["--redis-type=cluster", "--redis-url", &dead_seed_first]),
        Store::connect(&cluster.nodes[0].url()),
        Store::connect(&format!("localhost:{}", cluster.nodes[2].port())),
        // These decisions are queued before the map is known.
        Store::start(Redis::from_url(&cluster.url()).unwrap()),
        Store::start(Redis::from_url(&cluster.nodes[0].url()).unwrap()),
    ];
    for (before, store) in stores.iter().rev().enumerate() {
        assert_exact(store, &tenants, before * 5, 5);
        assert_eq!(store.partition(&tenant(1)), cluster.slot(&tenant(1)) as u64);
        let addresses: BTreeSet<String> = cluster.nodes.iter().map(|node| node.address()).collect();
        eventually("the shards alone are reported", || {
            store.redis.nodes().into_iter().map(|node| node.address).collect::<BTreeSet<_>>() == addresses
        });
    }
    assert!(cluster.nodes.iter().all(|node| !node.keys("*tenant*").is_empty()));

    let primaries = stores[0].run(async |store| store.primaries()).unwrap();
    assert_eq!(BTreeSet::from_iter(primaries.iter().map(|key| cluster.owner(&key.to_string()))), [0, 1, 2].into());
    assert_eq!(stores[0].decide_all(vec![take(&[&tenant(0), &tenant(1)], 1)]), [Err(StoreError::Unreachable)]);
}

#[test]
fn a_slot_is_followed_through_its_migration() {
    let cluster = RedisCluster::start(2);
    let store = Store::connect(&cluster.url());
    let tenants: Vec<usize> = (0..24).collect();
    let (slot, from) = (cluster.slot(&tenant(0)), cluster.owner(&tenant(0)));
    let [fresh, missing] = ["fresh", "missing"].map(|name| format!("{}:{name}", tenant(0)));
    assert_exact(&store, &tenants, 0, 20);

    cluster.begin_migration(slot, from, 1 - from);
    // One key is on the old node and one is nowhere, so no node takes them in one script.
    let mixed = store.decide_all([&tenant(0), &fresh, &fresh].map(|key| take(&[key], 0)).to_vec());
    assert_eq!(mixed.iter().map(used).collect::<Vec<_>>(), [Ok(20), Ok(0), Ok(0)]);
    assert_eq!(cluster.migrate_keys(slot, from, 1 - from, 10), 1);
    cluster.nodes[1 - from].command(&["SCRIPT", "FLUSH"]);
    assert_exact(&store, &tenants, 20, 20);
    assert_eq!(store.command(&tenant(0), &["EXISTS", &tenant(0)]), Ok(Value::Integer(1)));

    let both = || vec![take(&[&tenant(0), &missing], 0)];
    assert_eq!(store.queue(both(), BRIEF).wait(), [Err(StoreError::Timeout)]);
    let patient = store.queue(both(), PATIENCE);
    let is_reported = |node: &NodeReport| node.last_error.as_ref().is_some_and(|error| error.contains("turned away"));
    eventually("the slot is reported", || store.redis.nodes().iter().any(is_reported));
    assert_eq!(store.open_breakers(), [""; 0]);
    cluster.finish_migration(slot, from, 1 - from);
    assert_eq!(used(&patient.wait()[0]), Ok(40));
    assert_exact(&store, &tenants, 40, 20);
}

#[test]
fn a_frozen_shard_holds_up_no_other_and_its_promoted_replica_is_found() {
    let mut cluster = RedisCluster::start(3);
    let replica = cluster.add_replica(0);
    let (sick, well) = split_tenants(&cluster, 0);
    // The only seed is the node that freezes.
    let store = Store::connect(&format!("redis-cluster://{}", cluster.nodes[0].address()));
    assert_exact(&store, &sick, 0, 1);
    eventually("the replica has the buckets", || cluster.nodes[replica].keys("*tenant*api").len() == sick.len());

    cluster.nodes[0].freeze();
    let stuck = store.queue(vec![take(&[&tenant(sick[0])], 1); 20_000], Duration::from_secs(1));
    assert_exact(&store, &well, 0, 20);
    assert!(stuck.wait().iter().all(Result::is_err));
    store.wait_until_open("stopped answering");
    assert_eq!(store.open_breakers(), [cluster.nodes[0].address()]);
    assert_exact(&store, &well, 20, 20);

    cluster.nodes[replica].command(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    store.wait_until_closed();
    assert_eq!(store.used(&tenant(sick[0])), sick[0] as i64 + 1);
    assert_exact(&store, &sick, 1, 5);
}

#[test]
fn a_cluster_that_is_down_opens_the_breaker_until_it_is_whole() {
    let cluster = RedisCluster::start_with(1, &["--cluster-require-full-coverage", "yes"]);
    let store = Store::connect(&cluster.url());
    assert_eq!(store.hit("key"), Ok(1));
    cluster.nodes[0].command(&["CLUSTER", "DELSLOTS", "0"]);
    eventually("a call fails", || used(&store.decide_all(vec![take(&["key"], 0)])[0]).is_err());
    store.wait_until_open("CLUSTERDOWN");
    cluster.nodes[0].command(&["CLUSTER", "ADDSLOTS", "0"]);
    assert_eq!(store.used("key"), 1);
}

#[test]
fn a_plain_server_given_as_a_cluster_is_named() {
    let server = RedisServer::start();
    let store = Store::with_flags(&["--redis-type=cluster", "--redis-url", &server.address()]);
    store.wait_until_open("cluster support disabled");
    assert_eq!(store.hit("key"), Err(StoreError::ErrorReply));
}

#[test]
fn a_node_that_announces_no_host_name_is_reached_by_its_address() {
    let cluster = RedisCluster::start_with(2, &["--cluster-preferred-endpoint-type", "hostname"]);
    // Only the second node listens at the seed's host, so that host cannot stand in for the first node's.
    cluster.nodes[1].command(&["CONFIG", "SET", "bind", "127.0.0.1 127.0.0.2"]);
    cluster.nodes[1].command(&["CONFIG", "SET", "protected-mode", "no"]);
    let store = Store::connect(&format!("redis-cluster://127.0.0.2:{}", cluster.nodes[1].port()));
    let tenants: Vec<usize> = (0..24).collect();
    assert_exact(&store, &tenants, 0, 2);

    let (slot, from) = (cluster.slot(&tenant(0)), cluster.owner(&tenant(0)));
    cluster.begin_migration(slot, from, 1 - from);
    cluster.migrate_keys(slot, from, 1 - from, 10);
    assert_exact(&store, &tenants, 2, 2);
    cluster.finish_migration(slot, from, 1 - from);
    assert_exact(&store, &tenants, 4, 2);
}
