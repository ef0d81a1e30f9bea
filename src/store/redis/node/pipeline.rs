//! Sends a node's queued decisions in pipelines of scripts, and hands the replies to their callers.
//!
//! There is no batching timer: whatever has been queued is sent as soon as fewer than the maximum are in flight.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_util::future::{FutureExt, MaybeDone, join_all, maybe_done};
use tokio_util::sync::CancellationToken;

use super::expirer::KeyExpirer;
use super::queue::Job;
use super::state::Node;
use crate::store::redis::protocol::{
    ClockSample, Command, Connection, Handshake, Redirect, RedisClock, RedisError, Value,
};
use crate::store::redis::script::{Batch, Reply, SOURCE};
use crate::store::{ApplyBy, StoreError};

/// With two, Redis runs one pipeline while this thread handles the last replies and fills the next.
const PIPELINES_PER_NODE: usize = 2;
/// Redis serves nobody else during a script, so a script is kept short.
const DECISIONS_PER_SCRIPT: usize = 64;
/// A decision with more charges than this has a script to itself.
const CHARGES_PER_SCRIPT: usize = 512;
/// A pipeline holds as many decisions as one full script, or up to this many times more under a backlog.
const MAX_BATCH_FACTOR: usize = 16;
/// How long a connection that is no longer used waits for its outstanding replies.
const LATE_REPLY_WAIT: Duration = Duration::from_secs(60);

/// Runs the pipelines of one connection, from its handshake to its first node-wide failure.
pub struct Session {
    pub node: Rc<Node>,
    pub connection: Rc<Connection>,
    pub is_proxy: bool,
    pub ended: CancellationToken,
    digest: &'static str,
    clock: Cell<RedisClock>,
    /// Set only on a plain server, where one `EXISTS` may name any keys.
    expirer: Option<RefCell<KeyExpirer>>,
    failure: Cell<Option<RedisError>>,
    last_round_trips: Cell<[Duration; 2]>,
    /// The latest caller deadline in each pipeline that is in flight.
    deadlines: [Cell<Option<Instant>>; PIPELINES_PER_NODE],
}

/// A command that awaits its reply. `jobs` is the number of decisions in it, which is 0 for `ASKING` and `EXISTS`.
struct SentCommand<F: Future> {
    jobs: usize,
    reply: MaybeDone<Pin<Box<F>>>,
}

impl Session {
    pub fn start(node: Rc<Node>, handshake: Handshake) -> Rc<Session> {
        let session = Rc::new(Session {
            expirer: handshake.is_plain.then(|| RefCell::new(KeyExpirer::new())),
            connection: Rc::new(handshake.connection),
            is_proxy: handshake.is_proxy,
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

    /// Resolves when a reply has shown that the whole node is failing.
    pub async fn failure(&self) -> RedisError {
        self.ended.cancelled().await;
        self.failure.take().unwrap_or(RedisError::Unresponsive)
    }

    /// The latest deadline of the decisions in flight.
    pub fn last_deadline(&self) -> Option<Instant> {
        self.deadlines.iter().filter_map(Cell::get).max()
    }

    pub fn observe(&self, sample: ClockSample) {
        let mut clock = self.clock.get();
        clock.observe(sample);
        self.clock.set(clock);
    }

    async fn run(self: Rc<Self>) {
        // Replies that come after the breaker has opened still say what became of their decisions.
        let given_up = async {
            self.ended.cancelled().await;
            tokio::task::yield_now().await;
            let _ = tokio::time::timeout(LATE_REPLY_WAIT, self.connection.ended()).await;
        };
        tokio::select! {
            biased;
            _ = join_all(self.deadlines.iter().map(|deadline| self.run_pipeline(deadline))) => {}
            () = given_up => {}
        }
    }

    /// Repeatedly takes a batch of jobs from the queue, sends its scripts together, and delivers the replies in order.
    async fn run_pipeline(&self, deadline: &Cell<Option<Instant>>) {
        let (mut jobs, mut scripts, mut batch) = (Vec::new(), Vec::new(), Batch::default());
        while self.node.has_work(|| self.ended.is_cancelled()).await {
            let sent = Instant::now();
            self.fill_batch(&mut jobs, sent);
            deadline.set(jobs.iter().map(|job| job.deadline.wait_until).max());
            let mut rest = &jobs[..];
            while let Some(first) = rest.first() {
                let (own, others) = rest.split_at(script_length(rest));
                if first.asking {
                    scripts.push(SentCommand::new(0, self.connection.send(Command::new("ASKING"))));
                }
                scripts.push(SentCommand::new(own.len(), self.connection.send(self.command(own, &mut batch))));
                rest = others;
            }
            if let Some(keys) = self.expirer.as_ref().and_then(|expirer| expirer.borrow_mut().expired(sent)) {
                let lookup = keys.into_iter().fold(Command::new("EXISTS"), Command::arg);
                scripts.push(SentCommand::new(0, self.connection.send(lookup)));
            }
            // The first poll is what sends a command.
            poll_fn(|context| {
                scripts.iter_mut().for_each(|script| _ = script.reply.poll_unpin(context));
                Poll::Ready(())
            })
            .await;

            let (mut sent_jobs, mut ran, mut decided) = (jobs.drain(..), 0, 0);
            for mut script in scripts.drain(..) {
                (&mut script.reply).await;
                let Some(reply) = Pin::new(&mut script.reply).take_output().filter(|_| script.jobs > 0) else {
                    continue;
                };
                match reply.and_then(|reply| parse(&reply, script.jobs)) {
                    Ok(reply) => {
                        (ran, decided) = (ran + 1, decided + script.jobs);
                        self.deliver(reply, sent_jobs.by_ref().take(script.jobs), sent);
                    }
                    Err(failure) => self.handle_error(failure, sent_jobs.by_ref().take(script.jobs).collect()),
                }
            }
            deadline.set(None);
            if ran > 0 {
                self.node.health.count_pipeline(ran, decided);
                self.last_round_trips.set([sent.elapsed(), self.last_round_trips.get()[0]]);
            }
        }
    }

    /// Takes the next pipeline's jobs from the queue, and groups them by partition without reordering any partition.
    fn fill_batch(&self, jobs: &mut Vec<Job>, now: Instant) {
        let mut queue = self.node.queue.borrow_mut();
        let backlog = queue.len() / (PIPELINES_PER_NODE * DECISIONS_PER_SCRIPT);
        let factor = backlog.clamp(1, MAX_BATCH_FACTOR);
        // Under a backlog, the oldest jobs would time out before their reply came, so they are dropped unsent.
        let [last, previous] = self.last_round_trips.get();
        let backlog_reply_due = now + last.min(previous) * 2;
        let mut charges = 0;
        while jobs.len() < factor * DECISIONS_PER_SCRIPT
            && charges < factor * CHARGES_PER_SCRIPT
            && let Some(mut job) = queue.pop()
        {
            // The newest jobs are always sent. Otherwise one slow round trip would stop all sending and measuring.
            let reply_due =
                if queue.len() >= PIPELINES_PER_NODE * DECISIONS_PER_SCRIPT { backlog_reply_due } else { now };
            if job.can_answer_by(reply_due) {
                charges += job.weight();
                job.responder.set_in_flight(true);
                jobs.push(job);
            } else {
                job.responder.not_applied(StoreError::Timeout);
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
        let (context, received) = (&self.node.context, Instant::now());
        self.observe(ClockSample { sent, now: reply.now, received });
        if let Some(observer) = &context.observer {
            observer(received - sent, reply.outcomes.len());
        }
        if reply.damaged > 0 {
            self.node.health.count_damaged(reply.damaged);
        }
        for (job, outcome) in jobs.zip(reply.outcomes) {
            if let (Some(expirer), Some(outcome)) = (&self.expirer, &outcome) {
                expirer.borrow_mut().note(job.decision.charges.iter().zip(&outcome.readings), received);
            }
            match outcome {
                Some(outcome) => job.responder.applied(outcome),
                None => job.responder.not_applied(StoreError::Timeout),
            }
        }
    }

    #[cold]
    fn handle_error(&self, failure: RedisError, jobs: Vec<Job>) {
        let redirect = failure.redirect(&self.node.address);
        if let (Some(redirect), Some(owner)) = (redirect, self.node.owner.upgrade())
            && (redirect == Redirect::NoScript || owner.is_cluster())
        {
            return owner.resend(&redirect, &self.node, jobs);
        }
        for job in jobs {
            if failure.wrote_nothing(self.is_proxy) {
                self.node.refuse(job, failure.store_error())
            } else {
                job.responder.unknown(failure.store_error())
            }
        }
        // A proxy's error reply concerns one shard and comes quickly, so the circuit breaker stays closed.
        let concerns_one_shard =
            self.is_proxy && matches!(failure, RedisError::Reply(_)) && !failure.has_code("NOAUTH");
        if failure.is_node_wide() && !concerns_one_shard {
            self.failure.set(self.failure.take().or(Some(failure)));
            self.ended.cancel();
        } else {
            self.node.health.note_error(&failure);
        }
    }
}

impl<F: Future> SentCommand<F> {
    /// The future is large and each move copies it, so it is boxed at once.
    #[inline(always)]
    fn new(jobs: usize, reply: F) -> SentCommand<F> {
        SentCommand { jobs, reply: maybe_done(Box::pin(reply)) }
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

fn parse(reply: &Value, decisions: usize) -> Result<Reply, RedisError> {
    let parsed = if let Value::Bytes(bytes) = reply { Reply::parse(bytes) } else { None };
    parsed.filter(|reply| reply.outcomes.len() == decisions).ok_or_else(|| RedisError::unexpected("the script"))
}
