//! Names a Redis server by host and port, or by Unix socket.

use std::fmt;
use std::path::PathBuf;

/// What a cluster gives as the host of a node whose name it does not know.
pub const UNKNOWN_HOST: &str = "?";

/// Where one server listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// An IPv6 host is held without brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

impl Address {
    /// Resolves an address that this server gave in a reply. An empty host means the server's own host.
    pub fn peer(&self, host: &str, port: u16) -> Address {
        let host = match self {
            Self::Tcp { host: own, .. } if host.is_empty() => own,
            _ => host.trim_matches(['[', ']']),
        };
        Self::Tcp { host: host.into(), port }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}
