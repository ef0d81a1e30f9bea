//! Holds the Redis settings after validation. Types that hold passwords do not implement `Debug`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::address::Address;

/// Everything that is needed to connect to one Redis deployment.
pub struct Deployment {
    pub kind: RedisType,
    /// The server itself, the first nodes of a cluster to ask, or the sentinels. Never empty.
    pub seeds: Vec<Address>,
    pub database: u8,
    pub login: Login,
    pub sentinel_login: Login,
    pub tls: Option<Arc<rustls::ClientConfig>>,
}

/// The configured kind of deployment, as in `REDIS_TYPE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RedisType {
    /// One address, which may prove to be a plain Redis, a sharding proxy or a node of a cluster.
    Single,
    Cluster,
    Sentinel {
        name: String,
    },
}

/// The arguments of `AUTH`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    pub user: Option<String>,
    pub password: Option<String>,
}

/// Where a connection's credentials come from.
pub enum Login {
    Fixed(Credentials),
    /// A server that has no password may refuse them.
    IfAsked(Credentials),
    /// Read for each connection, so that a rotated password needs no restart.
    File(PathBuf),
}

impl Credentials {
    /// `password` or `user:password`.
    pub fn parse(text: &str) -> Credentials {
        // A secret made with `echo` ends in a line break.
        let text = text.trim_end_matches(['\r', '\n']);
        let (user, password) = text.split_once(':').unwrap_or(("", text));
        Credentials::new(user, password)
    }

    pub fn new(user: &str, password: &str) -> Credentials {
        let user = (!user.is_empty()).then(|| user.to_string());
        // A `nopass` user still has to log in, with any password.
        let password = (user.is_some() || !password.is_empty()).then(|| password.to_string());
        Credentials { user, password }
    }

    pub fn read(path: &Path) -> io::Result<Credentials> {
        Ok(Credentials::parse(fs::read_to_string(path)?.trim_start_matches('\u{feff}')))
    }
}

impl Login {
    pub fn credentials(&self) -> io::Result<Credentials> {
        match self {
            Self::Fixed(credentials) | Self::IfAsked(credentials) => Ok(credentials.clone()),
            Self::File(path) => Credentials::read(path),
        }
    }
}
