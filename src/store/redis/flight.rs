//! Group commit: whatever has gathered in a node's queue goes to Redis together, as soon as there is room in flight.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::{FutureExt, MaybeDone, join_all, maybe_done};
use tokio_util::sync::CancellationToken;

use super::ApplyBy;
use super::clock::{Clock, Sample};
use super::deployment::Topology;
use super::discovery::Map;
use super::failure::{Detour, Failure};
use super::handshake::Handshake;
use super::link::{Command, Link, Value};
use super::node::Node;
use super::queue::Job;
use super::reaper::Reaper;
use super::script::{Batch, Reply, SOURCE};
use crate::store::StoreError;

/// Redis works on one while the next is gathered and the last is answered.
const FLIGHTS_PER_NODE: usize = 2;
/// Redis serves nobody else during a script, so a script is kept short.
const DECISIONS_PER_SCRIPT: usize = 64;
/// A decision with more charges than this has a script to itself.
const CHARGES_PER_SCRIPT: usize = 512;
/// A flight is one script's worth of decisions, or up to this many when there is a backlog.
const MAX_SCRIPTS_WORTH: usize = 16;

/// The use of one connection, from its handshake to its first failure.
pub struct Session {
    pub node: Rc<Node>,
    pub link: Rc<Link>,
    pub is_proxy: bool,
    pub ended: CancellationToken,
    digest: &'static str,
    clock: Cell<Clock>,
    /// Only where one command may name any keys.
    reaper: Option<RefCell<Reaper>>,
    failure: Cell<Option<Failure>>,
    last_round_trips: Cell<[Duration; 2]>,
    /// The last deadline in each flight that is under way.
    deadlines: [Cell<Option<Instant>>; FLIGHTS_PER_NODE],
}

/// A script in flight, and how many of the flight's jobs it holds.
struct Script<F: Future> {
    jobs: usize,
    reply: MaybeDone<Pin<Box<F>>>,
}

impl Session {
    pub fn start(node: Rc<Node>, handshake: Handshake, is_proxy: bool) -> Rc<Session> {
        let is_sentinel = matches!(node.core.redis.deployment.topology, Topology::Sentinel { .. });
        let is_plain = is_sentinel || matches!(handshake.map, Some(Map::Plain(_)));
        let session = Rc::new(Session {
            reaper: is_plain.then(|| RefCell::new(Reaper::new())),
            link: Rc::new(handshake.link),
            is_proxy,
            ended: node.retired.child_token(),
            digest: handshake.digest,
            clock: Cell::new(handshake.clock),
            failure: Cell::new(None),
            last_round_trips: Cell::default(),
            deadlines: Default::default(),
            node,
        });
        tokio::task::spawn_local(session.clone().run());
        session
    }

    /// Resolves when a reply has shown that the node is unwell.
    pub async fn failure(&self) -> Failure {
        self.ended.cancelled().await;
        self.failure.take().unwrap_or(Failure::Silent)
    }

    /// Of the decisions that are in flight.
    pub fn last_deadline(&self) -> Option<Instant> {
        self.deadlines.iter().filter_map(Cell::get).max()
    }

    pub fn observe(&self, sample: Sample) {
        let mut clock = self.clock.get();
        clock.observe(sample);
        self.clock.set(clock);
    }

    async fn run(self: Rc<Self>) {
        // What was written may still run until its deadline, so its callers must not be answered by policy before.
        let last_chance = async {
            self.ended.cancelled().await;
            if let Some(last) = self.last_deadline() {
                tokio::time::sleep_until(last.into()).await;
            }
        };
        tokio::select! {
            biased;
            _ = join_all(self.deadlines.iter().map(|deadline| self.fly(deadline))) => {}
            () = last_chance => {}
        }
    }

    async fn fly(&self, deadline: &Cell<Option<Instant>>) {
        let (mut jobs, mut scripts, mut batch) = (Vec::new(), Vec::new(), Batch::default());
        while self.node.has_work(|| self.ended.is_cancelled()).await {
            let sent = Instant::now();
            self.board(&mut jobs, sent);
            deadline.set(jobs.iter().map(|job| job.deadline.wait_until).max());
            let mut rest = &jobs[..];
            while let Some(first) = rest.first() {
                let (own, others) = rest.split_at(script_length(rest));
                if first.asking {
                    scripts.push(Script::new(0, self.link.send(Command::new("ASKING"))));
                }
                scripts.push(Script::new(own.len(), self.link.send(self.command(own, &mut batch))));
                rest = others;
            }
            if let Some(keys) = self.reaper.as_ref().and_then(|reaper| reaper.borrow_mut().expired(sent)) {
                let lookup = keys.into_iter().fold(Command::new("EXISTS"), Command::arg);
                scripts.push(Script::new(0, self.link.send(lookup)));
            }
            // The first poll is what sends a command.
            poll_fn(|context| {
                scripts.iter_mut().for_each(|script| _ = script.reply.poll_unpin(context));
                Poll::Ready(())
            })
            .await;

            let (mut flown, mut ran, mut decided) = (jobs.drain(..), 0, 0);
            for mut script in scripts.drain(..) {
                (&mut script.reply).await;
                let Some(reply) = Pin::new(&mut script.reply).take_output().filter(|_| script.jobs > 0) else {
                    continue;
                };
                match reply.and_then(|reply| parse(&reply, script.jobs)) {
                    Ok(reply) => {
                        (ran, decided) = (ran + 1, decided + script.jobs);
                        self.deliver(reply, flown.by_ref().take(script.jobs), sent);
                    }
                    Err(failure) => self.handle(failure, flown.by_ref().take(script.jobs).collect()),
                }
            }
            deadline.set(None);
            if ran > 0 {
                self.node.health.count_flight(ran, decided);
                self.last_round_trips.set([sent.elapsed(), self.last_round_trips.get()[0]]);
            }
        }
    }

    /// Moves the next flight's jobs from the queue, with those that may share a script side by side and in order.
    fn board(&self, jobs: &mut Vec<Job>, now: Instant) {
        let mut queue = self.node.queue.borrow_mut();
        let backlog = queue.len() / (FLIGHTS_PER_NODE * DECISIONS_PER_SCRIPT);
        let scripts_worth = backlog.clamp(1, MAX_SCRIPTS_WORTH);
        // Under a backlog the oldest jobs are about to expire. Sending those would keep Redis busy for nobody.
        let [last, previous] = self.last_round_trips.get();
        let backlog_reply_due = now + last.min(previous) * 2;
        let mut charges = 0;
        while jobs.len() < scripts_worth * DECISIONS_PER_SCRIPT
            && charges < scripts_worth * CHARGES_PER_SCRIPT
            && let Some(job) = queue.pop()
        {
            // The newest always go, or one slow round trip would be the last that is ever measured.
            let reply_due =
                if queue.len() >= FLIGHTS_PER_NODE * DECISIONS_PER_SCRIPT { backlog_reply_due } else { now };
            if job.is_due_by(reply_due, &self.node.core.waiters) {
                charges += job.weight();
                jobs.push(job);
            }
        }
        if !jobs.is_sorted_by_key(|job| job.partition) {
            jobs.sort_by_key(|job| job.partition);
        }
    }

    fn command(&self, jobs: &[Job], batch: &mut Batch) -> Command {
        let clock = self.clock.get();
        for job in jobs {
            let deadline = match job.deadline.apply_by {
                ApplyBy::CallerTimeout => Some(clock.at(job.deadline.wait_until)),
                ApplyBy::AnyTime => None,
                ApplyBy::StoreTime(time) => Some(time),
            };
            batch.push(&job.decision, deadline);
        }
        let invocation = batch.finish();
        let with_source = jobs.iter().any(|job| job.with_source);
        let (name, script) = if with_source { ("EVAL", SOURCE) } else { ("EVALSHA", self.digest) };
        Command::script(name, script, invocation.keys.into_iter().map(|key| key.0), invocation.argument)
    }

    fn deliver(&self, reply: Reply, jobs: impl Iterator<Item = Job>, sent: Instant) {
        let (core, received) = (&self.node.core, Instant::now());
        self.observe(Sample { sent, now: reply.now, received });
        if let Some(observer) = &core.observer {
            observer(received - sent, reply.outcomes.len());
        }
        if reply.damaged > 0 {
            self.node.health.count_damaged(reply.damaged);
        }
        for (job, outcome) in jobs.zip(reply.outcomes) {
            if let (Some(reaper), Some(outcome)) = (&self.reaper, &outcome) {
                reaper.borrow_mut().note(job.decision.charges.iter().zip(&outcome.readings), received);
            }
            core.waiters.answer(job.ticket, outcome.ok_or(StoreError::Timeout));
        }
    }

    #[cold]
    fn handle(&self, failure: Failure, jobs: Vec<Job>) {
        let detour = failure.detour(&self.node.address);
        if let (Some(detour), Some(router)) = (detour, self.node.router.upgrade())
            && (detour == Detour::NoScript || router.is_cluster())
        {
            return router.send_again(&detour, &self.node, jobs);
        }
        jobs.iter().for_each(|job| self.node.refuse(job, failure.fault()));
        // A proxy's error reply is about one shard, and comes as quickly as an open breaker would answer.
        let concerns_one_shard = self.is_proxy && matches!(failure, Failure::Reply(_)) && !failure.has_code("NOAUTH");
        if failure.is_node_wide() && !concerns_one_shard {
            self.failure.set(self.failure.take().or(Some(failure)));
            self.ended.cancel();
        } else {
            self.node.health.note_error(&failure);
        }
    }
}

impl<F: Future> Script<F> {
    /// Inlined and boxed first, because the future is large and each move copies it.
    #[inline(always)]
    fn new(jobs: usize, reply: F) -> Script<F> {
        Script { jobs, reply: maybe_done(Box::pin(reply)) }
    }
}

/// How many of these jobs go in the first script.
fn script_length(jobs: &[Job]) -> usize {
    let Some((first, others)) = jobs.split_first() else { return 0 };
    let mut charges = first.weight();
    let fits = |job: &&Job| {
        charges += job.weight();
        job.partition == first.partition
            && job.asking == first.asking
            && !(job.alone || first.alone)
            && charges <= CHARGES_PER_SCRIPT
    };
    1 + others.iter().take(DECISIONS_PER_SCRIPT - 1).take_while(fits).count()
}

fn parse(reply: &Value, decisions: usize) -> Result<Reply, Failure> {
    let parsed = if let Value::Bytes(bytes) = reply { Reply::parse(bytes) } else { None };
    parsed.filter(|reply| reply.outcomes.len() == decisions).ok_or_else(|| Failure::unexpected("the script"))
}
