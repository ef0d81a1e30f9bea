//! Starts the Redis servers that a row needs.

use std::fs;

use tempfile::TempDir;

use crate::row::Store;
use crate::service::{Settings, redis_number};
use crate::support::{RedisCluster, RedisServer, free_port};

/// The Redis servers of one kind of store, and the settings that point tidegate at them.
#[derive(Default)]
pub struct StoreServers {
    servers: Vec<RedisServer>,
    pub settings: Settings,
    _certificates: Option<TempDir>,
}

impl StoreServers {
    pub fn start(store: Store) -> anyhow::Result<StoreServers> {
        let (url, servers) = match store {
            Store::Embedded => return Ok(StoreServers::default()),
            Store::TlsRedis => return Self::start_with_tls(),
            Store::Redis => {
                let server = RedisServer::start();
                (server.url(), vec![server])
            }
            Store::Cluster => {
                let cluster = RedisCluster::start(3);
                (cluster.url(), cluster.nodes)
            }
        };
        Ok(StoreServers { servers, settings: vec![("REDIS_URL", url)], _certificates: None })
    }

    fn start_with_tls() -> anyhow::Result<StoreServers> {
        let (folder, port) = (TempDir::new()?, free_port().to_string());
        let [certificate, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        fs::write(&certificate, identity.cert.pem())?;
        fs::write(&key, identity.signing_key.serialize_pem())?;
        let files = ["--tls-cert-file", &certificate, "--tls-key-file", &key];
        let server = RedisServer::start_with(&[["--tls-port", &port, "--tls-auth-clients", "no"], files].concat());
        let settings = vec![("REDIS_URL", format!("rediss://127.0.0.1:{port}")), ("REDIS_TLS_CACERT", certificate)];
        Ok(StoreServers { servers: vec![server], settings, _certificates: Some(folder) })
    }

    pub fn pids(&self) -> anyhow::Result<Vec<u32>> {
        self.servers.iter().map(|server| Ok(redis_number(server, "process_id")? as u32)).collect()
    }

    /// Deletes every key, since keys left to expire would take CPU from the next row.
    pub fn flush_all(&self) {
        self.servers.iter().for_each(|server| drop(server.command(&["FLUSHALL", "SYNC"])));
    }
}
