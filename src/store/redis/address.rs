use std::fmt;
use std::path::PathBuf;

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
    /// An address as this node names it. It leaves the host out when that is its own, or is unknown to it.
    pub fn neighbour(&self, host: &str, port: u16) -> Address {
        let host = match self {
            Self::Tcp { host: own, .. } if matches!(host, "" | "?") => own,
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
