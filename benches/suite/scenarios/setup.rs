//! Starts the Redis deployments that the scenarios use, each with the fault that can be injected into it.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::service::Settings;
use crate::support::{RedisCluster, RedisSentinel, RedisServer, TcpProxy, eventually, free_port};

const CROSS_REGION_ROUND_TRIP: Duration = Duration::from_millis(80);
const DISTANT_ROUND_TRIP: Duration = Duration::from_millis(10);

/// A running Redis deployment and its fault.
pub struct RedisSetup {
    /// The settings for the replicas of each region.
    pub regions: Vec<Settings>,
    /// Starts the fault, calls its argument to wait out the outage, and returns once Redis is back.
    pub inject_fault: InjectFault,
}

type InjectFault = Box<dyn FnMut(&dyn Fn())>;

fn one_region(url: String, fault: impl FnMut(&dyn Fn()) + 'static) -> RedisSetup {
    RedisSetup { regions: vec![vec![("REDIS_URL", url)]], inject_fault: Box::new(fault) }
}

pub fn standalone(begin: fn(&mut RedisServer), end: fn(&mut RedisServer)) -> RedisSetup {
    let mut redis = RedisServer::start();
    one_region(redis.url(), move |outage| {
        begin(&mut redis);
        outage();
        end(&mut redis);
    })
}

pub fn killed() -> RedisSetup {
    standalone(RedisServer::kill, RedisServer::restart)
}

pub fn frozen() -> RedisSetup {
    standalone(|redis| redis.freeze(), |redis| redis.thaw())
}

pub fn full() -> RedisSetup {
    standalone(
        |redis| drop(redis.command(&["CONFIG", "SET", "maxmemory", "1"])),
        |redis| drop(redis.command(&["CONFIG", "SET", "maxmemory", "0"])),
    )
}

pub fn read_only() -> RedisSetup {
    standalone(
        |redis| drop(redis.command(&["REPLICAOF", "127.0.0.1", &free_port().to_string()])),
        |redis| drop(redis.command(&["REPLICAOF", "NO", "ONE"])),
    )
}

/// A Redis server that is reached through a proxy, which can delay or cut the traffic.
struct ProxiedRedis {
    proxy: TcpProxy,
    _servers: Vec<RedisServer>,
}

impl ProxiedRedis {
    fn start(other_servers: Vec<RedisServer>) -> ProxiedRedis {
        let server = RedisServer::start();
        ProxiedRedis {
            proxy: TcpProxy::start(server.port()),
            _servers: other_servers.into_iter().chain([server]).collect(),
        }
    }

    fn fault(self, begin: fn(&TcpProxy)) -> impl FnMut(&dyn Fn()) {
        move |outage| {
            // This makes the closure capture all of `self`, so that the servers live as long as it does.
            let proxied = &self;
            begin(&proxied.proxy);
            outage();
            proxied.proxy.heal();
        }
    }
}

pub fn network(begin: fn(&TcpProxy)) -> RedisSetup {
    let proxied = ProxiedRedis::start(Vec::new());
    one_region(proxied.proxy.url(), proxied.fault(begin))
}

pub fn distant() -> RedisSetup {
    let proxied = ProxiedRedis::start(Vec::new());
    proxied.proxy.delay(DISTANT_ROUND_TRIP);
    one_region(proxied.proxy.url(), proxied.fault(|_| {}))
}

/// Starts three regional Redis servers, and a global one with 80 ms of latency. The fault cuts off the global one.
pub fn regions() -> RedisSetup {
    let regional = Vec::from_iter((0..3).map(|_| RedisServer::start()));
    let urls = Vec::from_iter(regional.iter().map(RedisServer::url));
    let global = ProxiedRedis::start(regional);
    global.proxy.delay(CROSS_REGION_ROUND_TRIP);
    let settings = |(region, url)| {
        vec![("REDIS_URL", url), ("REGION", format!("region-{region}")), ("GLOBAL_REDIS_URL", global.proxy.url())]
    };
    RedisSetup {
        regions: urls.into_iter().enumerate().map(settings).collect(),
        inject_fault: Box::new(global.fault(TcpProxy::cut)),
    }
}

pub fn sentinel_failover() -> RedisSetup {
    let mut sentinel = RedisSentinel::start();
    one_region(sentinel.url(), move |_| {
        sentinel.primary.kill();
        sentinel.wait_until_promoted();
    })
}

pub fn cluster_failover() -> RedisSetup {
    let mut cluster = RedisCluster::start(3);
    let replica = cluster.add_replica(0);
    cluster.set_node_timeout("2000");
    one_region(cluster.url(), move |_| {
        cluster.nodes[0].kill();
        eventually("the replica is promoted", || cluster.nodes[replica].info("role").as_deref() == Some("master"));
    })
}

pub fn frozen_shard() -> RedisSetup {
    let cluster = RedisCluster::start(3);
    one_region(cluster.url(), move |outage| {
        cluster.nodes[0].freeze();
        outage();
        cluster.nodes[0].thaw();
    })
}

/// Starts a Cluster whose fault migrates the slots of the first shard's tenants to the second shard.
pub fn resharding() -> RedisSetup {
    let cluster = RedisCluster::start(3);
    let tenants = (0..100).map(|tenant| format!("tenant-{tenant:02}")).filter(|tenant| cluster.owner(tenant) == 0);
    let slots = BTreeSet::from_iter(tenants.map(|tenant| cluster.slot(&tenant)));
    one_region(cluster.url(), move |_| {
        for &slot in &slots {
            cluster.begin_migration(slot, 0, 1);
            cluster.finish_migration(slot, 0, 1);
        }
    })
}
