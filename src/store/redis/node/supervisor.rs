//! Keeps a node connected, and opens its circuit breaker when that node fails or stops answering.

use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use super::context::ThreadContext;
use super::pipeline::Session;
use super::state::{Node, NodeOwner};
use crate::bucket::Key;
use crate::store::redis::protocol::{ClockSample, Command, Connection, Handshake, RedisError, Topology};
use crate::store::redis::protocol::{check_writable, info_field, probe_key, time_micros};
use crate::store::redis::settings::Address;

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

/// Creates a node, with a task that keeps it connected until it is retired.
pub fn start_node(address: Address, context: Rc<ThreadContext>, owner: Weak<dyn NodeOwner>) -> Rc<Node> {
    let node = Rc::new(Node::new(address, context, owner));
    tokio::task::spawn_local(node.retired.clone().run_until_cancelled_owned(supervise(node.clone())));
    node
}

async fn supervise(node: Rc<Node>) {
    let mut supervisor = Supervisor { node, backoff: MIN_BACKOFF, probe_key: probe_key(0) };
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
    probe_key: Key,
}

impl Supervisor {
    async fn connect_and_serve(&mut self) -> RedisError {
        let handshake = match self.connect().await {
            Ok(handshake) => handshake,
            Err(failure) => return failure,
        };
        if let (Some(topology), Some(owner)) = (&handshake.topology, self.node.owner.upgrade()) {
            owner.identified(topology);
        }
        self.node.health.note_connected(handshake.topology.as_ref().map_or("a primary", Topology::description));
        // Behind a proxy, one shard's answer says nothing about the others.
        if !handshake.is_proxy
            && let Err(failure) = self.wait_until_writable(&handshake.connection).await
        {
            return failure;
        }
        let session = Session::start(self.node.clone(), handshake);
        let _ends_session = session.ended.clone().drop_guard();
        self.node.close_breaker(session.connection.clone());
        let began = Instant::now();
        let failure = tokio::select! {
            biased;
            failure = session.connection.ended() => failure,
            failure = session.failure() => failure,
            failure = watch_for_silence(&session) => failure,
            failure = poll_info_and_time(&session) => failure,
        };
        if began.elapsed() > MAX_BACKOFF {
            self.backoff = MIN_BACKOFF;
        }
        failure
    }

    /// Returns the first attempt that succeeds, or the last one to fail.
    async fn connect(&self) -> Result<Handshake, RedisError> {
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.push(Handshake::perform(&self.node.address, &self.node.context.deployment));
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

    async fn wait_until_writable(&mut self, connection: &Connection) -> Result<(), RedisError> {
        loop {
            if let Some(key) = self.node.take_failed_key() {
                self.probe_key = key;
            }
            match check_writable(connection, &self.probe_key).await {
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
        if connection.replies() != replies || session.is_proxy {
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
