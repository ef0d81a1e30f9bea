//! Tells a plain server, a cluster node and a proxy apart.

use futures_util::future::join_all;

use super::connection::Connection;
use super::error::RedisError;
use super::handshake::{PROXY_PROBES, info_field, probe_keys};
use super::resp::{Command, Value};
use super::topology::{Topology, query_cluster};
use crate::bucket::Key;
use crate::store::redis::settings::Address;

/// Returns the address of a Lua table, which differs from one server process to the next.
const SERVER_IDENTITY: &str = "return tostring(redis)";

/// Any doubt means a proxy, since batching tenants through one would scatter a bucket over shards.
///
/// Envoy's proxy answers most commands as a server does, `CLUSTER SLOTS` included. It refuses `CLIENT ID`, as some
/// managed servers do too, and it refuses a script with no key to route by.
pub async fn identify(connection: &Connection, address: &Address, key_prefix: &str) -> Result<Topology, RedisError> {
    let keys: Vec<Key> = probe_keys(key_prefix).take(PROXY_PROBES).collect();
    let identity = |keys: &[Key]| {
        connection.send(Command::script("EVAL", SERVER_IDENTITY, keys.len()).args(keys.iter().map(|key| &key.0)))
    };
    let (slots, client, info, keyless, two_slots) = tokio::join!(
        query_cluster(connection, address),
        connection.send(Command::new("CLIENT ID")),
        connection.send(Command::new("INFO cluster")),
        identity(&[]),
        identity(&keys[..2]),
    );
    // A server that is loading or busy runs no script, which says nothing about what it is.
    if let Some(failure) = keyless.as_ref().err().filter(|failure| failure.is_node_wide()) {
        return Err(failure.clone());
    }
    let has_client_id = matches!(client, Ok(Value::Integer(_)));
    let is_server = has_client_id || keyless.is_ok();
    let claims_cluster = info.as_ref().is_ok_and(|info| info_field(info, "cluster_enabled") == Some("1"));
    let refuses_slots = two_slots.as_ref().is_err_and(|failure| failure.has_code("CROSSSLOT"));
    let has_one_server =
        async || has_client_id || join_all(keys.chunks(1).map(identity)).await.iter().all(|other| *other == keyless);
    match slots {
        Ok(topology) if is_server => Ok(topology),
        // A cluster that has no slots yet, or whose topology this user may not read.
        Err(failure) if is_server && (claims_cluster || refuses_slots && failure.has_code("NOPERM")) => Err(failure),
        Err(failure) if failure.is_node_wide() => Err(failure),
        Err(_) if is_server && two_slots.is_ok() && has_one_server().await => Ok(Topology::Plain(address.clone())),
        _ => Ok(Topology::Proxy(address.clone())),
    }
}
