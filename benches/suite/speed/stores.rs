//! The Redis behind a row.

use std::fs;

use tempfile::TempDir;

use crate::rig::{Settings, redis_number};
use crate::row::Store;
use crate::support::{RedisCluster, RedisServer, free_port};

#[derive(Default)]
pub struct Backing {
    servers: Vec<RedisServer>,
    pub settings: Settings,
    _certificates: Option<TempDir>,
}

impl Backing {
    pub fn start(store: Store) -> anyhow::Result<Backing> {
        let (url, servers) = match store {
            Store::Embedded => return Ok(Backing::default()),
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
        Ok(Backing { servers, settings: vec![("REDIS_URL", url)], _certificates: None })
    }

    fn start_with_tls() -> anyhow::Result<Backing> {
        let (folder, port) = (TempDir::new()?, free_port().to_string());
        let [certificate, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        fs::write(&certificate, identity.cert.pem())?;
        fs::write(&key, identity.signing_key.serialize_pem())?;
        let files = ["--tls-cert-file", &certificate, "--tls-key-file", &key];
        let server = RedisServer::start_with(&[["--tls-port", &port, "--tls-auth-clients", "no"], files].concat());
        let settings = vec![("REDIS_URL", format!("rediss://127.0.0.1:{port}")), ("REDIS_TLS_CACERT", certificate)];
        Ok(Backing { servers: vec![server], settings, _certificates: Some(folder) })
    }

    pub fn pids(&self) -> anyhow::Result<Vec<u32>> {
        self.servers.iter().map(|server| Ok(redis_number(server, "process_id")? as u32)).collect()
    }

    /// Keys left to expire would take CPU from the next row.
    pub fn empty(&self) {
        self.servers.iter().for_each(|server| drop(server.command(&["FLUSHALL", "SYNC"])));
    }
}
