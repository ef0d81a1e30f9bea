//! Answers by `on_failure` policy for the charges whose store failed.

mod exhausted;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::RwLock;

pub use self::exhausted::ExhaustedCache;
use super::controls::Controls;
use super::plan::Route;
use super::result::ChargeResult;
use crate::bucket::{Admission, Charge, Decision, IdempotencyRecord, Key, Role, Taking};
use crate::rules::Policy;
use crate::store::{EmbeddedStore, StoreError};

/// Nobody knows when a store will be back, and a breaker closes within a second of that.
const UNAVAILABLE_WAIT: Duration = Duration::from_secs(1);

/// What the fallbacks of all threads share.
pub struct FallbackState {
    buckets: EmbeddedStore,
    /// Each thread writes only its own cache, and reads the others only while a store is failing.
    caches: RwLock<Vec<Arc<ExhaustedCache>>>,
    has_taken_slots: AtomicBool,
}

impl FallbackState {
    pub fn new(buckets: EmbeddedStore) -> FallbackState {
        FallbackState { buckets, caches: RwLock::default(), has_taken_slots: AtomicBool::new(false) }
    }

    pub fn cache_for_new_thread(&self) -> Arc<ExhaustedCache> {
        let cache = Arc::new(ExhaustedCache::new());
        self.caches.write().push(cache.clone());
        cache
    }
}

/// A charge that its store did not decide.
pub struct FailedCharge<'a> {
    pub charge: &'a Charge,
    pub route: Route,
    pub error: StoreError,
}

impl FailedCharge<'_> {
    /// Notes in a result that the policy gave it.
    pub fn mark(&self, result: ChargeResult) -> ChargeResult {
        ChargeResult { failure: Some((self.error, self.route.policy)), ..result }
    }
}

/// What a policy makes of a failed charge.
pub enum Prepared {
    Answer(ChargeResult),
    /// This charge on a fallback bucket decides.
    Bucket(Charge),
}

/// One thread's way to answer by policy.
pub struct Fallback {
    state: Arc<FallbackState>,
    controls: Arc<Controls>,
}

impl Fallback {
    pub fn new(state: Arc<FallbackState>, controls: Arc<Controls>) -> Fallback {
        Fallback { state, controls }
    }

    /// Applies the policy. If only the global store has failed, the fallback bucket is one that the region shares.
    pub fn prepare(&self, failed: &FailedCharge<'_>, domain: &str) -> Prepared {
        let FailedCharge { charge, route, error } = *failed;
        let by_region = error == StoreError::GlobalUnreachable;
        let sharers = match route.policy {
            Policy::Allow => return Prepared::Answer(ChargeResult::passed()),
            Policy::Deny if charge.need == 0 => return Prepared::Answer(ChargeResult::passed()),
            Policy::Deny | Policy::Error => {
                return Prepared::Answer(ChargeResult { wait: Some(UNAVAILABLE_WAIT), ..ChargeResult::default() });
            }
            Policy::Local => 1,
            Policy::Share if by_region => self.controls.regions(domain),
            Policy::Share => self.controls.sharers(domain, route.global),
        };
        let caches = self.state.caches.read();
        if let Some(wait) = caches.iter().filter_map(|cache| cache.wait(charge)).max().filter(|_| charge.need > 0) {
            return Prepared::Answer(ChargeResult::empty(charge, wait, wait));
        }
        let mut bucket = charge.clone();
        if by_region {
            bucket.key = charge.key.with_suffix("#region");
        }
        if by_region || route.policy == Policy::Share {
            bucket.limit = charge.limit.share(sharers, charge.need);
        }
        Prepared::Bucket(bucket)
    }

    /// Returns one result for each failed charge. `admission` is what the request's other charges have said.
    ///
    /// It runs last and knows every other result, so nothing that it takes ever needs an undo.
    pub fn decide(
        &self,
        failed: &[FailedCharge<'_>],
        record: &Option<IdempotencyRecord>,
        domain: &str,
        mut admission: Admission,
    ) -> Vec<ChargeResult> {
        let (mut answers, mut charges) = (Vec::with_capacity(failed.len()), Vec::new());
        for failed in failed {
            match self.prepare(failed, domain) {
                Prepared::Answer(result) => {
                    admission.count(failed.charge.role, result.had_room);
                    answers.push(Some(result));
                }
                Prepared::Bucket(charge) => {
                    charges.push(charge);
                    answers.push(None);
                }
            }
        }

        let has_quota = charges.iter().any(|charge| charge.role == Role::Quota);
        let refused = admission.vetoed() || !(admission.admitted() || has_quota);
        for charge in &mut charges {
            if (refused || admission.stops(charge.role)) && charge.taking != Taking::Always {
                charge.take = 0;
            }
            if charge.role == Role::Quota && admission.has_quota_left() {
                charge.role = Role::Advisory;
            }
            if charge.slot != 0 {
                self.state.has_taken_slots.store(true, Relaxed);
            }
        }
        let local = Decision { charges, record: record.clone().filter(|_| !refused) };
        let mut results = ChargeResult::of_outcome(&local.charges, &self.state.buckets.apply(&local)).into_iter();
        let answers = answers.into_iter().filter_map(|answer| answer.or_else(|| results.next()));
        answers.zip(failed).map(|(result, failed)| failed.mark(result)).collect()
    }

    /// A slot that was taken during an outage may be released after it, and must not count in the next outage.
    pub fn release_slots(&self, charges: &[Charge]) {
        if self.state.has_taken_slots.load(Relaxed) {
            for release in charges.iter().filter(|charge| charge.slot != 0 && charge.take < 0) {
                self.state.buckets.apply(&Decision { charges: vec![release.clone()], record: None });
            }
        }
    }

    /// Refills a fallback bucket.
    pub fn forget(&self, key: &Key) {
        self.state.buckets.remove(key);
    }
}
