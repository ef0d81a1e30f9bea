//! Watches the rule files on a thread of its own, and publishes a new rule set when they change.

use std::hash::BuildHasher;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};

use super::files::{Location, Snapshot};
use crate::rules::format::{FileContent, Manifests};
use crate::rules::{Capabilities, LiveRules, LoadError, Origin, RuleSet, RuleSettings};

/// Polling finds the changes that raise no event: a repointed link, a replaced folder, a network file system.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Files are read once they have not changed for this long.
const DEBOUNCE: Duration = Duration::from_millis(150);

impl LiveRules {
    /// Loads the rule files, and watches them until the last clone is dropped.
    pub fn watch(settings: &RuleSettings, capabilities: Capabilities) -> Result<LiveRules, LoadError> {
        let location = Location::new(settings);
        let snapshot = location.snapshot();
        let files = location.read()?;
        let live = LiveRules::pending(settings);
        live.publish(RuleSet::from_files(&files, settings, capabilities, Manifests::Refuse)?);
        let (origin, content_hash) = (Origin::whole(&location.path), Some(hash(&files)));
        let watcher = FileWatcher {
            live: live.clone(),
            settings: settings.clone(),
            capabilities,
            location,
            snapshot,
            content_hash,
        };
        thread::Builder::new().name("rules".into()).spawn(move || watcher.run()).map_err(|error| {
            LoadError::one(origin, format!("cannot be watched: {error}"), "raise the limit on threads")
        })?;
        Ok(live)
    }
}

/// The state of the watching thread.
struct FileWatcher {
    live: LiveRules,
    settings: RuleSettings,
    capabilities: Capabilities,
    location: Location,
    /// The files' metadata when they were last read.
    snapshot: Snapshot,
    /// The hash of the files last read, whether or not they loaded.
    content_hash: Option<u64>,
}

impl FileWatcher {
    fn run(mut self) {
        let (wake, woken) = mpsc::sync_channel(1);
        let mut subscription = self.subscribe(wake.clone());
        loop {
            let by_event = woken.recv_timeout(POLL_INTERVAL).is_ok();
            if self.live.is_last_handle() {
                return;
            }
            self.live.free_retired();
            let snapshot = self.location.snapshot();
            // The pause also keeps a busy file in the same folder from spinning this loop.
            if by_event || snapshot != self.snapshot {
                thread::sleep(DEBOUNCE);
            }
            if snapshot == self.snapshot || snapshot != self.location.snapshot() {
                continue;
            }
            let files = self.location.read();
            if snapshot == self.location.snapshot() {
                self.snapshot = snapshot;
                self.reload(files);
                // The folder may have been replaced, which ends its watch.
                drop(subscription);
                subscription = self.subscribe(wake.clone());
            }
        }
    }

    /// Events only make a reload happen sooner, so failing to subscribe is not an error.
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

    fn reload(&mut self, files: Result<Vec<FileContent>, LoadError>) {
        let content_hash = files.as_deref().ok().map(hash);
        if content_hash.is_some() && content_hash == self.content_hash {
            return;
        }
        self.content_hash = content_hash;
        match files.and_then(|files| RuleSet::from_files(&files, &self.settings, self.capabilities, Manifests::Refuse))
        {
            Ok(rules) => self.live.publish(rules),
            Err(error) => {
                let error = error.to_string();
                tracing::error!(error, "the rule files do not load, so the last good rules stay");
                self.live.report_failure(error);
            }
        }
    }
}

fn hash(files: &[FileContent]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(files)
}
