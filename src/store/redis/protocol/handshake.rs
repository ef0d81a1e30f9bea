//! Prepares a new connection for decisions: identifies the server, loads the script and reads the clock.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::clock::{ClockSample, RedisClock};
use super::connection::{Command, Connection, Value, WriteMode};
use super::error::RedisError;
use super::topology::{Topology, query_cluster};
use crate::bucket::Key;
use crate::store::redis::script::SOURCE;
use crate::store::redis::settings::{Address, Deployment, RedisType};

/// Returns the decision script's SHA-1 and the time. It works through proxies that refuse `SCRIPT LOAD` and `TIME`.
const DIGEST_AND_TIME: &str = "local time = redis.call('TIME') return {redis.sha1hex(ARGV[1]), time[1], time[2]}";
/// Enough hash tags to be nearly sure of reaching a live shard behind a proxy.
const PROXY_PROBES: usize = 16;
/// Behind a proxy, the clock estimate is lowered after this long with no reply from the shard that is ahead.
const PROXY_CLOCK_LOWER_AFTER: Duration = Duration::from_secs(60);

static DIGEST: OnceLock<String> = OnceLock::new();

/// A connection that is ready for decisions, and what was learned about its server.
pub struct Handshake {
    pub connection: Connection,
    pub clock: RedisClock,
    pub digest: &'static str,
    /// What the configured address turned out to be. It is set only for `REDIS_TYPE=single`.
    pub topology: Option<Topology>,
    pub is_proxy: bool,
    /// Whether one server holds all keys, so that a command may name any of them.
    pub is_plain: bool,
}

impl Handshake {
    pub async fn perform(address: &Address, deployment: &Deployment) -> Result<Handshake, RedisError> {
        let is_unidentified = deployment.kind == RedisType::Single && deployment.seeds[0] == *address;
        let is_sentinel = matches!(deployment.kind, RedisType::Sentinel { .. });
        let writes = if is_unidentified || is_sentinel { WriteMode::Immediate } else { WriteMode::Coalesced };
        let mut connection = Connection::open(address, deployment, writes).await?;
        let topology =
            if is_unidentified { Some(connection.with_timeout(identify(&connection, address)).await?) } else { None };
        if topology.as_ref().is_some_and(|topology| !matches!(topology, Topology::Plain(_))) {
            connection = Connection::open(address, deployment, WriteMode::Coalesced).await?;
        }
        let is_proxy = matches!(topology, Some(Topology::Proxy(_)));
        let is_plain = is_sentinel || matches!(topology, Some(Topology::Plain(_)));
        let (clock, digest) = connection.with_timeout(load_script(&connection, is_proxy)).await?;
        Ok(Handshake { connection, clock, digest, topology, is_proxy, is_plain })
    }
}

pub fn probe_key(tag: usize) -> Key {
    Key(format!("rl:{{{tag}}}").into())
}

/// Tells a plain server, a cluster node and a proxy apart. Any doubt means a proxy, since batching tenants through
/// one would scatter a bucket over shards. Envoy's proxy answers most commands as a server does, but not `CLIENT ID`.
async fn identify(connection: &Connection, address: &Address) -> Result<Topology, RedisError> {
    let two_slots = Command::script("EVAL", "return 1", [0, 1].map(|tag| probe_key(tag).0).into_iter(), Bytes::new());
    let (slots, client, info, across_slots) = tokio::join!(
        query_cluster(connection, address),
        connection.send(Command::new("CLIENT ID")),
        connection.send(Command::new("INFO cluster")),
        connection.send(two_slots),
    );
    let claims_cluster = info.as_ref().is_ok_and(|info| info_field(info, "cluster_enabled") == Some("1"));
    let refuses_slots = across_slots.as_ref().is_err_and(|failure| failure.has_code("CROSSSLOT"));
    let is_server = matches!(client, Ok(Value::Integer(_)));
    match slots {
        Ok(topology) => Ok(topology),
        // A cluster that has no slots yet, or whose topology this user may not read.
        Err(failure) if is_server && (claims_cluster || refuses_slots && failure.has_code("NOPERM")) => Err(failure),
        Err(failure) if failure.is_node_wide() => Err(failure),
        Err(_) if is_server && !refuses_slots => Ok(Topology::Plain(address.clone())),
        Err(_) => Ok(Topology::Proxy(address.clone())),
    }
}

async fn load_script(connection: &Connection, is_proxy: bool) -> Result<(RedisClock, &'static str), RedisError> {
    // A proxy needs a key to route by. A cluster node would refuse a key from another node's slot.
    let keys: Vec<Option<Bytes>> =
        if is_proxy { (0..PROXY_PROBES).map(|tag| Some(probe_key(tag).0)).collect() } else { vec![None] };
    let lower_after = if is_proxy { PROXY_CLOCK_LOWER_AFTER } else { Duration::ZERO };
    let probes = keys.into_iter().map(|key| async {
        let sent = Instant::now();
        let reply = connection.send(Command::script("EVAL", DIGEST_AND_TIME, key.into_iter(), SOURCE.into())).await?;
        let parse = || {
            let (digest, time) = reply.items().split_first()?;
            Some((digest.text()?.to_string(), ClockSample { sent, now: time_micros(time)?, received: Instant::now() }))
        };
        parse().ok_or_else(|| RedisError::unexpected("EVAL"))
    });
    // `SCRIPT LOAD` may fail. It only saves the first decisions a `NOSCRIPT` reply and a second round trip.
    let (mut probes, _) = tokio::join!(join_all(probes), connection.send(Command::new("SCRIPT LOAD").arg(SOURCE)));
    let (digest, first) = probes.remove(probes.iter().position(Result::is_ok).unwrap_or(0))?;
    let mut clock = RedisClock::new(first, lower_after);
    probes.into_iter().flatten().for_each(|(_, sample)| clock.observe(sample));
    Ok((clock, DIGEST.get_or_init(|| digest)))
}

/// Tries a write that changes nothing, because a full or read-only server answers other commands normally.
pub async fn check_writable(connection: &Connection, beside: &Key) -> Result<(), RedisError> {
    // `XX` makes it a no-op, but Redis checks whether writes are allowed before it looks for the key.
    let write = Command::new("SET").arg(beside.with_suffix("#probe").0).arg("").arg("XX");
    match connection.with_timeout(connection.send(write)).await {
        Err(failure) if failure.is_node_wide() => Err(failure),
        _ => Ok(()),
    }
}

/// Parses the reply to `TIME`.
pub fn time_micros(time: &[Value]) -> Option<i64> {
    let [seconds, micros] = time else { return None };
    seconds.number::<i64>()?.checked_mul(1_000_000)?.checked_add(micros.number()?)
}

/// A field of the reply to `INFO`.
pub fn info_field<'a>(info: &'a Value, name: &str) -> Option<&'a str> {
    info.text()?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
