//! Takes each decision to its node, and follows the changes of the map.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem::discriminant;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use super::address::Address;
use super::deployment::Topology;
use super::discovery::{self, Map};
use super::failure::{Detour, Failure};
use super::link::{Command, Value};
use super::node::Node;
use super::queue::{Job, Queue};
use super::routes::Routes;
use super::waiters::{Ticket, Waiters};
use super::{Deadline, Redis, ScriptObserver};
use crate::bucket::{Decision, Key, Outcome};
use crate::store::StoreError;

const SLOTS: usize = 16_384;
/// Enough for a few seconds of a slot's migration. It bounds the decisions that have no deadline.
const MAX_DETOURS: u8 = 64;
/// A migration may ask for this many in a row: to the new owner and back, with the source, and alone.
const PROMPT_DETOURS: u8 = 4;
/// A node that is receiving its first slot is in no map yet, and is kept while redirects name it.
const UNMAPPED_NODE_LIFE: Duration = Duration::from_secs(2);

/// What the tasks of one core share.
pub struct Core {
    pub redis: Redis,
    pub observer: Option<ScriptObserver>,
    pub waiters: Waiters,
    /// The routes or a breaker have changed.
    pub changed: Notify,
    pub map_in_doubt: Notify,
    pub stopped: CancellationToken,
}

pub struct Router {
    pub core: Rc<Core>,
    routes: RefCell<Routes>,
    nodes: RefCell<HashMap<Address, Rc<Node>>>,
    /// Decisions that came before the first map.
    early: RefCell<Queue>,
    /// Why there is no map, once the first attempt to get one has failed.
    unmapped: Cell<Option<StoreError>>,
}

/// A decision's answer to come. Dropping it gives up the wait.
pub struct Pending {
    router: Rc<Router>,
    ticket: Ticket,
}

impl Future for Pending {
    type Output = Result<Outcome, StoreError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.router.core.waiters.poll(self.ticket, context)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.router.core.waiters.leave(self.ticket);
    }
}

impl Router {
    pub fn start(redis: Redis, observer: Option<ScriptObserver>) -> Rc<Router> {
        let core = Rc::new(Core {
            redis,
            observer,
            waiters: Waiters::default(),
            changed: Notify::new(),
            map_in_doubt: Notify::new(),
            stopped: CancellationToken::new(),
        });
        let router = Rc::new(Router {
            core: core.clone(),
            routes: RefCell::new(Routes::Unknown),
            nodes: RefCell::default(),
            early: RefCell::default(),
            unmapped: Cell::new(None),
        });
        if core.redis.deployment.topology == Topology::Single {
            router.adopt(&Map::Proxy(core.redis.deployment.seeds[0].clone()));
        }
        let discovery = discovery::run(core.clone(), Rc::downgrade(&router));
        spawn_local(core.stopped.clone().run_until_cancelled_owned(discovery));
        spawn_local(async move { core.stopped.run_until_cancelled(core.waiters.keep_deadlines()).await });
        router
    }

    pub fn partition(&self, key: &Key) -> u64 {
        self.routes.borrow().partition(key)
    }

    pub fn decide(self: &Rc<Self>, decision: Rc<Decision>, deadline: Deadline) -> Pending {
        let ticket = self.core.waiters.enter(deadline.wait_until);
        self.submit(Job::new(decision, deadline, ticket));
        Pending { router: self.clone(), ticket }
    }

    fn submit(&self, mut job: Job) {
        let (routes, waiters) = (self.routes.borrow(), &self.core.waiters);
        if let Routes::Unknown = *routes {
            return match self.unmapped.get() {
                Some(fault) => waiters.answer(job.ticket, Err(fault)),
                None => self.early.borrow_mut().push(job, waiters),
            };
        }
        match routes.common_partition(&job.decision).and_then(|partition| Some((partition, routes.node(partition)?))) {
            Some((partition, node)) => {
                (job.partition, job.asking) = (partition, false);
                node.submit(job);
            }
            None => waiters.answer(job.ticket, Err(StoreError::Unreachable)),
        }
    }

    /// Sends the jobs of a script that Redis turned away unrun.
    pub fn send_again(self: &Rc<Self>, detour: &Detour, from: &Rc<Node>, mut jobs: Vec<Job>) {
        jobs.retain_mut(|job| {
            job.detours += 1;
            job.alone |= *detour == Detour::TryAgain;
            job.with_source |= *detour == Detour::NoScript;
            job.asking = matches!(detour, Detour::Ask(_)) || job.asking && *detour == Detour::NoScript;
            if job.detours > MAX_DETOURS {
                self.core.waiters.answer(job.ticket, Err(StoreError::ErrorReply));
            }
            job.detours <= MAX_DETOURS
        });
        let asked = self.follow(detour).unwrap_or_else(|| from.clone());
        let detours = jobs.iter().map(|job| job.detours).min().unwrap_or(0);
        if detours == PROMPT_DETOURS + 2 {
            let cause = "calls are turned away again and again: their slot is moving, or the nodes disagree about it";
            from.health.note_error(&Failure::Reply(cause.into()));
        }
        let pause = pause_before(detours);
        let router = self.clone();
        let send = move || {
            for job in jobs {
                if job.asking && !asked.retired.is_cancelled() { asked.submit(job) } else { router.submit(job) }
            }
        };
        if pause.is_zero() {
            return send();
        }
        spawn_local(async move {
            tokio::time::sleep(pause).await;
            send();
        });
    }

    /// Learns from a redirect. Returns the node to ask, if that is for this once only.
    fn follow(self: &Rc<Self>, detour: &Detour) -> Option<Rc<Node>> {
        match detour {
            Detour::Ask(address) => return Some(self.node(address)),
            Detour::Moved { slot, to } => {
                if let Routes::Cluster(owners) = &mut *self.routes.borrow_mut()
                    && let Some(owner) = owners.get_mut(usize::from(*slot))
                {
                    *owner = Some(self.node(to));
                }
                self.core.map_in_doubt.notify_one();
            }
            Detour::TryAgain | Detour::NoScript => {}
        }
        None
    }

    pub async fn command(self: &Rc<Self>, key: &Key, words: &[Bytes]) -> Result<Value, StoreError> {
        let mut asked: Option<Rc<Node>> = None;
        for detours in 1..=MAX_DETOURS {
            let ready = || match asked.clone().map(Ok).or_else(|| self.owner(key))? {
                Ok(node) => Some(node.link()?.map(|link| (node, link))),
                Err(fault) => Some(Err(fault)),
            };
            let (node, link) = self.wait_for(ready).await?;
            let reply = link.send(Command::from_words(words).ok_or(StoreError::ErrorReply)?);
            let reply =
                if asked.is_some() { join(link.send(Command::new("ASKING")), reply).await.1 } else { reply.await };
            let Err(failure) = reply else { return reply.map_err(|failure| failure.fault()) };
            match failure.detour(&node.address) {
                Some(detour) if self.is_cluster() && detour != Detour::NoScript => asked = self.follow(&detour),
                _ => return Err(failure.fault()),
            }
            tokio::time::sleep(pause_before(detours)).await;
        }
        Err(StoreError::ErrorReply)
    }

    /// `None` until the first attempt to get a map has ended.
    fn owner(&self, key: &Key) -> Option<Result<Rc<Node>, StoreError>> {
        match &*self.routes.borrow() {
            Routes::Unknown => self.unmapped.get().map(Err),
            routes => Some(routes.node(routes.partition(key)).cloned().ok_or(StoreError::Unreachable)),
        }
    }

    /// Tries `ready` now, and after each change of the routes or of a breaker.
    pub async fn wait_for<T>(&self, ready: impl Fn() -> Option<T>) -> T {
        loop {
            match ready() {
                Some(value) => return value,
                None => self.core.changed.notified().await,
            }
        }
    }

    pub fn is_settled(&self) -> bool {
        let has_tried_map = self.has_map() || self.unmapped.get().is_some();
        has_tried_map && self.nodes.borrow().values().all(|node| node.link().is_some())
    }

    pub fn has_map(&self) -> bool {
        !matches!(*self.routes.borrow(), Routes::Unknown)
    }

    pub fn is_cluster(&self) -> bool {
        matches!(*self.routes.borrow(), Routes::Cluster(_))
    }

    pub fn sick_nodes(&self) -> Vec<Address> {
        self.nodes.borrow().values().filter(|node| node.is_sick()).map(|node| node.address.clone()).collect()
    }

    pub fn adopt(self: &Rc<Self>, map: &Map) {
        let now = Instant::now();
        let routes = match map {
            Map::Plain(address) => Routes::Plain(self.node(address)),
            Map::Proxy(address) => Routes::Proxy(self.node(address)),
            Map::Cluster(ranges) => {
                let mut owners = vec![None; SLOTS];
                for range in ranges {
                    owners.get_mut(range.slots.clone()).unwrap_or_default().fill(Some(self.node(&range.primary)));
                }
                Routes::Cluster(owners)
            }
        };
        let is_same_kind = discriminant(&routes) == discriminant(&self.routes.replace(routes));
        let mut unsent = self.early.borrow_mut().take_all();
        let grace = if is_same_kind && self.is_cluster() { UNMAPPED_NODE_LIFE } else { Duration::ZERO };
        self.nodes.borrow_mut().retain(|_, node| {
            let stays = node.named.get() >= now || now.duration_since(node.named.get()) < grace;
            if !stays {
                node.retire();
            }
            if !stays || !is_same_kind {
                unsent.extend(node.queue.borrow_mut().take_all());
            }
            stays
        });
        unsent.into_iter().for_each(|job| self.submit(job));
        self.core.changed.notify_waiters();
    }

    pub fn fail_unmapped(&self, fault: StoreError) {
        self.unmapped.set(Some(fault));
        let early = self.early.borrow_mut().take_all();
        early.into_iter().for_each(|job| self.submit(job));
        self.core.changed.notify_waiters();
    }

    fn node(self: &Rc<Self>, address: &Address) -> Rc<Node> {
        let mut nodes = self.nodes.borrow_mut();
        let node = nodes.entry(address.clone()).or_insert_with(|| Node::start(address.clone(), self));
        node.named.set(Instant::now());
        node.clone()
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        self.core.stopped.cancel();
    }
}

fn pause_before(detours: u8) -> Duration {
    Duration::from_millis(2) * detours.saturating_sub(PROMPT_DETOURS).into()
}
