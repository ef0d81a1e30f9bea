//! One script for all slots of a cluster node, through everything that moves or copies its keys.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use tidegate::bucket::{Algorithm, Charge, Decision, Limit, Period};

use super::harness::{Store, assert_exact, take, tenant};
use crate::support::{RedisCluster, eventually};

const TENANTS: usize = 96;

fn scripts(store: &Store) -> u64 {
    store.redis.nodes().iter().map(|node| node.scripts).sum()
}

/// How many scripts it takes to read every tenant's bucket.
fn scripts_for_a_round(store: &Store) -> u64 {
    let before = scripts(store);
    assert!(
        store.decide_all((0..TENANTS).map(|number| take(&[&tenant(number)], 0)).collect()).iter().all(Result::is_ok)
    );
    scripts(store).saturating_sub(before)
}

fn wait_until_scripts_span_slots(store: &Store) {
    eventually("a script covers many slots", || (1..=4).contains(&scripts_for_a_round(store)));
}

fn route(number: usize) -> String {
    format!("{}:route", tenant(number))
}

/// Takes a token that is back within a millisecond, so that the key soon expires.
fn short_lived(number: usize) -> Decision {
    let limit = Limit::new(Algorithm::TokenBucket, 1000, Period::Micros(1_000_000), None);
    let charge = Charge::new(format!("{}:{}", tenant(number), rand::random::<u32>()).as_str().into(), limit, 1);
    Decision { charges: [charge].into_iter().collect(), record: None }
}

/// Takes from a tenant's token bucket and from its route's sliding log.
fn lasting(number: usize, tokens: i64) -> Decision {
    let mut decision = take(&[&tenant(number), &route(number)], tokens);
    decision.charges[1].limit = Limit::new(Algorithm::SlidingLog, 10_000, Period::Micros(3_600_000_000), None);
    decision
}

/// Two replicas that each charge all of every tenant's buckets in a round.
struct Load {
    stores: [Store; 2],
    rounds: AtomicI64,
}

impl Load {
    fn connect(cluster: &RedisCluster) -> Load {
        let stores = [(); 2].map(|()| Store::connect(&cluster.url()));
        stores.iter().for_each(wait_until_scripts_span_slots);
        Load { stores, rounds: AtomicI64::new(0) }
    }

    /// Every call must be decided while `change` runs.
    fn during(&self, change: impl FnOnce()) {
        let stopped = AtomicBool::new(false);
        thread::scope(|scope| {
            for store in &self.stores {
                scope.spawn(|| {
                    while !stopped.load(Relaxed) {
                        let round = (0..TENANTS).flat_map(|number| [lasting(number, 1), short_lived(number)]);
                        assert_eq!(store.decide_all(round.collect()).into_iter().find_map(Result::err), None);
                        self.rounds.fetch_add(1, Relaxed);
                        thread::sleep(Duration::from_millis(2));
                    }
                });
            }
            let changed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                self.wait_for_rounds();
                change();
                self.wait_for_rounds();
            }));
            stopped.store(true, Relaxed);
            changed.unwrap();
        });
    }

    fn wait_for_rounds(&self) {
        let before = self.rounds.load(Relaxed);
        eventually("more rounds are decided", || self.rounds.load(Relaxed) > before + 4);
    }

    #[track_caller]
    fn assert_counted_once(&self) {
        self.stores.iter().for_each(wait_until_scripts_span_slots);
        let outcomes = self.stores[0].decide_all((0..TENANTS).map(|number| lasting(number, 0)).collect());
        let counts = outcomes.into_iter().flat_map(|outcome| outcome.unwrap().readings).map(|reading| reading.used);
        assert_eq!(Vec::from_iter(counts), vec![self.rounds.load(Relaxed); 2 * TENANTS]);
    }
}

/// Starts to move the first node's lowest 4,000 slots in one step. Returns false if the server is too old for that.
fn start_atomic_migration(cluster: &RedisCluster) -> bool {
    let is_at_least = |field, least: [u32; 2]| {
        let version = cluster.nodes[0].info(field).unwrap_or_default();
        Vec::from_iter(version.split('.').filter_map(|part| part.parse::<u32>().ok()))[..] >= least[..]
    };
    if is_at_least("valkey_version", [9, 0]) {
        cluster.nodes[0].command(&["CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", "0", "3999", "NODE", &cluster.id(1)]);
    } else if is_at_least("redis_version", [8, 4]) {
        cluster.nodes[1].command(&["CLUSTER", "MIGRATION", "IMPORT", "0", "3999"]);
    } else {
        return false;
    }
    true
}

#[test]
fn resharding_under_load_loses_and_doubles_no_count() {
    let cluster = RedisCluster::start(2);
    let load = Load::connect(&cluster);
    let slots = Vec::from_iter((0..TENANTS).map(|number| cluster.slot(&tenant(number))));
    load.during(|| {
        for &slot in slots.iter().filter(|slot| (4000..8192).contains(*slot)).take(8) {
            cluster.begin_migration(slot, 0, 1);
            load.wait_for_rounds();
            assert!(cluster.migrate_keys(slot, 0, 1, 1000) >= 2);
            load.wait_for_rounds();
            cluster.finish_migration(slot, 0, 1);
        }
        let moved = tenant(slots.iter().position(|&slot| slot < 4000).unwrap());
        // A slow snapshot makes the migration carry many rounds of writes after it.
        cluster.nodes[0].command(&["CONFIG", "SET", "rdb-key-save-delay", "2000"]);
        if start_atomic_migration(&cluster) {
            eventually("the slots have moved", || cluster.owner(&moved) == 1);
        }
    });
    load.assert_counted_once();
}

#[test]
fn a_promoted_replica_has_every_count() {
    let mut cluster = RedisCluster::start(2);
    let replica = cluster.add_replica(0);
    let load = Load::connect(&cluster);
    load.during(|| {
        cluster.nodes[replica].command(&["CLUSTER", "FAILOVER"]);
        eventually("the old primary has stepped down", || cluster.nodes[0].info("role").unwrap() == "slave");
    });
    load.assert_counted_once();
}

#[test]
fn a_node_that_reloads_its_append_only_file_has_every_count() {
    let mut cluster = RedisCluster::start_with(1, &["--appendonly", "yes", "--appendfsync", "no"]);
    let load = Load::connect(&cluster);
    load.during(|| {});
    cluster.nodes[0].restart();
    load.stores.iter().for_each(|store| _ = store.used("key"));
    load.assert_counted_once();
}

#[test]
fn a_moving_slot_has_a_script_of_its_own_and_spoils_no_other() {
    let cluster = RedisCluster::start(2);
    let store = Store::connect(&cluster.url());
    wait_until_scripts_span_slots(&store);
    let (slot, from) = (cluster.slot(&tenant(0)), cluster.owner(&tenant(0)));
    cluster.begin_migration(slot, from, 1 - from);
    assert_exact(&store, &Vec::from_iter(0..TENANTS), 0, 1);
    cluster.migrate_keys(slot, from, 1 - from, 10);
    eventually("the other slots share scripts", || scripts_for_a_round(&store) <= 5);
    assert_exact(&store, &Vec::from_iter(0..TENANTS), 1, 1);
}

#[test]
fn short_lived_keys_are_looked_up_as_they_expire() {
    let cluster = RedisCluster::start(1);
    let store = Store::connect(&cluster.url());
    wait_until_scripts_span_slots(&store);
    assert!(store.decide_all((0..TENANTS).map(short_lived).collect()).iter().all(Result::is_ok));
    eventually("they are looked up", || store.hit("key").is_ok() && cluster.nodes[0].calls("exists") >= 48);
}
