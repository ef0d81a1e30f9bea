//! The control thread: it accepts connections, serves the admin port, and starts and stops everything in order.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::OptionFuture;
use http::StatusCode;
use hyper::body::Incoming;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::listener::{Accepted, Listener};
use super::tls::Tls;
use super::worker::{Protocol, Workers};
use super::{Replica, STORE_WAIT, connection};
use crate::api::admin::Admin;
use crate::api::http::{Response, text};
use crate::limiter::Limiter;
use crate::settings::parse::listen_address;

/// For the admin port and for the Prometheus port.
const MAX_SIDE_CONNECTIONS: usize = 256;
const SIDE_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run(replica: Arc<Replica>) -> anyhow::Result<()> {
    let settings = &replica.settings;
    let mut signals = Signals::new()?;
    let tls = Tls::load(&settings.tls)?;
    let listeners = Listeners::bind(&replica)?;

    let limiter = Limiter::new(replica.engine.clone(), Vec::new(), None);
    let admin = Admin::new(&settings.admin, replica.engine.clone(), replica.fleet.clone(), limiter.clone());
    // A task of its own, so that giving up the wait does not cancel the joining.
    let fleet = replica.fleet.clone();
    let joining = timeout(STORE_WAIT, spawn_local(async move { fleet.join().await }));
    let (workers, _) = tokio::join!(Workers::start(&replica), joining);
    let workers = workers?;
    if let Some(tls) = &tls {
        spawn_local(tls.clone().follow_files());
    }

    replica.health.set_serving(true).await;
    tokio::select! {
        () = listeners.serve(&replica, &workers, tls, admin) => {}
        () = serve_until_told(&replica, &mut signals) => {}
    }
    replica.health.end_watches().await;
    replica.closing.cancel();
    let _ = tokio::join!(workers.stop(), timeout(STORE_WAIT, limiter.close()));
    replica.fleet.leave().await;
    Ok(())
}

/// A caller learns that a replica is leaving only from its health checks or its service discovery, and would fail
/// calls if the port closed before then.
async fn serve_until_told(replica: &Replica, signals: &mut Signals) {
    let delay = match signals.next().await {
        Stop::Soon => replica.settings.server.shutdown_delay,
        Stop::Now => Duration::ZERO,
    };
    replica.health.set_serving(false).await;
    tracing::info!(delay = %humantime::format_duration(delay), "shutting down");
    tokio::select! {
        () = sleep(delay) => {}
        _ = signals.next() => {}
    }
}

struct Listeners {
    grpc: Listener,
    http: Listener,
    admin: Listener,
    prometheus: Option<(Listener, Rc<str>)>,
}

impl Listeners {
    fn bind(replica: &Replica) -> anyhow::Result<Listeners> {
        let settings = &replica.settings.server;
        let most = settings.max_connections.get();
        Ok(Listeners {
            grpc: match &settings.grpc_uds {
                Some(path) => Listener::unix("grpc", path, most)?,
                None => Listener::tcp(
                    "grpc",
                    listen_address(&settings.grpc_host, settings.grpc_port).context("GRPC_HOST")?,
                    most,
                )?,
            },
            http: Listener::tcp("http", listen_address(&settings.host, settings.port).context("HOST")?, most)?,
            admin: Listener::tcp("admin", replica.settings.admin.listen_address()?, MAX_SIDE_CONNECTIONS)?,
            prometheus: match replica.telemetry.prometheus_endpoint() {
                Some((address, path)) => {
                    Some((Listener::tcp("prometheus", address, MAX_SIDE_CONNECTIONS)?, path.into()))
                }
                None => None,
            },
        })
    }

    /// Dropping the future closes the ports.
    async fn serve(self, replica: &Arc<Replica>, workers: &Workers, tls: Option<Rc<Tls>>, admin: Rc<Admin>) {
        let prometheus = self.prometheus.map(|(listener, path)| {
            listener.run(move |accepted| {
                let (metrics, path) = (replica.metrics.clone(), path.clone());
                serve_here(accepted, replica.clone(), async move |request| match request.uri().path() == &*path {
                    true => metrics.respond().await,
                    false => text(StatusCode::NOT_FOUND, format!("metrics are at {path}\n")),
                });
            })
        });
        let admin = self.admin.run(|accepted| {
            let admin = admin.clone();
            serve_here(accepted, replica.clone(), async move |request| admin.handle(request).await);
        });
        let http = self.http.run(|accepted| workers.assign(accepted, Protocol::Http));
        let grpc =
            self.grpc.run(|accepted| workers.assign(accepted, Protocol::Grpc(tls.as_deref().map(Tls::handshake))));
        tokio::join!(OptionFuture::from(prometheus), admin, http, grpc);
    }
}

fn serve_here(
    accepted: Accepted,
    replica: Arc<Replica>,
    handle: impl AsyncFn(http::Request<Incoming>) -> Response + 'static,
) {
    spawn_local(async move {
        let Ok((stream, _place)) = accepted.register() else { return };
        let handle = &handle;
        let in_time = |request| async move {
            let late = |_| text(StatusCode::REQUEST_TIMEOUT, format!("a request may take {SIDE_REQUEST_TIMEOUT:?}\n"));
            timeout(SIDE_REQUEST_TIMEOUT, handle(request)).await.unwrap_or_else(late)
        };
        connection::serve_http(stream, in_time, &replica.settings.server, &replica.closing).await;
    });
}

enum Stop {
    Soon,
    Now,
}

struct Signals {
    terminate: Signal,
    hangup: Signal,
    interrupt: Signal,
}

impl Signals {
    fn new() -> std::io::Result<Signals> {
        Ok(Signals {
            terminate: signal(SignalKind::terminate())?,
            hangup: signal(SignalKind::hangup())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.terminate.recv() => Stop::Soon,
            _ = self.hangup.recv() => Stop::Soon,
            _ = self.interrupt.recv() => Stop::Now,
        }
    }
}
