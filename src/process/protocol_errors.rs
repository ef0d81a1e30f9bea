//! Counts the calls and connections that fail before any handler sees them, and logs their likely cause.
//!
//! Envoy lets a request through when its call fails, so without this a wrong cluster would turn limiting off unseen.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Each cause is logged at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const CAUSES: usize = ProtocolError::ALL.len();

static TOTALS: [AtomicU64; CAUSES] = [const { AtomicU64::new(0) }; CAUSES];
static LOGGED_AT: Mutex<[Option<Instant>; CAUSES]> = Mutex::new([None; CAUSES]);

/// How a call or a connection failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtocolError {
    NotHttp2,
    UnexpectedTls,
    TlsHandshake,
    NotHttp1,
    MalformedCall,
    TooManyCalls,
    UnknownMethod,
    BrokenConnection,
    TooManyConnections,
}

impl ProtocolError {
    pub const ALL: [ProtocolError; 9] = [
        Self::NotHttp2,
        Self::UnexpectedTls,
        Self::TlsHandshake,
        Self::NotHttp1,
        Self::MalformedCall,
        Self::TooManyCalls,
        Self::UnknownMethod,
        Self::BrokenConnection,
        Self::TooManyConnections,
    ];

    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// How often it has happened since the start.
    pub fn total(self) -> u64 {
        TOTALS[self as usize].load(Relaxed)
    }

    #[cold]
    pub fn report(self, detail: impl Display) {
        let total = TOTALS[self as usize].fetch_add(1, Relaxed) + 1;
        let logged_at = &mut LOGGED_AT.lock()[self as usize];
        if logged_at.is_none_or(|then| then.elapsed() >= LOG_INTERVAL) {
            *logged_at = Some(Instant::now());
            let (cause, message) = self.words();
            tracing::warn!(cause, total, %detail, "{message}");
        }
    }

    /// The metric's label, and the log line.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::NotHttp2 => (
                "not_http2",
                "a client of the gRPC port does not speak HTTP/2; Envoy's cluster needs http2_protocol_options",
            ),
            Self::UnexpectedTls => (
                "unexpected_tls",
                "a client speaks TLS to the plaintext gRPC port; set GRPC_SERVER_USE_TLS, or take TLS off its cluster",
            ),
            Self::TlsHandshake => (
                "tls_handshake",
                "refused a TLS handshake; the client may be using plaintext, or a certificate that is not trusted",
            ),
            Self::NotHttp1 => {
                ("not_http1", "a client of an HTTP port sent no valid HTTP/1.1 request; gRPC calls belong on GRPC_PORT")
            }
            Self::MalformedCall => {
                ("malformed_call", "reset a gRPC call, most likely as its headers are malformed or over 64 KiB")
            }
            Self::TooManyCalls => ("too_many_calls", "refused a gRPC call, as its connection has too many at once"),
            Self::UnknownMethod => (
                "unknown_method",
                "a client called an unknown gRPC method; Envoy's rate_limit_service needs transport_api_version V3",
            ),
            Self::BrokenConnection => {
                ("broken_connection", "a gRPC connection ended with an HTTP/2 error, and its open calls failed")
            }
            Self::TooManyConnections => ("too_many_connections", "closing new connections, as too many are open"),
        }
    }
}
