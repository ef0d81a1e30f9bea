use super::{QUICK_SYNC, RedisServer, Resp, eventually, wait_until_synced};

const SLOTS: usize = 16_384;
const LONG_NODE_TIMEOUT: &str = "60000";

/// Primaries with equal ranges of slots, in order.
pub struct RedisCluster {
    pub nodes: Vec<RedisServer>,
    args: Vec<String>,
}

impl RedisCluster {
    pub fn start(primaries: usize) -> RedisCluster {
        Self::start_with(primaries, &[])
    }

    /// A dead or frozen primary takes only its own slots down, and is declared failed after a minute.
    pub fn start_with(primaries: usize, args: &[&str]) -> RedisCluster {
        let own = ["--cluster-enabled", "yes", "--cluster-require-full-coverage", "no"];
        let args = [&own[..], &["--cluster-node-timeout", LONG_NODE_TIMEOUT], &QUICK_SYNC, args].concat();
        let mut cluster = RedisCluster { nodes: vec![], args: args.into_iter().map(String::from).collect() };
        for index in 0..primaries {
            let node = cluster.new_node();
            let slots = index * SLOTS / primaries..(index + 1) * SLOTS / primaries;
            let slots: Vec<String> = slots.map(|slot| slot.to_string()).collect();
            let words = ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str));
            node.command(&words.collect::<Vec<_>>());
            node.command(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            cluster.join(node);
        }
        cluster.wait_until_agreed();
        cluster
    }

    /// Adds a replica of the node at `primary`, and returns its index.
    pub fn add_replica(&mut self, primary: usize) -> usize {
        self.join(self.new_node());
        // News spreads within half the node timeout.
        self.set_node_timeout("2000");
        self.wait_until_agreed();
        let (index, primary_id) = (self.nodes.len() - 1, self.id(primary));
        self.nodes[index].command(&["CLUSTER", "REPLICATE", &primary_id]);
        wait_until_synced(&self.nodes[index]);
        let knows = |node: &RedisServer| node.command(&["CLUSTER", "REPLICAS", &primary_id]) != Resp::List(vec![]);
        eventually("the replica is known", || self.nodes.iter().all(knows));
        self.set_node_timeout(LONG_NODE_TIMEOUT);
        index
    }

    /// After how many milliseconds of silence a node is declared failed.
    pub fn set_node_timeout(&self, millis: &str) {
        for node in &self.nodes {
            node.command(&["CONFIG", "SET", "cluster-node-timeout", millis]);
        }
    }

    /// `host:port,host:port,…`, for `REDIS_URL` with `REDIS_TYPE=cluster`.
    pub fn addresses(&self) -> String {
        self.nodes.iter().map(RedisServer::address).collect::<Vec<_>>().join(",")
    }

    /// A URL that describes the cluster in full.
    pub fn url(&self) -> String {
        format!("redis-cluster://{}", self.addresses())
    }

    pub fn id(&self, index: usize) -> String {
        self.nodes[index].command(&["CLUSTER", "MYID"]).text()
    }

    pub fn slot(&self, key: &str) -> i64 {
        self.nodes[0].command(&["CLUSTER", "KEYSLOT", key]).integer()
    }

    /// The index of the primary that serves `key`, as the first node sees it.
    pub fn owner(&self, key: &str) -> usize {
        let (slot, ranges) = (self.slot(key), self.nodes[0].command(&["CLUSTER", "SLOTS"]));
        let holds = |range: &&[Resp]| (range[0].integer()..=range[1].integer()).contains(&slot);
        let port = ranges.list().iter().map(Resp::list).find(holds).unwrap()[2].list()[1].integer();
        self.nodes.iter().position(|node| i64::from(node.port()) == port).unwrap()
    }

    pub fn begin_migration(&self, slot: i64, from: usize, to: usize) {
        self.nodes[to].command(&["CLUSTER", "SETSLOT", &slot.to_string(), "IMPORTING", &self.id(from)]);
        self.nodes[from].command(&["CLUSTER", "SETSLOT", &slot.to_string(), "MIGRATING", &self.id(to)]);
    }

    /// Moves up to `count` keys of a migrating slot, and returns how many there were.
    pub fn migrate_keys(&self, slot: i64, from: usize, to: usize, count: usize) -> usize {
        let keys = self.nodes[from].command(&["CLUSTER", "GETKEYSINSLOT", &slot.to_string(), &count.to_string()]);
        let port = self.nodes[to].port().to_string();
        for key in keys.list() {
            self.nodes[from].command(&["MIGRATE", "127.0.0.1", &port, &key.text(), "0", "30000"]);
        }
        keys.list().len()
    }

    pub fn finish_migration(&self, slot: i64, from: usize, to: usize) {
        while self.migrate_keys(slot, from, to, 100) > 0 {}
        for index in [to, from] {
            self.nodes[index].command(&["CLUSTER", "SETSLOT", &slot.to_string(), "NODE", &self.id(to)]);
        }
    }

    fn new_node(&self) -> RedisServer {
        RedisServer::start_with(&self.args.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn join(&mut self, node: RedisServer) {
        for other in &self.nodes {
            node.command(&["CLUSTER", "MEET", "127.0.0.1", &other.port().to_string()]);
        }
        self.nodes.push(node);
    }

    fn wait_until_agreed(&self) {
        let agrees = |node: &RedisServer| {
            let info = node.command(&["CLUSTER", "INFO"]).text();
            let members = node.command(&["CLUSTER", "NODES"]).text();
            info.contains("cluster_state:ok")
                && info.contains("cluster_slots_ok:16384")
                && members.lines().filter(|line| !line.contains("handshake")).count() == self.nodes.len()
        };
        eventually("the cluster has formed", || self.nodes.iter().all(agrees));
    }
}
