//! What the limiters of one replica share.

use std::sync::Arc;

use super::controls::Controls;
use super::fallback::FallbackState;
use super::lease::{LeaseStats, LeaseTables, LeaseTier};
use super::settings::LimiterSettings;
use crate::rules::{Domain, LiveRules, Mode};
use crate::store::Stores;

/// The state of a replica that all its threads share. Each thread has a [`Limiter`](super::Limiter) over it.
pub struct Engine {
    pub(super) settings: LimiterSettings,
    rules: LiveRules,
    stores: Stores,
    pub(super) controls: Arc<Controls>,
    pub(super) fallback: Arc<FallbackState>,
    pub(super) leases: LeaseTables,
}

impl Engine {
    pub fn new(settings: LimiterSettings, rules: LiveRules, stores: Stores) -> Arc<Engine> {
        Engine::seeded(settings, rules, stores, rand::random())
    }

    /// `seed` decides the jitter of lease renewals, so that a simulation can repeat itself.
    pub(super) fn seeded(settings: LimiterSettings, rules: LiveRules, stores: Stores, seed: u64) -> Arc<Engine> {
        let fallback = Arc::new(FallbackState::new(stores.local()));
        Arc::new(Engine { settings, rules, stores, controls: Arc::default(), fallback, leases: LeaseTables::new(seed) })
    }

    pub fn rules(&self) -> &LiveRules {
        &self.rules
    }

    pub fn controls(&self) -> &Controls {
        &self.controls
    }

    pub fn stores(&self) -> &Stores {
        &self.stores
    }

    /// A domain's mode, given its kill switch. The switch takes the file's place, and `--shadow` enforces nothing.
    pub fn mode(&self, domain: &Domain, switch: Option<Mode>) -> Mode {
        match switch.unwrap_or(domain.mode) {
            Mode::Enforce if self.settings.shadow => Mode::Shadow,
            mode => mode,
        }
    }

    pub fn lease_stats(&self, tier: LeaseTier) -> LeaseStats {
        self.leases.stats(tier)
    }
}
