//! Recognises the failures that only a change of settings can mend, and says in plain words what to change.

use std::io;

use rustls::{AlertDescription, CertificateError};

use super::error::RedisError;
use crate::store::StoreError;

const PASSWORD_NEEDED: &str = "Redis asks for a password: set REDIS_AUTH, or REDIS_SENTINEL_AUTH for a sentinel";
const PASSWORD_WRONG: &str =
    "Redis refuses the user or the password: correct REDIS_AUTH, or REDIS_SENTINEL_AUTH for a sentinel";
const PASSWORD_UNWANTED: &str = "Redis has no password: remove it from REDIS_AUTH, REDIS_SENTINEL_AUTH and the URL";
const FORBIDDEN: &str =
    "Redis's ACL forbids a command or a key that tidegate needs: grant what docs/redis.md lists under Access control";
const COMMAND_MISSING: &str = "the server lacks a command that tidegate needs: turn on Lua scripts and the commands \
    that docs/redis.md lists, and check that REDIS_TYPE suits this address";
const TOO_OLD: &str = "this Redis is too old: use Redis 6.2 or later, or Valkey";
const NO_SUCH_DATABASE: &str = "Redis has no such database: correct the number in the URL";

/// Parts of error replies, in lower case, and the advice for each. Servers and versions word them differently.
const ADVICE: [(&str, &str); 18] = [
    ("noauth", PASSWORD_NEEDED),
    ("wrongpass", PASSWORD_WRONG),
    ("invalid password", PASSWORD_WRONG),
    ("no password is set", PASSWORD_UNWANTED),
    ("without any password configured", PASSWORD_UNWANTED),
    ("in protected mode", "Redis is in protected mode: give it a password, and set REDIS_AUTH"),
    ("noperm", FORBIDDEN),
    ("acl failure", FORBIDDEN),
    ("user executing the script", FORBIDDEN),
    ("unknown command", COMMAND_MISSING),
    ("unknown redis command", COMMAND_MISSING),
    ("unsupported command", COMMAND_MISSING),
    ("arguments for 'auth'", TOO_OLD),
    ("non deterministic", TOO_OLD),
    ("db index", NO_SUCH_DATABASE),
    ("select is not allowed", NO_SUCH_DATABASE),
    ("cluster support disabled", "this Redis is no cluster: set REDIS_TYPE=single"),
    ("watch no primary named", "REDIS_URL must give the name from the sentinels' `sentinel monitor` line"),
];

impl RedisError {
    /// Adds advice to an error reply that was caused by settings. It is for the replies to a new connection.
    pub fn explained(self) -> RedisError {
        match self.advice() {
            Some(advice) => Self::Misconfigured(format!("{advice} ({self})"), StoreError::ErrorReply),
            None => self,
        }
    }

    pub(super) fn is_forbidden(&self) -> bool {
        self.advice() == Some(FORBIDDEN)
    }

    fn advice(&self) -> Option<&'static str> {
        let Self::Reply(text) = self else { return None };
        let text = text.to_ascii_lowercase();
        ADVICE.iter().find(|(part, _)| text.contains(part)).map(|(_, advice)| *advice)
    }

    pub(super) fn not_resp() -> RedisError {
        misconfigured("the server does not speak Redis's protocol: check REDIS_URL and REDIS_TLS")
    }

    pub(super) fn expects_tls() -> RedisError {
        misconfigured("the server expects TLS: set REDIS_TLS=true, or use rediss://")
    }

    pub(super) fn lacks_tls() -> RedisError {
        misconfigured("the server does not use TLS on this port: give its TLS port, or turn REDIS_TLS off")
    }

    pub(super) fn unreadable_password(error: &io::Error) -> RedisError {
        misconfigured(format!("cannot read REDIS_AUTH_FILE: {error}"))
    }

    pub(super) fn of_tls(error: &rustls::Error) -> RedisError {
        use AlertDescription::*;
        match error {
            rustls::Error::InvalidCertificate(error) => misconfigured(certificate_advice(error)),
            rustls::Error::InvalidMessage(_) => Self::lacks_tls(),
            rustls::Error::AlertReceived(CertificateRequired) => {
                misconfigured("Redis asks for a client certificate: set REDIS_TLS_CLIENT_CERT and REDIS_TLS_CLIENT_KEY")
            }
            rustls::Error::AlertReceived(
                UnknownCA
                | BadCertificate
                | CertificateExpired
                | CertificateRevoked
                | CertificateUnknown
                | UnsupportedCertificate
                | DecryptError
                | AccessDenied,
            ) => misconfigured(
                "Redis refuses the client certificate: set REDIS_TLS_CLIENT_CERT to a current one from an authority \
                 that Redis trusts",
            ),
            rustls::Error::AlertReceived(HandshakeFailure | ProtocolVersion | InsufficientSecurity)
            | rustls::Error::PeerIncompatible(_) => misconfigured(
                "Redis refuses the TLS handshake: it must allow TLS 1.3, or TLS 1.2 with ECDHE, and it may want \
                 REDIS_TLS_CLIENT_CERT",
            ),
            other => Self::Disconnected(format!("TLS failed: {other}")),
        }
    }
}

fn misconfigured(advice: impl Into<String>) -> RedisError {
    RedisError::Misconfigured(advice.into(), StoreError::Unreachable)
}

fn certificate_advice(error: &CertificateError) -> String {
    use CertificateError::*;
    let other = if let Other(other) = error { other.0.downcast_ref::<webpki::Error>() } else { None };
    let advice = match (error, other) {
        (UnknownIssuer | BadSignature, _) => "is from an unknown authority: set REDIS_TLS_CACERT to that authority's",
        (NotValidForName | NotValidForNameContext { .. }, _) => {
            "does not name this host among its alternative names: use one of them in REDIS_URL, or set \
             REDIS_TLS_SKIP_HOSTNAME_VERIFICATION=true"
        }
        (Expired | ExpiredContext { .. }, _) => "has expired: renew it",
        (NotValidYet | NotValidYetContext { .. }, _) => "is not valid yet: check this machine's clock",
        (InvalidPurpose | InvalidPurposeContext { .. }, _) => "is not for servers: issue it again with serverAuth",
        (_, Some(webpki::Error::UnsupportedCertVersion)) => {
            "is X.509 version 1: issue it again with a subjectAltName, which makes it version 3"
        }
        (_, Some(webpki::Error::CaUsedAsEndEntity)) => {
            "is marked as an authority's: add that very certificate to REDIS_TLS_CACERT, or issue one with CA:FALSE"
        }
        _ => return format!("Redis's certificate cannot be verified, so issue it again ({error})"),
    };
    format!("Redis's certificate {advice}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_replies_that_waiting_cannot_mend_are_blamed_on_settings() {
        let advice = |text| match RedisError::reply(text).explained() {
            RedisError::Misconfigured(advice, _) => Some(advice),
            _ => None,
        };
        for old in [
            "ERR wrong number of arguments for 'auth' command",
            "PSETEX: @user_script: 9: Write commands not allowed after non deterministic commands.",
        ] {
            assert!(advice(old).unwrap().starts_with(TOO_OLD));
        }
        for passing in ["LOADING Redis is loading", "ERR max number of clients reached", "no upstream host", "OOM"] {
            assert_eq!(advice(passing), None);
        }
    }
}
