//! Reads and validates the `REDIS_*` settings, which have envoyproxy/ratelimit's names.

mod address;
mod deployment;
#[cfg(test)]
mod tests;
mod tls;
mod url;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

pub use self::address::{Address, UNKNOWN_HOST};
pub use self::deployment::{Credentials, Deployment, Login, RedisType};
use self::tls::TlsFiles;
pub use self::tls::trusting_nobody;
use self::url::ParsedUrl;
use crate::settings::BoolFlag;
use crate::settings::parse::given;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Redis")]
pub struct RedisSettings {
    /// Where Redis is: host:port, a redis:// or rediss:// URL, or a socket path. For a cluster, a list of nodes; for
    /// Sentinel, the primary's name and then the sentinels. Without it, buckets are kept in this process
    #[arg(long, env = "REDIS_URL", hide_env_values = true, value_name = "URL")]
    pub redis_url: Option<String>,

    /// single, cluster or sentinel [default: as the URL says, else single]
    #[arg(long, env = "REDIS_TYPE", value_name = "TYPE")]
    pub redis_type: Option<String>,

    /// tcp or unix [default: unix if the URL is a path]
    #[arg(long, env = "REDIS_SOCKET_TYPE", value_name = "TYPE")]
    pub redis_socket_type: Option<String>,

    /// password, or user:password
    #[arg(long, env = "REDIS_AUTH", hide_env_values = true, value_name = "SECRET")]
    pub redis_auth: Option<String>,

    /// A file that holds password or user:password, read again for each connection
    #[arg(long, env = "REDIS_AUTH_FILE", value_name = "FILE")]
    pub redis_auth_file: Option<String>,

    /// password, or user:password, for the sentinels
    #[arg(long, env = "REDIS_SENTINEL_AUTH", hide_env_values = true, value_name = "SECRET")]
    pub redis_sentinel_auth: Option<String>,

    /// Connect with TLS
    #[arg(long, env = "REDIS_TLS", bool_default = None)]
    pub redis_tls: Option<bool>,

    /// A PEM certificate to show to Redis, read again for each connection
    #[arg(long, env = "REDIS_TLS_CLIENT_CERT", value_name = "FILE")]
    pub redis_tls_client_cert: Option<String>,

    /// That certificate's PEM key
    #[arg(long, env = "REDIS_TLS_CLIENT_KEY", value_name = "FILE")]
    pub redis_tls_client_key: Option<String>,

    /// PEM certificates to trust besides the system's
    #[arg(long, env = "REDIS_TLS_CACERT", value_name = "FILE")]
    pub redis_tls_cacert: Option<String>,

    /// Accept a trusted certificate whatever host it names
    #[arg(long, env = "REDIS_TLS_SKIP_HOSTNAME_VERIFICATION", bool_default = None)]
    pub redis_tls_skip_hostname_verification: Option<bool>,
}

fn first_set<const N: usize>(settings: [(&'static str, bool); N]) -> Option<&'static str> {
    settings.into_iter().find_map(|(name, is_set)| is_set.then_some(name))
}

impl RedisSettings {
    pub(super) fn deployment(&self) -> Result<Option<Deployment>> {
        if let Some(url) = given(&self.redis_url) {
            return self.deployment_at(url).map(Some);
        }
        let stray = first_set([
            ("REDIS_TYPE", given(&self.redis_type).is_some()),
            ("REDIS_SOCKET_TYPE", given(&self.redis_socket_type).is_some()),
            ("REDIS_AUTH", given(&self.redis_auth).is_some()),
            ("REDIS_AUTH_FILE", given(&self.redis_auth_file).is_some()),
            ("REDIS_SENTINEL_AUTH", given(&self.redis_sentinel_auth).is_some()),
            ("REDIS_TLS", self.redis_tls == Some(true)),
        ]);
        match stray.or(self.first_tls_setting()) {
            Some(name) => bail!("{name} is set but REDIS_URL is not, so each replica would count alone: set REDIS_URL"),
            None => Ok(None),
        }
    }

    pub(super) fn deployment_at(&self, url: &str) -> Result<Deployment> {
        let kind = given(&self.redis_type).map(|kind| kind.trim().to_ascii_lowercase());
        let mut location = self.location(url.trim(), kind.as_deref() == Some("sentinel"))?;
        let topology = redis_type(kind.as_deref(), &mut location)?;
        let port = if matches!(topology, RedisType::Sentinel { .. }) { SENTINEL_PORT } else { REDIS_PORT };
        let hosts = location.hosts.into_iter().map(|(host, own)| Address::Tcp { host, port: own.unwrap_or(port) });
        let seeds: Vec<Address> = hosts.chain(location.socket.map(Address::Unix)).collect();
        let is_unix = matches!(seeds[..], [Address::Unix(_)]);
        let uses_tls = location.tls || self.redis_tls == Some(true);
        ensure!(!is_unix || topology == RedisType::Single, "a Unix socket works with REDIS_TYPE=single only");
        ensure!(!is_unix || !uses_tls, "REDIS_TLS does not work on a Unix socket");
        ensure!(
            seeds.len() == 1 || topology != RedisType::Single,
            "REDIS_URL lists several addresses: set REDIS_TYPE to cluster or sentinel"
        );
        ensure!(location.database == 0 || topology != RedisType::Cluster, "Redis Cluster has database 0 only");
        if let Some(name) = self.first_tls_setting().filter(|_| !uses_tls) {
            tracing::warn!("{name} has no effect: Redis is reached without TLS unless REDIS_TLS=true or rediss://");
        }
        // envoyproxy/ratelimit gives the password in a sentinel's own URL to that sentinel. It may be the primary's too.
        let is_shared = location.lists_sentinels && location.credentials.password.is_some();
        let sentinel_login = match given(&self.redis_sentinel_auth) {
            Some(text) => Login::Fixed(Credentials::parse(text)),
            None if is_shared && location.sentinel_credentials.password.is_none() => {
                Login::IfAsked(location.credentials.clone())
            }
            None => Login::Fixed(location.sentinel_credentials),
        };
        let from_url = if is_shared { Login::IfAsked } else { Login::Fixed };
        Ok(Deployment {
            tls: uses_tls.then(|| self.tls_files().client_config(&seeds)).transpose()?,
            login: self.login(from_url(location.credentials))?,
            sentinel_login,
            database: location.database,
            kind: topology,
            seeds,
        })
    }

    fn location(&self, url: &str, starts_with_name: bool) -> Result<ParsedUrl> {
        let socket_type = given(&self.redis_socket_type).map(|kind| kind.trim().to_ascii_lowercase());
        let location = match socket_type.as_deref() {
            Some("unix") if !url.contains(':') => ParsedUrl::socket(url),
            None | Some("tcp" | "tcp4" | "tcp6" | "unix") => ParsedUrl::parse(url, starts_with_name)?,
            Some(other) => bail!("REDIS_SOCKET_TYPE is {other:?}: expected tcp or unix"),
        };
        match (socket_type.as_deref(), &location.socket) {
            (Some("unix"), None) => bail!("REDIS_SOCKET_TYPE is unix, but REDIS_URL is not a socket's path"),
            (Some("tcp" | "tcp4" | "tcp6"), Some(_)) => bail!("REDIS_SOCKET_TYPE is tcp, but REDIS_URL is a path"),
            _ => Ok(location),
        }
    }

    fn login(&self, from_url: Login) -> Result<Login> {
        let Some(path) = given(&self.redis_auth_file) else {
            return Ok(given(&self.redis_auth).map_or(from_url, |text| Login::Fixed(Credentials::parse(text))));
        };
        let credentials =
            Credentials::read(Path::new(path)).with_context(|| format!("cannot read REDIS_AUTH_FILE {path}"))?;
        ensure!(credentials.password.is_some(), "REDIS_AUTH_FILE {path} is empty");
        Ok(Login::File(path.into()))
    }

    fn tls_files(&self) -> TlsFiles<'_> {
        TlsFiles {
            authority: given(&self.redis_tls_cacert),
            certificate: given(&self.redis_tls_client_cert),
            key: given(&self.redis_tls_client_key),
            accepts_any_name: self.redis_tls_skip_hostname_verification == Some(true),
        }
    }

    fn first_tls_setting(&self) -> Option<&'static str> {
        let files = self.tls_files();
        first_set([
            ("REDIS_TLS_CACERT", files.authority.is_some()),
            ("REDIS_TLS_CLIENT_CERT", files.certificate.is_some()),
            ("REDIS_TLS_CLIENT_KEY", files.key.is_some()),
            ("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION", files.accepts_any_name),
        ])
    }
}

fn redis_type(kind: Option<&str>, location: &mut ParsedUrl) -> Result<RedisType> {
    if let (Some(kind), Some(scheme)) = (kind, location.kind) {
        ensure!(kind == scheme, "REDIS_TYPE is {kind}, but the scheme of REDIS_URL says {scheme}");
    }
    match kind.or(location.kind).unwrap_or("single") {
        "single" => Ok(RedisType::Single),
        "cluster" => Ok(RedisType::Cluster),
        "sentinel" => {
            let name = location.primary_name.take().filter(|name| !name.is_empty()).context(
                "REDIS_URL must name the primary: NAME,HOST:PORT,… or redis-sentinel://HOST:PORT?sentinelServiceName=NAME",
            )?;
            Ok(RedisType::Sentinel { name })
        }
        other => bail!("REDIS_TYPE is {other:?}: expected single, cluster or sentinel"),
    }
}
