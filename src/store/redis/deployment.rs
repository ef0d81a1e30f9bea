//! The settings once they are checked. Nothing here is `Debug`, because it holds passwords.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::address::Address;

pub struct Deployment {
    pub topology: Topology,
    /// The server itself, the first nodes of a cluster to ask, or the sentinels. Never empty.
    pub seeds: Vec<Address>,
    pub database: u8,
    pub login: Login,
    pub sentinel_login: Login,
    pub tls: Option<Arc<rustls::ClientConfig>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    /// One address, which may prove to be a plain Redis, a sharding proxy or a node of a cluster.
    Single,
    Cluster,
    Sentinel {
        name: String,
    },
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    pub user: Option<String>,
    pub password: Option<String>,
}

pub enum Login {
    Fixed(Credentials),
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
            Self::Fixed(credentials) => Ok(credentials.clone()),
            Self::File(path) => Credentials::read(path),
        }
    }
}
