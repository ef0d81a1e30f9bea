//! Keeps a node connected, and opens its breaker on evidence about that node alone.

use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use super::clock::Sample;
use super::discovery::Map;
use super::failure::Failure;
use super::flight::Session;
use super::handshake::{self, Handshake, field};
use super::link::{Command, Link};
use super::node::Node;
use crate::bucket::Key;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// An attempt to connect that hangs is joined by another after this long, since its packets may have been lost.
const OVERTAKE_AFTER: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);
/// A node that owes a reply and sends none for this many ticks has stopped, if it has cost its callers their answers.
const SILENT_TICKS: u32 = 5;
/// While callers are content to wait, or there are none, it may be only slow for this many.
const TOLERATED_TICKS: u32 = 30;
const CHECKUP_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(node: Rc<Node>) {
    let mut supervisor = Supervisor { node, pause: FIRST_PAUSE, probe_key: handshake::probe_key(0) };
    loop {
        let failure = supervisor.connect_and_serve().await;
        supervisor.node.open_breaker(&failure);
        supervisor.rest().await;
    }
}

struct Supervisor {
    node: Rc<Node>,
    pause: Duration,
    probe_key: Key,
}

impl Supervisor {
    async fn connect_and_serve(&mut self) -> Failure {
        let handshake = match self.connect().await {
            Ok(handshake) => handshake,
            Err(failure) => return failure,
        };
        let is_proxy = matches!(handshake.map, Some(Map::Proxy(_)));
        if let (Some(map), Some(router)) = (&handshake.map, self.node.router.upgrade()) {
            router.adopt(map);
        }
        self.node.health.note_connected(handshake.map.as_ref().map_or("a primary", Map::description));
        // Behind a proxy, one shard's answer says nothing about the others.
        if !is_proxy && let Err(failure) = self.await_writes(&handshake.link).await {
            return failure;
        }
        let session = Session::start(self.node.clone(), handshake, is_proxy);
        let _ends_session = session.ended.clone().drop_guard();
        self.node.close_breaker(session.link.clone());
        let began = Instant::now();
        let failure = tokio::select! {
            biased;
            failure = session.link.ended() => failure,
            failure = session.failure() => failure,
            failure = watch_for_silence(&session) => failure,
            failure = check_up(&session) => failure,
        };
        if began.elapsed() > LONGEST_PAUSE {
            self.pause = FIRST_PAUSE;
        }
        failure
    }

    /// The first attempt to succeed, or the last to fail.
    async fn connect(&self) -> Result<Handshake, Failure> {
        let mut attempts = FuturesUnordered::new();
        loop {
            attempts.push(Handshake::with(&self.node));
            match tokio::time::timeout(OVERTAKE_AFTER, attempts.next()).await {
                Ok(Some(Err(failure))) if !attempts.is_empty() => {
                    self.node.open_breaker(&failure);
                    sleep(LONGEST_PAUSE).await;
                }
                Ok(Some(result)) => return result,
                _ => {}
            }
        }
    }

    async fn await_writes(&mut self, link: &Link) -> Result<(), Failure> {
        loop {
            if let Some(key) = self.node.take_failed_key() {
                self.probe_key = key;
            }
            match handshake::prove_writable(link, &self.probe_key).await {
                Err(failure) if !failure.needs_new_link() => self.node.open_breaker(&failure),
                verdict => return verdict,
            }
            self.rest().await;
        }
    }

    /// Jittered, so that a fleet does not return in step.
    async fn rest(&mut self) {
        sleep(self.pause.mul_f64(rand::random_range(0.5..1.0))).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
    }
}

/// Counts ticks and not time, and only punctual ones, so that a stall of our own is never blamed on Redis.
async fn watch_for_silence(session: &Session) -> Failure {
    let mut silent_ticks = 0;
    let is_overdue = || session.last_deadline().is_some_and(|deadline| deadline <= Instant::now());
    while silent_ticks < if is_overdue() { SILENT_TICKS } else { TOLERATED_TICKS } {
        let (owed, replies, began) = (session.link.awaits_reply(), session.link.replies(), Instant::now());
        sleep(TICK).await;
        session.node.report_queue();
        if !owed || session.link.replies() != replies {
            silent_ticks = 0;
        } else if began.elapsed() < TICK * 3 / 2 {
            silent_ticks += 1;
        }
    }
    Failure::Silent
}

/// Reads the eviction figures, and the clock of a node that is too idle to learn it from decisions.
async fn check_up(session: &Session) -> Failure {
    let (link, health) = (&session.link, &session.node.health);
    loop {
        if health.claim_inspection() {
            let (memory, stats) =
                tokio::join!(link.send(Command::new("INFO memory")), link.send(Command::new("INFO stats")));
            if let Ok(memory) = &memory
                && let Some(policy) = field(memory, "maxmemory_policy")
            {
                health.note_eviction_policy(policy, field(memory, "maxmemory") != Some("0"));
            }
            if let Some(total) = stats.ok().and_then(|stats| field(&stats, "evicted_keys")?.parse().ok()) {
                health.note_evicted_keys(total);
            }
        }
        let replies = link.replies();
        sleep(CHECKUP_INTERVAL).await;
        if link.replies() != replies || session.is_proxy {
            continue;
        }
        let sent = Instant::now();
        match link.send(Command::new("TIME")).await.map(|time| handshake::micros(time.items())) {
            Ok(Some(now)) => session.observe(Sample { sent, now, received: Instant::now() }),
            Err(failure) if failure.is_node_wide() => return failure,
            _ => {}
        }
    }
}
