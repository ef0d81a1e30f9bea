//! Serves one connection, with its protocol limits, timeouts and graceful shutdown.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::listener::Stream;
use super::non_vectored::NonVectored;
use super::settings::ServerSettings;
use super::tls::TlsHandshake;
use crate::api::grpc::GrpcApi;
use crate::api::http::Response;

const MAX_STREAMS: u32 = 4096;
/// One short stall makes Envoy cancel every call in flight, and h2's default of 20 would then close the connection.
const MAX_RESET_STREAMS: usize = 10_000;
const MAX_HEAD_BYTES: usize = 64 << 10;

/// Runs each HTTP/2 stream on its connection's thread.
#[derive(Clone, Copy)]
struct LocalExecutor;

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, future: F) {
        tokio::task::spawn_local(future);
    }
}

pub async fn serve_grpc(
    stream: Stream,
    handshake: Option<TlsHandshake>,
    api: Rc<GrpcApi>,
    settings: &ServerSettings,
    closing: &CancellationToken,
) {
    let Some(handshake) = handshake else { return serve_http2(stream, api, settings, closing).await };
    match timeout(settings.read_timeout, handshake.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => serve_http2(stream, api, settings, closing).await,
        // A TCP probe connects and leaves, which is not worth a log line.
        Err(error) if error.kind() != io::ErrorKind::InvalidData => tracing::debug!(%error, "no TLS handshake"),
        Err(error) => tracing::info!(%error, "refused a TLS handshake"),
    }
}

async fn serve_http2(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    api: Rc<GrpcApi>,
    settings: &ServerSettings,
    closing: &CancellationToken,
) {
    let called = Cell::new(false);
    let service = service_fn(|request| {
        called.set(true);
        // Boxed, because hyper and tokio move the future several times, and it is large.
        Box::pin(api.clone().handle(request))
    });
    let mut connection = pin!(
        http2::Builder::new(LocalExecutor)
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_RESET_STREAMS)
            .max_local_error_reset_streams(MAX_RESET_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .serve_connection(NonVectored(TokioIo::new(stream)), service)
    );
    let never_called = async {
        sleep(settings.idle_timeout).await;
        if called.get() {
            std::future::pending::<()>().await;
        }
    };
    // The jitter keeps connections that were made together from all leaving together.
    let age = settings.grpc_max_connection_age.mul_f64(rand::random_range(0.9..1.1));
    let grace = tokio::select! {
        outcome = connection.as_mut() => return log_error(outcome),
        () = closing.cancelled() => Duration::ZERO,
        () = never_called => settings.read_timeout,
        () = sleep_unless_zero(age) => settings.grpc_max_connection_age_grace,
    };
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        outcome = connection => log_error(outcome),
        () = sleep_unless_zero(grace) => {}
    }
}

pub async fn serve_http<F: Future<Output = Response>>(
    stream: Stream,
    handle: impl Fn(http::Request<Incoming>) -> F,
    settings: &ServerSettings,
    closing: &CancellationToken,
) {
    let service = service_fn(|request| handle(request).map(Ok::<_, Infallible>));
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(settings.idle_timeout)
            .max_header_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        outcome = connection.as_mut() => return log_error(outcome),
        () = closing.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    log_error(connection.await);
}

async fn sleep_unless_zero(duration: Duration) {
    if duration.is_zero() { std::future::pending().await } else { sleep(duration).await }
}

fn log_error(outcome: hyper::Result<()>) {
    if let Err(error) = outcome {
        tracing::debug!(%error, "a connection ended");
    }
}
