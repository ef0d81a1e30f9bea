//! Settings for the admin port's address and token.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Context, ensure};

use crate::settings::parse;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Admin port")]
pub struct AdminSettings {
    /// The address of the admin API and the status page; loopback unless there is an admin token
    #[arg(long, env = "DEBUG_HOST", value_name = "HOST", default_value = "127.0.0.1")]
    pub debug_host: String,

    /// The port of the admin API and the status page
    #[arg(long, env = "DEBUG_PORT", value_name = "PORT", default_value_t = 6070)]
    pub debug_port: u16,

    /// The bearer token that every request to the admin API must then carry
    #[arg(long, env = "ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    admin_token: Option<String>,
}

impl AdminSettings {
    /// Where to listen: on loopback whatever `DEBUG_HOST` says, unless there is a token.
    pub fn listen_address(&self) -> anyhow::Result<SocketAddr> {
        let (asked, granted) = self.addresses()?;
        if asked != granted {
            tracing::warn!(%asked, "the admin port stays on loopback, because ADMIN_TOKEN is not set");
        }
        Ok(granted)
    }

    /// Where a command finds the replica that runs on this host with these settings.
    pub fn local_address(&self) -> anyhow::Result<SocketAddr> {
        let (_, mut address) = self.addresses()?;
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        Ok(address)
    }

    /// The token, trimmed because a secret made from a file ends with a line break. An empty token counts as none.
    pub fn token(&self) -> Option<&str> {
        self.admin_token.as_deref().map(str::trim).filter(|token| !token.is_empty())
    }

    /// The address that was asked for, and the one to listen on.
    fn addresses(&self) -> anyhow::Result<(SocketAddr, SocketAddr)> {
        let sendable = self.token().is_none_or(|token| token.bytes().all(|byte| matches!(byte, b' '..=b'~')));
        ensure!(sendable, "ADMIN_TOKEN must be printable ASCII, since it is sent in a header");
        // An empty host means IPv4, so that a command also finds the port on a machine without IPv6.
        let host = if self.debug_host.is_empty() { "0.0.0.0" } else { &self.debug_host };
        let asked = parse::listen_address(host, self.debug_port).context("DEBUG_HOST")?;
        let may_listen = asked.ip().is_loopback() || self.token().is_some();
        Ok((asked, if may_listen { asked } else { (Ipv4Addr::LOCALHOST, self.debug_port).into() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(host: &str, token: Option<&str>) -> AdminSettings {
        AdminSettings { debug_host: host.into(), debug_port: 6070, admin_token: token.map(Into::into) }
    }

    #[test]
    fn only_a_token_lets_the_port_leave_loopback() {
        for (host, token, listens, found_at) in [
            ("0.0.0.0", None, "127.0.0.1:6070", "127.0.0.1:6070"),
            ("", Some(" \n"), "127.0.0.1:6070", "127.0.0.1:6070"),
            ("::", None, "127.0.0.1:6070", "127.0.0.1:6070"),
            ("::1", None, "[::1]:6070", "[::1]:6070"),
            ("0.0.0.0", Some("secret"), "0.0.0.0:6070", "127.0.0.1:6070"),
            ("[::]", Some("secret"), "[::]:6070", "[::1]:6070"),
        ] {
            assert_eq!(settings(host, token).listen_address().unwrap().to_string(), listens);
            assert_eq!(settings(host, token).local_address().unwrap().to_string(), found_at);
        }
    }

    #[test]
    fn a_token_that_no_header_can_carry_is_refused_without_being_shown() {
        let error = settings("::1", Some("gehéim")).listen_address().unwrap_err().to_string();
        assert!(error.contains("ADMIN_TOKEN") && !error.contains("geh"), "{error}");
    }
}
