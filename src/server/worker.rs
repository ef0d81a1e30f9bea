//! The serving threads. Each has its own runtime and limiter, and a connection stays on one of them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::runtime::LocalRuntime;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::listener::Accepted;
use super::tls::Handshake;
use super::{Replica, STORE_WAIT, connection};
use crate::api::grpc::GrpcApi;
use crate::api::http::{HttpApi, Intake};
use crate::limiter::Limiter;

pub enum Protocol {
    Grpc(Option<Handshake>),
    Http,
}

struct Assignment {
    accepted: Accepted,
    protocol: Protocol,
    load: Load,
}

/// Each open connection holds a clone, so the count of references is the load.
type Load = Arc<()>;

struct Worker {
    /// The listeners' bounds on connections bound this queue.
    assignments: mpsc::UnboundedSender<Assignment>,
    grpc: Load,
    http: Load,
    stopped: oneshot::Receiver<()>,
}

pub struct Workers(Vec<Worker>);

impl Workers {
    /// Resolves once every thread is ready to serve.
    pub async fn start(replica: &Arc<Replica>) -> anyhow::Result<Workers> {
        let count = replica.settings.server.threads.or_else(|| std::thread::available_parallelism().ok());
        let mut workers = Vec::new();
        let mut readiness = Vec::new();
        for index in 0..count.map_or(1, usize::from) {
            let (assignments, inbox) = mpsc::unbounded_channel();
            let (set_ready, ready) = oneshot::channel();
            let (set_stopped, stopped) = oneshot::channel();
            let replica = replica.clone();
            let work = move || {
                match LocalRuntime::new() {
                    Ok(runtime) => {
                        runtime.block_on(work(replica, inbox, set_ready));
                        runtime.shutdown_background();
                    }
                    Err(error) => drop(set_ready.send(Err(error))),
                }
                let _ = set_stopped.send(());
            };
            std::thread::Builder::new().name(format!("worker-{index}")).spawn(work).context("cannot start a thread")?;
            workers.push(Worker { assignments, grpc: Load::default(), http: Load::default(), stopped });
            readiness.push(ready);
        }
        for ready in readiness {
            ready.await.context("a thread ended as it started")?.context("cannot start a thread's runtime")?;
        }
        Ok(Workers(workers))
    }

    /// Gives a connection to the thread that has the fewest of its protocol, so that probes and scrapes do not
    /// push Envoy's long-lived connections together.
    pub fn assign(&self, accepted: Accepted, protocol: Protocol) {
        let is_grpc = matches!(protocol, Protocol::Grpc(_));
        let loads = self.0.iter().map(|worker| match is_grpc {
            true => (worker, &worker.grpc, &worker.http),
            false => (worker, &worker.http, &worker.grpc),
        });
        let least = loads.min_by_key(|(_, same, other)| (Arc::strong_count(same), Arc::strong_count(other)));
        if let Some((worker, load, _)) = least {
            let _ = worker.assignments.send(Assignment { accepted, protocol, load: load.clone() });
        }
    }

    /// Resolves once every thread has ended its connections and closed its limiter.
    pub async fn stop(self) {
        let stopping: Vec<_> = self.0.into_iter().map(|worker| worker.stopped).collect();
        for stopped in stopping {
            let _ = stopped.await;
        }
    }
}

async fn work(
    replica: Arc<Replica>,
    mut inbox: mpsc::UnboundedReceiver<Assignment>,
    ready: oneshot::Sender<std::io::Result<()>>,
) {
    let settings = &replica.settings;
    let (mut observers, scripts) = replica.telemetry.observers();
    observers.extend(replica.fleet.observers());
    let limiter = Limiter::new(replica.engine.clone(), observers, scripts);
    let intake = Rc::new(Intake::new(settings.server.read_timeout));
    let grpc = Rc::new(GrpcApi {
        limiter: limiter.clone(),
        intake: intake.clone(),
        response: settings.response.clone(),
        standard: replica.standard.clone(),
    });
    let http = Rc::new(HttpApi {
        limiter: limiter.clone(),
        intake,
        response: settings.response.clone(),
        health: replica.health.clone(),
        metrics: replica.metrics.clone(),
    });
    let _ = timeout(STORE_WAIT, limiter.settled()).await;
    let _ = ready.send(Ok(()));

    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            assignment = inbox.recv() => match assignment {
                Some(assignment) => drop(connections.spawn_local(serve(assignment, replica.clone(), grpc.clone(), http.clone()))),
                None => break,
            },
            Some(_) = connections.join_next() => {}
        }
    }
    drain(connections, settings.server.shutdown_grace).await;
    let _ = timeout(STORE_WAIT, limiter.close()).await;
}

async fn serve(assignment: Assignment, replica: Arc<Replica>, grpc: Rc<GrpcApi>, http: Rc<HttpApi>) {
    let Assignment { accepted, protocol, load: _load } = assignment;
    let Ok((stream, _place)) = accepted.register() else { return };
    // A token of its own, since every poll of the connection locks it.
    let (settings, closing) = (&replica.settings.server, &replica.closing.child_token());
    match protocol {
        // Boxed, so that a connection holds the state of its own protocol only.
        Protocol::Grpc(handshake) => Box::pin(connection::serve_grpc(stream, handshake, grpc, settings, closing)).await,
        Protocol::Http => connection::serve_http(stream, |request| http.handle(request), settings, closing).await,
    }
}

async fn drain(mut connections: JoinSet<()>, grace: Duration) {
    if timeout(grace, async { while connections.join_next().await.is_some() {} }).await.is_err() {
        tracing::warn!(connections = connections.len(), "closing connections that outlasted SHUTDOWN_GRACE");
        connections.shutdown().await;
    }
}
