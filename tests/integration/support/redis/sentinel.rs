use super::{QUICK_SYNC, RedisServer, Resp, eventually, wait_until_synced};

/// A primary, its replica, and sentinels that watch them with a quorum of one.
pub struct RedisSentinel {
    pub primary: RedisServer,
    pub replica: RedisServer,
    pub sentinels: Vec<RedisServer>,
}

impl RedisSentinel {
    pub const NAME: &str = "limits";

    pub fn start() -> RedisSentinel {
        Self::start_with(1, None, None)
    }

    pub fn start_with(sentinels: usize, password: Option<&str>, sentinel_password: Option<&str>) -> RedisSentinel {
        let mut args = QUICK_SYNC.to_vec();
        args.extend(password.iter().flat_map(|password| ["--requirepass", password, "--masterauth", password]));
        let (primary, replica) = (RedisServer::start_with(&args), RedisServer::start_with(&args));
        replica.command(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()]);
        wait_until_synced(&replica);

        let name = Self::NAME;
        let mut config = format!("sentinel monitor {name} 127.0.0.1 {} 1\n", primary.port());
        config += &format!("sentinel down-after-milliseconds {name} 2000\nsentinel failover-timeout {name} 5000\n");
        config.extend(password.map(|password| format!("sentinel auth-pass {name} {password}\n")));
        let mut args = vec!["--sentinel"];
        args.extend(sentinel_password.iter().flat_map(|password| ["--requirepass", password]));
        let sentinels: Vec<_> = (0..sentinels).map(|_| RedisServer::start_configured(&config, &args)).collect();

        let sees_replica = |sentinel: &RedisServer| {
            let replicas = sentinel.command(&["SENTINEL", "REPLICAS", name]);
            let link_is_up = |pair: &[Resp]| pair[0].text() == "master-link-status" && pair[1].text() == "ok";
            replicas.list().iter().any(|replica| replica.list().chunks(2).any(link_is_up))
        };
        eventually("the sentinels know the replica", || sentinels.iter().all(sees_replica));
        RedisSentinel { primary, replica, sentinels }
    }

    /// `name,host:port,…`, for `REDIS_URL` with `REDIS_TYPE=sentinel`.
    pub fn addresses(&self) -> String {
        format!("{},{}", Self::NAME, self.hosts())
    }

    /// A URL that describes the deployment in full, but for its passwords.
    pub fn url(&self) -> String {
        format!("redis-sentinel://{}?sentinelServiceName={}", self.hosts(), Self::NAME)
    }

    /// Promotes the replica while the primary is alive.
    pub fn fail_over(&self) {
        eventually("a failover starts", || {
            self.sentinels[0].try_command(&["SENTINEL", "FAILOVER", Self::NAME]).is_ok()
        });
        self.wait_until_promoted();
    }

    pub fn wait_until_promoted(&self) {
        eventually("the replica is promoted", || {
            let address = self.sentinels[0].command(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::NAME]);
            address.list()[1].text() == self.replica.port().to_string()
        });
    }

    fn hosts(&self) -> String {
        self.sentinels.iter().map(RedisServer::address).collect::<Vec<_>>().join(",")
    }
}
