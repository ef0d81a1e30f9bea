//! Serves one gRPC connection on h2, with its protocol limits, its age and its graceful shutdown.

pub mod authority;
mod frame;
mod hpack;
mod resets;
mod socket;

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::socket::{Socket, SocketSignals};
use super::settings::ServerSettings;
use crate::api::grpc::GrpcApi;
use crate::process::protocol_errors::ProtocolError;

pub(super) const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 4096;
/// One short stall makes Envoy cancel every call in flight, and h2's default of 20 would then close the connection.
const MAX_RESET_STREAMS: usize = 10_000;
/// How much a client may send that has not been read, on one stream and on all together.
const WINDOW_BYTES: u32 = 1 << 20;
/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;

pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    api: Rc<GrpcApi>,
    settings: &ServerSettings,
    closing: &CancellationToken,
) {
    let (signals, called) = (SocketSignals::default(), Cell::new(false));
    let mut connection = pin!(accept_calls(stream, &api, &signals, &called));
    let never_called = async {
        sleep(settings.idle_timeout).await;
        if called.get() {
            std::future::pending::<()>().await;
        }
    };
    // The jitter keeps connections that were made together from all leaving together.
    let age = settings.grpc_max_connection_age.mul_f64(rand::random_range(0.9..1.1));
    let grace = tokio::select! {
        biased;
        () = connection.as_mut() => return,
        () = closing.cancelled() => Duration::ZERO,
        () = never_called => settings.read_timeout,
        () = sleep_unless_zero(age) => settings.grpc_max_connection_age_grace,
    };
    signals.go_away.set(true);
    tokio::select! {
        () = connection => {}
        () = sleep_unless_zero(grace) => {}
    }
}

/// Hands each call to `api` as soon as it is read, so that its time of arrival is known.
async fn accept_calls(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    api: &Rc<GrpcApi>,
    signals: &SocketSignals,
    called: &Cell<bool>,
) {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_RESET_STREAMS)
        .max_local_error_reset_streams(Some(MAX_RESET_STREAMS))
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .initial_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .handshake(Socket::new(stream, signals));
    let mut connection = match handshake.await {
        Ok(connection) => connection,
        Err(error) if signals.first_byte.get() == Some(TLS_HANDSHAKE) => {
            return report(ProtocolError::UnexpectedTls, &error);
        }
        Err(error) => return report(ProtocolError::NotHttp2, &error),
    };
    let outcome = poll_fn(|context| {
        if signals.go_away.take() {
            connection.graceful_shutdown();
        }
        let arrived = Instant::now();
        while let Some((request, respond)) = ready!(connection.poll_accept(context)?) {
            called.set(true);
            api.accept(request, respond, arrived);
        }
        Poll::Ready(Ok(()))
    });
    if let Err(error) = outcome.await {
        report(ProtocolError::BrokenConnection, &error);
    }
}

/// A client that merely leaves, as a TCP probe does, has made no error.
fn report(cause: ProtocolError, error: &h2::Error) {
    let has_left = error.get_io().is_some_and(|error| error.kind() != io::ErrorKind::InvalidData);
    if has_left || error.reason() == Some(h2::Reason::NO_ERROR) {
        tracing::debug!(%error, "a connection ended");
    } else {
        cause.report(error);
    }
}

async fn sleep_unless_zero(duration: Duration) {
    if duration.is_zero() { std::future::pending().await } else { sleep(duration).await }
}
