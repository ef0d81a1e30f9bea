//! Keeps the rules in step with their files.

use std::hash::BuildHasher;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, SystemTime};

use arc_swap::{ArcSwap, Guard};
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

use super::files::{Location, Source, Stamp};
use super::format::Manifests;
use super::set::no_files;
use super::{Capabilities, LoadError, Origin, RuleSet, RuleSettings};

/// Catches what gives no event: a repointed link, a replaced folder, a network file system.
const POLL: Duration = Duration::from_millis(250);
/// Files are read once they have been left alone for this long.
const SETTLE: Duration = Duration::from_millis(150);
const MAX_LOGGED_WARNINGS: usize = 20;

/// The rules in force, reloaded by a thread of its own. Cheap to clone, `Send` and `Sync`.
#[derive(Clone)]
pub struct LiveRules {
    shared: Arc<Shared>,
}

struct Shared {
    current: ArcSwap<RuleSet>,
    report: Mutex<ReloadReport>,
}

#[derive(Clone, Debug, Default)]
pub struct ReloadReport {
    /// The first load included.
    pub successes: u64,
    pub failures: u64,
    pub loaded_at: Option<SystemTime>,
    /// Set while the files on disk do not load.
    pub error: Option<String>,
}

impl LiveRules {
    /// Loads the rules, and watches their files until the last clone is dropped.
    pub fn watch(settings: &RuleSettings, capabilities: Capabilities) -> Result<LiveRules, LoadError> {
        let location = settings.location();
        let stamp = location.stamp();
        let sources = location.read()?;
        if sources.is_empty() {
            return Err(no_files(&location));
        }
        let rules = RuleSet::build(&sources, settings, capabilities, Manifests::Refuse)?;
        log_loaded(&rules);
        let live = LiveRules::fixed(rules);
        let origin = Origin::whole(&location.path);
        let reloader = Reloader {
            shared: Arc::downgrade(&live.shared),
            settings: settings.clone(),
            capabilities,
            location,
            stamp,
            content: Some(fingerprint(&sources)),
            retired: Vec::new(),
        };
        thread::Builder::new().name("rules".into()).spawn(move || reloader.run()).map_err(|error| {
            LoadError::one(origin, format!("cannot be watched: {error}"), "raise the limit on threads")
        })?;
        Ok(live)
    }

    /// Rules that never change.
    pub fn fixed(rules: RuleSet) -> LiveRules {
        let report = ReloadReport { successes: 1, loaded_at: Some(SystemTime::now()), ..ReloadReport::default() };
        LiveRules { shared: Arc::new(Shared { current: ArcSwap::from_pointee(rules), report: Mutex::new(report) }) }
    }

    #[inline]
    pub fn current(&self) -> Guard<Arc<RuleSet>> {
        self.shared.current.load()
    }

    pub fn report(&self) -> ReloadReport {
        self.shared.report.lock().clone()
    }
}

struct Reloader {
    shared: Weak<Shared>,
    settings: RuleSettings,
    capabilities: Capabilities,
    location: Location,
    stamp: Stamp,
    /// Of the files last read, whether or not they loaded.
    content: Option<u64>,
    /// Replaced rules that requests still hold. Freeing a large set takes long, and is done here.
    retired: Vec<Arc<RuleSet>>,
}

impl Reloader {
    fn run(mut self) {
        let (wake, woken): (SyncSender<()>, Receiver<()>) = mpsc::sync_channel(1);
        let mut watcher = self.subscribe(wake.clone());
        loop {
            let by_event = woken.recv_timeout(POLL).is_ok();
            let Some(shared) = self.shared.upgrade() else { return };
            self.retired.retain(|rules| Arc::strong_count(rules) > 1);
            let stamp = self.location.stamp();
            // The pause also keeps a busy neighbour of the files from spinning this loop.
            if by_event || stamp != self.stamp {
                thread::sleep(SETTLE);
            }
            if stamp == self.stamp || stamp != self.location.stamp() {
                continue;
            }
            let sources = self.location.read();
            if stamp == self.location.stamp() {
                self.stamp = stamp;
                self.apply(sources, &shared);
                // A watch dies with its folder.
                drop(watcher);
                watcher = self.subscribe(wake.clone());
            }
        }
    }

    /// Events only make a reload sooner, so a watch that cannot be had is no fault.
    fn subscribe(&self, wake: SyncSender<()>) -> Option<RecommendedWatcher> {
        let path = self.location.path.canonicalize().ok()?;
        let folder = if path.is_dir() { &path } else { path.parent()? };
        let on_event = move |_| {
            let _ = wake.try_send(());
        };
        let config = notify::Config::default().with_event_kinds(EventKindMask::CORE);
        let mut watcher = RecommendedWatcher::new(on_event, config).ok()?;
        watcher.watch(folder, RecursiveMode::NonRecursive).ok()?;
        Some(watcher)
    }

    fn apply(&mut self, sources: Result<Vec<Source>, LoadError>, shared: &Shared) {
        let content = sources.as_deref().ok().map(fingerprint);
        if content.is_some() && content == self.content {
            return;
        }
        self.content = content;
        let loaded = sources.and_then(|sources| match sources.is_empty() {
            true => Err(no_files(&self.location)),
            false => RuleSet::build(&sources, &self.settings, self.capabilities, Manifests::Refuse),
        });
        match loaded {
            Ok(rules) => {
                log_lowered_versions(&shared.current.load(), &rules);
                log_loaded(&rules);
                self.retired.push(shared.current.swap(Arc::new(rules)));
                let mut report = shared.report.lock();
                report.successes += 1;
                (report.loaded_at, report.error) = (Some(SystemTime::now()), None);
            }
            Err(error) => {
                let error = error.to_string();
                tracing::error!(error, "the rule files do not load, so the last good rules stay");
                let mut report = shared.report.lock();
                report.failures += 1;
                report.error = Some(error);
            }
        }
    }
}

fn fingerprint(sources: &[Source]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(sources)
}

fn log_loaded(rules: &RuleSet) {
    for domain in rules.domains() {
        let (version, digest, limits) = (domain.version, &domain.digest, domain.rules().count());
        tracing::info!(domain = domain.name, version, digest, limits, "rules loaded");
    }
    for warning in rules.warnings().iter().take(MAX_LOGGED_WARNINGS) {
        tracing::warn!(hint = warning.hint, "{}: {}", warning.origin, warning.message);
    }
}

fn log_lowered_versions(old: &RuleSet, new: &RuleSet) {
    for domain in new.domains() {
        if let Some(before) = old.domain(domain.name.as_bytes()).filter(|before| before.version > domain.version) {
            tracing::warn!(
                domain = domain.name,
                from = before.version,
                to = domain.version,
                "the rule version went back"
            );
        }
    }
}
