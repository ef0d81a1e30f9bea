//! What a descriptor's hits mean: a charge, a probe, a refund, a usage report or a freed slot.

use super::Descriptor;
use crate::bucket::{Algorithm, MAX_TOKENS, Taking};
use crate::rules::{Matches, Rule};

/// What a descriptor asks of the limits that it reaches.
#[derive(Clone, Copy)]
pub enum Intent {
    /// 0 hits is a probe.
    Spend(u64),
    Refund(u64),
    /// Probes the `charge: after` limits, and is one hit on the others.
    Admit,
    /// Goes to the `charge: after` limits alone, as does its refund.
    Report(u64),
    RefundReport(u64),
    FreeSlot,
    Nothing,
}

impl Intent {
    /// The intents towards enforced and towards trial limits. A trial limit has no say in the first, so that adding
    /// one changes nothing that is enforced.
    pub fn of(descriptor: &Descriptor<'_>, request_hits: u32, matches: &Matches<'_>) -> (Intent, Intent) {
        let given = descriptor.hits.or((request_hits > 0).then_some(request_hits.into()));
        let enforced = Intent::among(matches.enforced.iter(), descriptor.refund, given, matches.names_slot);
        if matches.shadow.is_empty() {
            return (enforced, enforced);
        }
        (
            enforced,
            Intent::among(matches.enforced.iter().chain(&matches.shadow), descriptor.refund, given, matches.names_slot),
        )
    }

    fn among<'a>(
        mut reached: impl Iterator<Item = &'a &'a Rule> + Clone,
        refund: bool,
        given: Option<u64>,
        names_slot: bool,
    ) -> Intent {
        let after = reached.clone().any(|rule| rule.limit.allows_debt());
        match (refund, given.unwrap_or(1)) {
            (true, _) if names_slot => Intent::FreeSlot,
            (true, hits) if after => Intent::RefundReport(hits),
            (true, _) if reached.any(|rule| rule.limit.algorithm() == Algorithm::Concurrent) => Intent::Nothing,
            (true, hits) => Intent::Refund(hits),
            (false, _) if after => given.filter(|&hits| hits > 0).map_or(Intent::Admit, Intent::Report),
            (false, hits) => Intent::Spend(hits),
        }
    }

    /// What `rule` needs and takes, at `cost` a hit; `None` if it is left alone.
    pub fn terms(self, rule: &Rule, cost: u64) -> Option<(i64, i64, Taking)> {
        let tokens = |hits: u64| hits.saturating_mul(cost).min(MAX_TOKENS as u64) as i64;
        Some(match (self, rule.limit.allows_debt()) {
            (Intent::Spend(0), _) | (Intent::Admit, true) => (1, 0, Taking::IfAdmitted),
            (Intent::Spend(hits), _) => (tokens(hits), tokens(hits), Taking::IfAdmitted),
            (Intent::Admit, false) => (tokens(1), tokens(1), Taking::IfAdmitted),
            (Intent::Report(hits), true) => (0, tokens(hits), Taking::Always),
            (Intent::Refund(hits), _) | (Intent::RefundReport(hits), true) => (0, -tokens(hits), Taking::Always),
            (Intent::FreeSlot, _) if rule.limit.algorithm() == Algorithm::Concurrent => (0, -1, Taking::Always),
            _ => return None,
        })
    }
}
