//! Keeps a node connected, and opens its circuit breaker when that node fails or stops answering.

use std::future::pending;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use tokio::time::sleep;

use super::context::ThreadContext;
use super::session::Session;
use super::state::{Node, NodeOwner};
use crate::process::essential;
use crate::store::redis::protocol::{ClockSample, Command, Handshake, RedisError, ServerKind, Topology};
use crate::store::redis::protocol::{
    allows_scripts_across_slots, connect, identify, info_field, time_micros, with_timeout,
};
use crate::store::redis::settings::{Address, RedisType};

const MIN_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_millis(250);
/// If connecting takes this long, another attempt starts in parallel, since packets may have been lost.
const HEDGE_AFTER: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);
/// The breaker opens after this many ticks without a reply, once all the calls of the pipelines in flight are overdue.
const SILENT_TICKS: u32 = 5;
/// The breaker opens after this many ticks without a reply, even if no call has timed out.
const MAX_SILENT_TICKS: u32 = 30;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A probe that fails is repeated after growing pauses, up to this long.
const MAX_PROBE_PAUSE: Duration = Duration::from_secs(300);

/// Creates a node, with a task that keeps it connected until it is retired.
pub fn start_node(address: Address, context: Rc<ThreadContext>, owner: Weak<dyn NodeOwner>) -> Rc<Node> {
    let node = Rc::new(Node::new(address, context, owner));
    let task = node.retired.clone().run_until_cancelled_owned(supervise(node.clone()));
    essential::spawn_local("the task that keeps Redis connected", task);
    node
}

async fn supervise(node: Rc<Node>) {
    let mut supervisor = Supervisor { node, backoff: MIN_BACKOFF };
    loop {
        let failure = supervisor.connect_and_serve().await;
        supervisor.node.open_breaker(&failure);
        supervisor.back_off().await;
    }
}

/// The state of one node's reconnect loop.
struct Supervisor {
    node: Rc<Node>,
    backoff: Duration,
}

impl Supervisor {
    async fn connect_and_serve(&mut self) -> RedisError {
        let mut next = self.connect().await;
        loop {
            match next {
                Ok(handshake) => next = self.serve(handshake).await,
                Err(failure) => return failure,
            }
        }
    }

    /// Runs decisions on a connection until it fails, or until the one that is returned replaces it.
    async fn serve(&mut self, handshake: Handshake) -> Result<Handshake, RedisError> {
        self.wait_until_writable(&handshake).await?;
        let session = Session::start(self.node.clone(), handshake);
        let _ends_session = session.ended.clone().drop_guard();
        self.node.close_breaker(session.connection.clone());
        let began = Instant::now();
        let end = tokio::select! {
            biased;
            failure = session.connection.ended() => Err(failure),
            failure = session.failure() => Err(failure),
            failure = watch_for_silence(&session) => Err(failure),
            failure = probe_across_slots(&session), if session.kind == ServerKind::ClusterNode => Err(failure),
            failure = poll_info_and_time(&session) => Err(failure),
            handshake = self.replace_if_read_only(&session) => Ok(handshake),
        };
        if began.elapsed() > MAX_BACKOFF {
            self.backoff = MIN_BACKOFF;
        }
        end
    }

    /// A proxy's address may lead to a new primary by now. The old connection serves the other shards meanwhile.
    async fn replace_if_read_only(&self, session: &Session) -> Handshake {
        loop {
            session.read_only.notified().await;
            sleep(MAX_BACKOFF).await;
            if let Ok(handshake) = self.attempt().await {
                return handshake;
            }
        }
    }

    /// Returns the first attempt that succeeds, or the last one to fail.
    async fn connect(&self) -> Result<Handshake, RedisError> {
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.push(self.attempt().map_err(RedisError::explained));
            match tokio::time::timeout(HEDGE_AFTER, attempts.next()).await {
                Ok(Some(Err(failure))) if !attempts.is_empty() => {
                    self.node.open_breaker(&failure);
                    sleep(MAX_BACKOFF).await;
                }
                Ok(Some(result)) => return result,
                _ => {}
            }
        }
    }

    async fn attempt(&self) -> Result<Handshake, RedisError> {
        let (node, context) = (&self.node, &self.node.context);
        let owner = || node.owner.upgrade().ok_or(RedisError::Closed);
        let connection = with_timeout(connect(&node.address, &context.deployment)).await?;
        let mut topology = None;
        if context.deployment.kind == RedisType::Single && context.deployment.seeds[0] == node.address {
            let found = with_timeout(identify(&connection, &node.address, &context.key_prefix)).await?;
            owner()?.identified(topology.insert(found));
        }
        let (kind, keys) = owner().map(|owner| (owner.server_kind(), owner.probe_keys(node)))?;
        let handshake = with_timeout(Handshake::perform(connection, kind, keys)).await?;
        context.registry.note_reached();
        node.health.note_connected(topology.as_ref().map_or("a primary", Topology::description));
        Ok(handshake)
    }

    async fn wait_until_writable(&mut self, handshake: &Handshake) -> Result<(), RedisError> {
        loop {
            match handshake.check_writable().await {
                Err(failure) if !failure.needs_reconnect() => self.node.open_breaker(&failure),
                verdict => return verdict,
            }
            self.back_off().await;
        }
    }

    /// Sleeps with jitter, so that the replicas do not all reconnect at once.
    async fn back_off(&mut self) {
        sleep(self.backoff.mul_f64(rand::random_range(0.5..1.0))).await;
        self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
    }
}

/// Turns on scripts across slots once a cluster node allows them. A new node does so only after it has got slots.
async fn probe_across_slots(session: &Session) -> RedisError {
    let mut pause = TICK;
    loop {
        let keys = session.node.owner.upgrade().map(|owner| owner.probe_keys(&session.node)).unwrap_or_default();
        if allows_scripts_across_slots(&session.connection, &keys).await {
            session.use_scripts_across_slots();
            return pending().await;
        }
        sleep(pause).await;
        pause = (pause * 2).min(MAX_PROBE_PAUSE);
    }
}

/// Resolves when Redis has stopped answering. Late ticks are not counted, so that our own stall is not blamed on it.
async fn watch_for_silence(session: &Session) -> RedisError {
    let mut silent_ticks = 0;
    let is_overdue = || session.last_deadline().is_some_and(|deadline| deadline <= Instant::now());
    while silent_ticks < if is_overdue() { SILENT_TICKS } else { MAX_SILENT_TICKS } {
        let (was_waiting, replies, began) =
            (session.connection.awaits_reply(), session.connection.replies(), Instant::now());
        sleep(TICK).await;
        session.node.report_queue();
        if !was_waiting || session.connection.replies() != replies {
            silent_ticks = 0;
        } else if began.elapsed() < TICK * 3 / 2 {
            silent_ticks += 1;
        }
    }
    RedisError::Unresponsive
}

/// Reads eviction figures from `INFO`, and reads `TIME` while there are no decisions to sample the clock from.
async fn poll_info_and_time(session: &Session) -> RedisError {
    let (connection, health) = (&session.connection, &session.node.health);
    loop {
        if health.claim_info_poll() {
            let (memory, stats) =
                tokio::join!(connection.send(Command::new("INFO memory")), connection.send(Command::new("INFO stats")));
            if let Ok(memory) = &memory
                && let Some(policy) = info_field(memory, "maxmemory_policy")
            {
                health.note_eviction_policy(policy, info_field(memory, "maxmemory") != Some("0"));
            }
            if let Some(total) = stats.ok().and_then(|stats| info_field(&stats, "evicted_keys")?.parse().ok()) {
                health.note_evicted_keys(total);
            }
        }
        let replies = connection.replies();
        sleep(POLL_INTERVAL).await;
        if connection.replies() != replies || session.kind == ServerKind::Proxy {
            continue;
        }
        let sent = Instant::now();
        match connection.send(Command::new("TIME")).await.map(|time| time_micros(time.items())) {
            Ok(Some(now)) => session.observe(ClockSample { sent, now, received: Instant::now() }),
            Err(failure) if failure.is_node_wide() => return failure,
            _ => {}
        }
    }
}
