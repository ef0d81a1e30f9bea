//! Parses `REDIS_URL`. No error quotes it, since a mistyped URL may have its password anywhere.

use std::net::Ipv6Addr;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;

use super::deployment::Credentials;

const ENCODING_HINT: &str = "in a password, write ? as %3F, or use REDIS_AUTH";

/// The parts of `REDIS_URL`, before other settings are applied.
#[derive(Default)]
pub struct ParsedUrl {
    pub hosts: Vec<(String, Option<u16>)>,
    pub socket: Option<PathBuf>,
    /// `cluster` or `sentinel`, if the scheme says so.
    pub kind: Option<&'static str>,
    pub tls: bool,
    pub database: u8,
    pub credentials: Credentials,
    pub primary_name: Option<String>,
    /// Whether it has the form `NAME,SENTINEL,…`.
    pub lists_sentinels: bool,
    pub sentinel_credentials: Credentials,
}

impl ParsedUrl {
    pub fn socket(path: &str) -> ParsedUrl {
        ParsedUrl { socket: Some(path.into()), ..ParsedUrl::default() }
    }

    /// `starts_with_name` is for Sentinel, whose list of addresses follows the primary's name.
    pub fn parse(mut text: &str, starts_with_name: bool) -> Result<ParsedUrl> {
        if text.starts_with(['/', '.']) {
            return Ok(ParsedUrl::socket(text));
        }
        let mut location = ParsedUrl::default();
        if let Some((name, rest)) = text.split_once(',').filter(|(name, _)| starts_with_name && !name.contains(':')) {
            location.primary_name = Some(name.trim().into());
            (location.lists_sentinels, text) = (true, rest);
        }
        // Either a list of URLs, or one URL with a list of hosts.
        if text.matches("://").count() > 1 {
            text.split(',').try_for_each(|url| location.add(url.trim()))?;
        } else {
            location.add(text.trim())?;
        }
        ensure!(location.hosts.is_empty() != location.socket.is_none(), "REDIS_URL must name hosts or one socket");
        Ok(location)
    }

    fn add(&mut self, url: &str) -> Result<()> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("redis", url));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if !login.is_empty() {
            // As redis-cli reads it, a lone word is the password.
            let (user, password) = login.split_once(':').unwrap_or(("", login));
            self.credentials = Credentials::new(&decode(user)?, &decode(password)?);
        }
        let scheme = scheme.to_ascii_lowercase();
        if matches!(&*scheme, "unix" | "redis+unix") {
            ensure!(!rest.is_empty(), "REDIS_URL names no socket");
            self.socket = Some(decode(rest)?.into());
        } else {
            self.read_scheme(&scheme)?;
            let (hosts, database) = rest.split_once('/').unwrap_or((rest, ""));
            hosts.split(',').map(str::trim).filter(|host| !host.is_empty()).try_for_each(|host| self.add_host(host))?;
            if !database.is_empty() {
                self.read_database(database)?;
            }
        }
        query.split('&').filter(|pair| !pair.is_empty()).try_for_each(|pair| self.read_parameter(pair))
    }

    fn read_scheme(&mut self, scheme: &str) -> Result<()> {
        let unknown =
            || anyhow!("REDIS_URL must start with redis://, rediss://, redis-cluster://, redis-sentinel:// or unix://");
        let (protocol, kind) = match scheme.split_once(['-', '+']) {
            None => (scheme, None),
            Some((protocol, "cluster")) => (protocol, Some("cluster")),
            Some((protocol, "sentinel")) => (protocol, Some("sentinel")),
            Some(_) => return Err(unknown()),
        };
        self.kind = self.kind.or(kind);
        self.tls |= match protocol {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(unknown()),
        };
        Ok(())
    }

    fn add_host(&mut self, text: &str) -> Result<()> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !text.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        let port = port.map(|port| port.parse().ok().filter(|&port: &u16| port != 0).context("no port")).transpose();
        let port = port.map_err(|_| anyhow!("REDIS_URL has a port that is not from 1 to 65535; {ENCODING_HINT}"))?;
        let is_name = |host: &str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(inner) if inner.parse::<Ipv6Addr>().is_ok() => inner,
            // The Go service reads `:6379` as localhost.
            None if host.is_empty() => "localhost",
            None if is_name(host) => host,
            _ => bail!("REDIS_URL has a host that is not a name, an IPv4 address, or an IPv6 address in brackets"),
        };
        self.hosts.push((host.into(), port));
        Ok(())
    }

    fn read_database(&mut self, text: &str) -> Result<()> {
        self.database = text.parse().ok().context("the database in REDIS_URL must be a number from 0 to 255")?;
        Ok(())
    }

    fn read_parameter(&mut self, pair: &str) -> Result<()> {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let value = decode(value)?;
        match name {
            "node" => self.add_host(&value)?,
            "username" => self.credentials.user = Some(value),
            "password" => self.credentials.password = Some(value),
            "db" => self.read_database(&value)?,
            "sentinelServiceName" => self.primary_name = Some(value),
            "sentinelUsername" => self.sentinel_credentials.user = Some(value),
            "sentinelPassword" => self.sentinel_credentials.password = Some(value),
            _ => bail!(
                "REDIS_URL has a parameter other than db, username, password, node, sentinelServiceName, \
                 sentinelUsername and sentinelPassword; {ENCODING_HINT}"
            ),
        }
        Ok(())
    }
}

fn decode(text: &str) -> Result<String> {
    Ok(percent_decode_str(text).decode_utf8().ok().context("REDIS_URL has a % escape that is not UTF-8")?.into())
}
