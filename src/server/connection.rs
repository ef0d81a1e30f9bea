//! Serves one connection: gRPC after any TLS handshake, or HTTP/1.1 with its timeouts and graceful shutdown.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::rc::Rc;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::http2::{self, MAX_HEAD_BYTES};
use super::listener::Stream;
use super::settings::ServerSettings;
use super::tls::TlsHandshake;
use crate::api::grpc::GrpcApi;
use crate::api::http::Response;
use crate::process::protocol_errors::ProtocolError;

pub async fn serve_grpc(
    stream: Stream,
    handshake: Option<TlsHandshake>,
    api: Rc<GrpcApi>,
    settings: &ServerSettings,
    closing: &CancellationToken,
) {
    let Some(handshake) = handshake else { return http2::serve(stream, api, settings, closing).await };
    match timeout(settings.read_timeout, handshake.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => http2::serve(stream, api, settings, closing).await,
        // A TCP probe connects and leaves, which is not worth a log line.
        Err(error) if error.kind() != io::ErrorKind::InvalidData => tracing::debug!(%error, "no TLS handshake"),
        Err(error) => ProtocolError::TlsHandshake.report(error),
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

fn log_error(outcome: hyper::Result<()>) {
    match outcome {
        Ok(()) => {}
        Err(error) if error.is_parse() => ProtocolError::NotHttp1.report(error),
        Err(error) => tracing::debug!(%error, "a connection ended"),
    }
}
