//! Parses values as Go programs do, so that existing manifests keep their meaning.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

/// Treats a blank setting as unset, since manifests often leave a variable empty instead of omitting it.
pub fn given(setting: &Option<String>) -> Option<&str> {
    setting.as_deref().filter(|text| !text.trim().is_empty())
}

pub fn boolean(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

/// The longest duration in Go, about 292 years. Adding it to an instant cannot overflow.
const LONGEST: Duration = Duration::from_nanos(i64::MAX as u64);

pub fn duration(text: &str) -> Result<Duration, String> {
    let duration =
        humantime::parse_duration(text).map_err(|error| format!("{error}; write it as 100ms, 1.5s or 24h"))?;
    Ok(duration.min(LONGEST))
}

/// A duration that must be above zero.
pub fn timeout(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|timeout| !timeout.is_zero()).ok_or_else(|| "it must be above zero".into())
}

/// An empty host means every interface.
pub fn listen_address(host: &str, port: u16) -> anyhow::Result<SocketAddr> {
    let name = if host.is_empty() { "::" } else { host.trim_matches(['[', ']']) };
    let found = (name, port).to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| anyhow::anyhow!("{host:?} is neither an IP address nor a known host name"))
}

/// Parses `host:port`, with or without a leading `http://` and a trailing slash.
pub fn host_and_port(text: &str) -> Result<String, &'static str> {
    let authority = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/').parse::<http::uri::Authority>();
    let authority = authority.ok().filter(|authority| authority.port().is_some());
    authority.map(|authority| authority.to_string()).ok_or("expected a host and a port, such as 127.0.0.1:6070")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_the_forms_of_go() {
        let forms = [("0", 0), ("0s", 0), ("150us", 150), ("150µs", 150), ("1.5s", 1_500_000), ("0.5ms", 500)];
        for (text, micros) in forms.into_iter().chain([("1h30m", 5_400_000_000), ("24h0m0s", 86_400_000_000)]) {
            assert_eq!(duration(text), Ok(Duration::from_micros(micros)), "{text}");
        }
        for text in ["", "100", "-1s", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert_eq!(duration("99999999999years"), Ok(LONGEST));
        assert!(timeout("0").is_err());
    }
}
