//! Finds out for which domains the store holds counters of the Go service, by a paced scan of its keys.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::StreamExt;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::rules::{Domain, LiveRules};
use crate::store::{CommandError, GoCounters};

/// A step takes the store under a millisecond, so a scan takes a few percent of its time.
const STEP_PAUSE: Duration = Duration::from_millis(20);
const RESCAN_PAUSE: Duration = Duration::from_secs(3600);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

/// The domains in which a call has reached a bucket that could be imported.
pub struct Domains {
    rules: LiveRules,
    /// By domain, how the keys of its counters begin. That is `None` once it is known to have none.
    prefixes: ArcSwap<HashMap<String, Option<String>>>,
    added: Notify,
    has_scanner: AtomicBool,
}

impl Domains {
    pub fn new(rules: LiveRules) -> Domains {
        Domains { rules, prefixes: ArcSwap::default(), added: Notify::new(), has_scanner: AtomicBool::new(false) }
    }

    /// It is `None` for a domain that has not been added.
    pub fn may_have_counters(&self, domain: &str) -> Option<bool> {
        self.prefixes.load().get(domain).map(Option::is_some)
    }

    /// Returns `true` to the one caller that must run [`Domains::keep_scanning`].
    pub fn add(&self, domain: &Domain) -> bool {
        let rules = self.rules.current();
        self.prefixes.rcu(|known| {
            let mut known = HashMap::clone(known);
            known.retain(|name, _| rules.domain(name.as_bytes()).is_some());
            known.entry(domain.name.clone()).or_insert_with(|| Some(domain.go_key_prefix().to_owned()));
            known
        });
        self.added.notify_one();
        !self.has_scanner.swap(true, Relaxed)
    }

    pub fn end_as_forbidden(&self, domain: &str) {
        if self.may_have_counters(domain) == Some(true) {
            self.end([domain]);
            tracing::warn!(domain, "the store's ACL hides envoyproxy/ratelimit's counters, so none is carried over");
        }
    }

    /// Scans whenever a domain is added, and again each hour for as long as some domain has counters.
    pub async fn keep_scanning(&self, counters: &dyn GoCounters) {
        let mut pause = Duration::ZERO;
        loop {
            let _ = timeout(pause, self.added.notified()).await;
            pause = match self.scan(counters).await {
                Ok(()) | Err(CommandError::Forbidden) => RESCAN_PAUSE,
                Err(CommandError::Failed(_)) => RETRY_PAUSE,
            };
        }
    }

    /// Ends the imports of each domain that has no counter. It stops early once every domain has been seen to have one.
    async fn scan(&self, counters: &dyn GoCounters) -> Result<(), CommandError> {
        let known = self.prefixes.load_full();
        let mut unseen: HashMap<&[u8], &str> =
            known.iter().filter_map(|(domain, prefix)| Some((prefix.as_ref()?.as_bytes(), domain.as_str()))).collect();
        let mut steps = counters.scan();
        while !unseen.is_empty()
            && let Some(keys) = steps.next().await
        {
            for key in keys? {
                // A prefix ends with `_`, which may also occur inside it.
                for domain in memchr::memchr_iter(b'_', &key).filter_map(|end| unseen.remove(&key[..=end])) {
                    tracing::info!(domain, "found counters of envoyproxy/ratelimit: long windows start from them");
                }
            }
            sleep(STEP_PAUSE).await;
        }
        self.end(unseen.values().copied());
        Ok(())
    }

    fn end<'a>(&self, domains: impl IntoIterator<Item = &'a str> + Clone) {
        self.prefixes.rcu(|known| {
            let mut known = HashMap::clone(known);
            known.extend(domains.clone().into_iter().map(|domain| (domain.to_owned(), None)));
            known
        });
    }
}
