//! What replicas tell each other through Redis: heartbeats, the kill switch and the hottest buckets.

mod activity;
mod board;
mod census;
mod heartbeat;
mod link;
mod replica;
mod switch;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use activity::{Activity, BucketActivity, Counts, MAX_ROWS, RuleActivity, STEP, STEPS};
pub use link::{FleetActivity, Link, Members, Spread};
pub use replica::ReplicaReport;
pub use switch::Position;

use self::activity::Recorder;
use self::census::Census;
use self::switch::SwitchCopy;
use crate::limiter::{Engine, Observer};
use crate::rules::Domain;

/// The period of heartbeats.
const PERIOD: Duration = Duration::from_secs(1);
/// How much of a reload error a heartbeat carries.
const MAX_ERROR_CHARS: usize = 300;

/// Cheap to clone, `Send` and `Sync`.
#[derive(Clone)]
pub struct Fleet(Arc<Shared>);

struct Shared {
    engine: Arc<Engine>,
    id: String,
    started: Instant,
    domains: Mutex<HashMap<String, DomainState>>,
    recorder: Recorder,
    /// Set on joining, and cancelled once the heartbeats are withdrawn.
    left: OnceLock<CancellationToken>,
    leaving: CancellationToken,
}

#[derive(Default)]
struct DomainState {
    switch: SwitchCopy,
    replicas: Census,
    regions: Census,
    newest_version: u64,
    /// The digest of our rules, and since when we have had them.
    rules: Option<(String, Instant)>,
    /// The last request for our activity that we met.
    answered: Option<bytes::Bytes>,
}

impl Fleet {
    pub fn new(engine: Arc<Engine>) -> Fleet {
        Fleet(Arc::new(Shared {
            engine,
            id: replica::new_id(),
            started: Instant::now(),
            domains: Mutex::default(),
            recorder: Recorder::default(),
            left: OnceLock::new(),
            leaving: CancellationToken::new(),
        }))
    }

    /// One core's observers. Call it on that core.
    pub fn observers(&self) -> Vec<Box<dyn Observer>> {
        vec![self.0.recorder.observer()]
    }

    /// Runs the heartbeats in the background, and resolves once the first has succeeded or failed, so that a kill
    /// switch is known before the first call. Call it once, inside the control thread's local runtime.
    pub async fn join(&self) {
        let left = self.0.left.get_or_init(CancellationToken::new).clone();
        heartbeat::start(self.clone(), left.drop_guard()).await;
    }

    /// Withdraws this replica's heartbeats, within a second.
    pub async fn leave(&self) {
        self.0.leaving.cancel();
        if let Some(left) = self.0.left.get() {
            // If Redis is too slow, the heartbeats expire by themselves.
            let _ = tokio::time::timeout(PERIOD, left.cancelled()).await;
        }
    }

    /// The highest rule version of a domain that any replica reports.
    pub fn newest_version(&self, domain: &str) -> u64 {
        let own = self.0.engine.rules().current().domain(domain.as_bytes()).map_or(0, |domain| domain.version);
        self.0.domains.lock().get(domain).map_or(own, |state| state.newest_version.max(own))
    }

    /// This replica's name, unless the process only looks on and has not joined.
    pub fn id(&self) -> Option<&str> {
        self.0.left.get().map(|_| self.0.id.as_str())
    }

    /// A domain's kill switch as this replica knows it, and the time since it was turned.
    pub fn switch(&self, domain: &str) -> (Position, Option<Duration>) {
        self.with_state(domain, |state| (state.switch.position(), state.switch.age(Instant::now())))
    }

    fn with_state<T>(&self, domain: &str, act: impl FnOnce(&mut DomainState) -> T) -> T {
        act(self.0.domains.lock().entry(domain.to_owned()).or_default())
    }

    /// Changes our copy of a kill switch, and tells the limiter if it has moved.
    fn with_switch<T>(&self, domain: &str, act: impl FnOnce(&mut SwitchCopy) -> T) -> T {
        let mut domains = self.0.domains.lock();
        let switch = &mut domains.entry(domain.to_owned()).or_default().switch;
        let before = switch.position();
        let result = act(switch);
        if switch.position() != before {
            tracing::warn!(domain, position = switch.position().name(), "the kill switch has been turned");
            let modes =
                domains.iter().filter_map(|(name, state)| Some((name.clone(), state.switch.position().mode()?)));
            self.0.engine.controls().set_switches(modes.collect());
        }
        result
    }

    fn report(&self, domain: &Domain) -> ReplicaReport {
        let engine = &self.0.engine;
        let (switch, rules_age) = self.with_state(&domain.name, |state| {
            state.rules.take_if(|(digest, _)| *digest != domain.digest);
            let (_, since) = state.rules.get_or_insert_with(|| (domain.digest.clone(), Instant::now()));
            (state.switch.position(), since.elapsed())
        });
        let mode = engine.mode(domain, switch.mode());
        ReplicaReport {
            id: self.0.id.clone(),
            release: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: self.0.started.elapsed().as_secs(),
            version: domain.version,
            digest: domain.digest.clone(),
            rules_age_ms: rules_age.as_millis() as u64,
            mode,
            switch,
            open_breakers: engine
                .stores()
                .redis()
                .iter()
                .flat_map(|redis| redis.nodes())
                .filter(|node| node.breaker_open)
                .count(),
            reload_error: engine.rules().report().error.map(|error| shortened(&error, MAX_ERROR_CHARS).into_owned()),
            lagging: false,
        }
    }
}

fn shortened(text: &str, max_chars: usize) -> std::borrow::Cow<'_, str> {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}
