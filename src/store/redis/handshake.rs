//! What is asked of a new connection before decisions are trusted to it.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::clock::{Clock, Sample};
use super::deployment::Topology;
use super::discovery::{self, Map};
use super::failure::Failure;
use super::link::{Command, Link, Value, Writes};
use super::node::Node;
use super::script::SOURCE;
use crate::bucket::Key;

/// Has Redis work out the script's digest, which works where `SCRIPT LOAD` does not, and reads its clock.
const GREETING: &str = "local time = redis.call('TIME') return {redis.sha1hex(ARGV[1]), time[1], time[2]}";
/// Enough hash tags to be nearly sure of reaching a live shard behind a proxy.
const PROXY_GREETINGS: usize = 16;
/// How long a proxy's other shards must be behind the leading clock before that is forgotten.
const PROXY_CLOCK_PATIENCE: Duration = Duration::from_secs(60);

static DIGEST: OnceLock<String> = OnceLock::new();

pub struct Handshake {
    pub link: Link,
    pub clock: Clock,
    pub digest: &'static str,
    /// What the configured address proved to be, if no topology was stated.
    pub map: Option<Map>,
}

impl Handshake {
    pub async fn with(node: &Node) -> Result<Handshake, Failure> {
        let deployment = &node.core.redis.deployment;
        let is_unidentified = deployment.topology == Topology::Single && deployment.seeds[0] == node.address;
        let is_sharded = !is_unidentified && !matches!(deployment.topology, Topology::Sentinel { .. });
        let writes = if is_sharded { Writes::Gathered } else { Writes::AtOnce };
        let mut link = Link::open(&node.address, deployment, writes).await?;
        let map = if is_unidentified { Some(link.patiently(identify(&link, node)).await?) } else { None };
        if map.as_ref().is_some_and(|map| !matches!(map, Map::Plain(_))) {
            link = Link::open(&node.address, deployment, Writes::Gathered).await?;
        }
        let (clock, digest) = link.patiently(greet(&link, matches!(map, Some(Map::Proxy(_))))).await?;
        Ok(Handshake { link, clock, digest, map })
    }
}

pub fn probe_key(tag: usize) -> Key {
    Key(format!("rl:{{{tag}}}").into())
}

/// Taking a proxy for a plain Redis would scatter a bucket over the shards, so any doubt makes it a proxy. Envoy's
/// answers `PING`, `INFO` and `CLUSTER SLOTS` much as a server would, but not `CLIENT ID`.
async fn identify(link: &Link, node: &Node) -> Result<Map, Failure> {
    let two_slots = Command::script("EVAL", "return 1", [0, 1].map(|tag| probe_key(tag).0).into_iter(), Bytes::new());
    let (slots, client, info, across_slots) = tokio::join!(
        discovery::ask_cluster(link, &node.address),
        link.send(Command::new("CLIENT ID")),
        link.send(Command::new("INFO cluster")),
        link.send(two_slots),
    );
    let claims_cluster = info.as_ref().is_ok_and(|info| field(info, "cluster_enabled") == Some("1"));
    let refuses_slots = across_slots.as_ref().is_err_and(|failure| failure.has_code("CROSSSLOT"));
    let is_server = matches!(client, Ok(Value::Integer(_)));
    match slots {
        Ok(map) => Ok(map),
        // A cluster that has no slots yet, or whose map this user may not read.
        Err(failure) if is_server && (claims_cluster || refuses_slots && failure.has_code("NOPERM")) => Err(failure),
        Err(failure) if failure.is_node_wide() => Err(failure),
        Err(_) if is_server && !refuses_slots => Ok(Map::Plain(node.address.clone())),
        Err(_) => Ok(Map::Proxy(node.address.clone())),
    }
}

async fn greet(link: &Link, is_proxy: bool) -> Result<(Clock, &'static str), Failure> {
    // A proxy needs a key to route by. A cluster's node would refuse one from another's slot.
    let routes: Vec<Option<Bytes>> =
        if is_proxy { (0..PROXY_GREETINGS).map(|tag| Some(probe_key(tag).0)).collect() } else { vec![None] };
    let patience = if is_proxy { PROXY_CLOCK_PATIENCE } else { Duration::ZERO };
    let greetings = routes.into_iter().map(|key| async {
        let sent = Instant::now();
        let reply = link.send(Command::script("EVAL", GREETING, key.into_iter(), SOURCE.into())).await?;
        let parse = || {
            let (digest, time) = reply.items().split_first()?;
            Some((digest.text()?.to_string(), Sample { sent, now: micros(time)?, received: Instant::now() }))
        };
        parse().ok_or_else(|| Failure::unexpected("EVAL"))
    });
    // Only to spare the first decisions a second trip: they bring the source themselves if they must.
    let (mut greetings, _) = tokio::join!(join_all(greetings), link.send(Command::new("SCRIPT LOAD").arg(SOURCE)));
    let (digest, first) = greetings.remove(greetings.iter().position(Result::is_ok).unwrap_or(0))?;
    let mut clock = Clock::new(first, patience);
    greetings.into_iter().flatten().for_each(|(_, sample)| clock.observe(sample));
    Ok((clock, DIGEST.get_or_init(|| digest)))
}

/// A server that is full or read-only answers everything else as if it were well.
pub async fn prove_writable(link: &Link, beside: &Key) -> Result<(), Failure> {
    // Redis refuses this as it would any write, before it finds that there is no such key to replace.
    let write = Command::new("SET").arg(beside.with_suffix("#probe").0).arg("").arg("XX");
    match link.patiently(link.send(write)).await {
        Err(failure) if failure.is_node_wide() => Err(failure),
        _ => Ok(()),
    }
}

/// The reply to `TIME`.
pub fn micros(time: &[Value]) -> Option<i64> {
    let [seconds, micros] = time else { return None };
    seconds.number::<i64>()?.checked_mul(1_000_000)?.checked_add(micros.number()?)
}

/// A field of the reply to `INFO`.
pub fn field<'a>(info: &'a Value, name: &str) -> Option<&'a str> {
    info.text()?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}
