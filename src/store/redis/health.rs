//! What all cores have seen of each node, for the log and for reports. The request path only adds to counters here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::failure::Failure;

/// Trouble that goes on is logged this often at most.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
const INSPECTION_INTERVAL: Duration = Duration::from_secs(2);

/// One node's health and load, summed over the cores.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct NodeReport {
    /// Never holds credentials.
    pub address: String,
    pub breaker_open: bool,
    pub last_error: Option<String>,
    pub scripts: u64,
    pub decisions: u64,
    pub queued: u64,
    pub damaged_keys: u64,
    pub evicting_policy: bool,
    /// Since this process first asked.
    pub evicted_keys: u64,
}

/// The nodes that some core is using.
#[derive(Default)]
pub struct Registry {
    nodes: Mutex<BTreeMap<String, Weak<Health>>>,
    stale_map_log: Mutex<Throttle>,
}

impl Registry {
    pub fn health(&self, address: String) -> Arc<Health> {
        let mut nodes = self.nodes.lock();
        nodes.retain(|_, health| health.strong_count() > 0);
        nodes.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| {
            let health = Arc::new(Health { address: address.clone(), ..Health::default() });
            nodes.insert(address, Arc::downgrade(&health));
            health
        })
    }

    pub fn note_stale_map(&self, failure: &Failure) {
        if self.stale_map_log.lock().passes(LOG_INTERVAL) {
            warn!(error = %failure, "no sentinel or cluster node says where the primaries are: using the last known");
        }
    }

    pub fn reports(&self) -> Vec<NodeReport> {
        self.nodes.lock().values().filter_map(Weak::upgrade).map(|health| health.report()).collect()
    }
}

#[derive(Default)]
pub struct Health {
    address: String,
    scripts: AtomicU64,
    decisions: AtomicU64,
    queued: AtomicU64,
    damaged_keys: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The cores whose breaker is open.
    outages: usize,
    last_error: Option<String>,
    evicting_policy: bool,
    evicted_keys: u64,
    /// The node's own count at the last reading.
    lifetime_evictions: Option<u64>,
    has_connected: bool,
    inspection: Throttle,
    error_log: Throttle,
    damage_log: Throttle,
    eviction_log: Throttle,
}

#[derive(Default)]
struct Throttle(Option<Instant>);

impl Throttle {
    fn passes(&mut self, interval: Duration) -> bool {
        let passes = self.0.is_none_or(|last| last.elapsed() >= interval);
        if passes {
            self.0 = Some(Instant::now());
        }
        passes
    }
}

impl Health {
    pub fn count_flight(&self, scripts: usize, decisions: usize) {
        self.scripts.fetch_add(scripts as u64, Relaxed);
        self.decisions.fetch_add(decisions as u64, Relaxed);
    }

    /// One core's queue went from one length to another.
    pub fn count_queued(&self, from: usize, to: usize) {
        self.queued.fetch_add((to as u64).wrapping_sub(from as u64), Relaxed);
    }

    pub fn count_damaged(&self, keys: u64) {
        let total = self.damaged_keys.fetch_add(keys, Relaxed) + keys;
        if self.state.lock().damage_log.passes(LOG_INTERVAL) {
            warn!(node = self.address, total, "keys in Redis held something other than a bucket, and were replaced");
        }
    }

    /// An error that concerns some commands, and leaves the breaker as it is.
    pub fn note_error(&self, failure: &Failure) {
        let mut state = self.state.lock();
        state.last_error = Some(failure.to_string());
        if state.error_log.passes(LOG_INTERVAL) {
            warn!(node = self.address, error = %failure, "Redis answered with an error");
        }
    }

    pub fn note_connected(&self, found: &str) {
        if !std::mem::replace(&mut self.state.lock().has_connected, true) {
            info!(node = self.address, found, "connected to Redis");
        }
    }

    /// Whether the calling core should read `INFO` now, for all of them.
    pub fn claim_inspection(&self) -> bool {
        self.state.lock().inspection.passes(INSPECTION_INTERVAL)
    }

    /// A policy evicts nothing without a `maxmemory`.
    pub fn note_eviction_policy(&self, policy: &str, has_maxmemory: bool) {
        let evicts = policy != "noeviction" && has_maxmemory;
        if !std::mem::replace(&mut self.state.lock().evicting_policy, evicts) && evicts {
            warn!(
                node = self.address,
                policy, "Redis may evict buckets, which resets them: set maxmemory-policy noeviction"
            );
        }
    }

    pub fn note_evicted_keys(&self, total: u64) {
        let mut state = self.state.lock();
        // A count that has fallen is a restarted server's.
        let new =
            state.lifetime_evictions.replace(total).map_or(0, |before| total.checked_sub(before).unwrap_or(total));
        state.evicted_keys += new;
        if new > 0 && state.eviction_log.passes(LOG_INTERVAL) {
            warn!(node = self.address, total, "Redis is evicting keys, so limits may be reset early");
        }
    }

    fn report(&self) -> NodeReport {
        let state = self.state.lock();
        NodeReport {
            address: self.address.clone(),
            breaker_open: state.outages > 0,
            last_error: state.last_error.clone(),
            scripts: self.scripts.load(Relaxed),
            decisions: self.decisions.load(Relaxed),
            queued: self.queued.load(Relaxed),
            damaged_keys: self.damaged_keys.load(Relaxed),
            evicting_policy: state.evicting_policy,
            evicted_keys: state.evicted_keys,
        }
    }
}

/// One core's open breaker. The log hears of the first core to open and the last to close.
pub struct Outage {
    health: Arc<Health>,
    /// Otherwise it ends because the node is no longer used.
    has_recovered: bool,
}

impl Outage {
    pub fn begin(health: Arc<Health>, failure: &Failure) -> Outage {
        let mut state = health.state.lock();
        state.outages += 1;
        state.last_error = Some(failure.to_string());
        if state.outages == 1 {
            warn!(node = health.address, error = %failure, "Redis is unavailable: answering by on_failure");
        }
        drop(state);
        Outage { health, has_recovered: false }
    }

    /// The cause may change, as when a server that was down comes back with another password.
    pub fn update(&self, failure: &Failure) {
        let (mut state, error) = (self.health.state.lock(), failure.to_string());
        if state.last_error.as_ref() != Some(&error) && matches!(failure, Failure::Reply(_)) {
            warn!(node = self.health.address, error, "Redis is still unavailable");
        }
        state.last_error = Some(error);
    }

    pub fn recover(mut self) {
        self.has_recovered = true;
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        let mut state = self.health.state.lock();
        state.outages -= 1;
        if state.outages == 0 && self.has_recovered {
            info!(node = self.health.address, "Redis is available again");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evictions_are_counted_from_the_first_reading_and_across_restarts() {
        let health = Health::default();
        let after = |total| {
            health.note_evicted_keys(total);
            health.report().evicted_keys
        };
        assert_eq!([100, 103, 0, 2, 1].map(after), [0, 3, 3, 5, 6]);
    }
}
