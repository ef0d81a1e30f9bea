//! The Redis deployments that drills break.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::rig::Settings;
use crate::support::{RedisCluster, RedisSentinel, RedisServer, TcpProxy, eventually, free_port};

const OCEAN_ROUND_TRIP: Duration = Duration::from_millis(80);

/// A running deployment.
pub struct Stage {
    /// For each region.
    pub regions: Vec<Settings>,
    /// Breaks it, calls its argument to let the outage last, and returns once Redis is back.
    pub fault: Fault,
}

type Fault = Box<dyn FnMut(&dyn Fn())>;

fn stage(url: String, fault: impl FnMut(&dyn Fn()) + 'static) -> Stage {
    Stage { regions: vec![vec![("REDIS_URL", url)]], fault: Box::new(fault) }
}

pub fn standalone(begin: fn(&mut RedisServer), end: fn(&mut RedisServer)) -> Stage {
    let mut redis = RedisServer::start();
    stage(redis.url(), move |outage| {
        begin(&mut redis);
        outage();
        end(&mut redis);
    })
}

pub fn killed() -> Stage {
    standalone(RedisServer::kill, RedisServer::restart)
}

pub fn frozen() -> Stage {
    standalone(|redis| redis.freeze(), |redis| redis.thaw())
}

pub fn full() -> Stage {
    standalone(
        |redis| drop(redis.command(&["CONFIG", "SET", "maxmemory", "1"])),
        |redis| drop(redis.command(&["CONFIG", "SET", "maxmemory", "0"])),
    )
}

pub fn read_only() -> Stage {
    standalone(
        |redis| drop(redis.command(&["REPLICAOF", "127.0.0.1", &free_port().to_string()])),
        |redis| drop(redis.command(&["REPLICAOF", "NO", "ONE"])),
    )
}

/// A server, and the proxy that is the only way to it.
struct Distant {
    proxy: TcpProxy,
    _servers: Vec<RedisServer>,
}

impl Distant {
    fn start(neighbours: Vec<RedisServer>) -> Distant {
        let server = RedisServer::start();
        Distant { proxy: TcpProxy::start(server.port()), _servers: neighbours.into_iter().chain([server]).collect() }
    }

    fn fault(self, begin: fn(&TcpProxy)) -> impl FnMut(&dyn Fn()) {
        move |outage| {
            // All of it moves in, so that the servers live as long as the stage.
            let distant = &self;
            begin(&distant.proxy);
            outage();
            distant.proxy.heal();
        }
    }
}

pub fn network(begin: fn(&TcpProxy)) -> Stage {
    let distant = Distant::start(Vec::new());
    stage(distant.proxy.url(), distant.fault(begin))
}

/// Three regions, each with its own Redis, and the global one an ocean away. Its fault cuts that link.
pub fn regions() -> Stage {
    let regional = Vec::from_iter((0..3).map(|_| RedisServer::start()));
    let urls = Vec::from_iter(regional.iter().map(RedisServer::url));
    let global = Distant::start(regional);
    global.proxy.delay(OCEAN_ROUND_TRIP);
    let settings = |(region, url)| {
        vec![("REDIS_URL", url), ("REGION", format!("region-{region}")), ("GLOBAL_REDIS_URL", global.proxy.url())]
    };
    Stage {
        regions: urls.into_iter().enumerate().map(settings).collect(),
        fault: Box::new(global.fault(TcpProxy::cut)),
    }
}

pub fn sentinel_failover() -> Stage {
    let mut sentinel = RedisSentinel::start();
    stage(sentinel.url(), move |_| {
        sentinel.primary.kill();
        sentinel.wait_until_promoted();
    })
}

pub fn cluster_failover() -> Stage {
    let mut cluster = RedisCluster::start(3);
    let replica = cluster.add_replica(0);
    cluster.set_node_timeout("2000");
    stage(cluster.url(), move |_| {
        cluster.nodes[0].kill();
        eventually("the replica is promoted", || cluster.nodes[replica].info("role").as_deref() == Some("master"));
    })
}

pub fn frozen_shard() -> Stage {
    let cluster = RedisCluster::start(3);
    stage(cluster.url(), move |outage| {
        cluster.nodes[0].freeze();
        outage();
        cluster.nodes[0].thaw();
    })
}

/// Moves the slots of the first shard's tenants, of a hundred in all, to the second.
pub fn resharding() -> Stage {
    let cluster = RedisCluster::start(3);
    let tenants = (0..100).map(|tenant| format!("tenant-{tenant:02}")).filter(|tenant| cluster.owner(tenant) == 0);
    let slots = BTreeSet::from_iter(tenants.map(|tenant| cluster.slot(&tenant)));
    stage(cluster.url(), move |_| {
        for &slot in &slots {
            cluster.begin_migration(slot, 0, 1);
            cluster.finish_migration(slot, 0, 1);
        }
    })
}
