//! What the limiters of one replica share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::empties::AllEmpties;
use super::lease::{LeaseStats, LeaseTier, Leases};
use super::{Controls, LimiterSettings};
use crate::rules::{Domain, LiveRules, Mode};
use crate::store::Stores;

pub struct Engine {
    pub(super) settings: LimiterSettings,
    rules: LiveRules,
    controls: Controls,
    stores: Stores,
    pub(super) empties: AllEmpties,
    pub(super) fallback_took_slots: AtomicBool,
    replica_leases: Leases,
    region_leases: Leases,
}

impl Engine {
    pub fn new(settings: LimiterSettings, rules: LiveRules, stores: Stores) -> Arc<Engine> {
        Arc::new(Engine {
            settings,
            rules,
            controls: Controls::default(),
            stores,
            empties: AllEmpties::default(),
            fallback_took_slots: AtomicBool::new(false),
            replica_leases: Leases::new(LeaseTier::Replica),
            region_leases: Leases::new(LeaseTier::Region),
        })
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
        self.leases(tier).stats()
    }

    pub(super) fn leases(&self, tier: LeaseTier) -> &Leases {
        match tier {
            LeaseTier::Replica => &self.replica_leases,
            LeaseTier::Region => &self.region_leases,
        }
    }
}
