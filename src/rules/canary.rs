//! Who a rule is enforced for.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::Arc;

use siphasher::sip::SipHasher24;

use super::Entry;

/// Every tenant has one of this many places; a canary takes the first so many.
const PLACES: u64 = 1_000_000;

#[derive(Clone, Debug)]
pub(super) enum Gate {
    Enforced,
    Shadow,
    Canary(Arc<Canary>),
}

#[derive(Clone, Debug)]
pub(super) struct Canary {
    pub percent: f64,
    pub tenants: BTreeSet<Vec<u8>>,
    /// How many entries stand in for a missing tenant.
    pub depth: usize,
}

impl Canary {
    /// Widens this to everyone whom `other` chooses.
    pub fn include(&mut self, other: &Canary) {
        self.percent = self.percent.max(other.percent);
        self.tenants.extend(other.tenants.iter().cloned());
    }
}

/// One descriptor's standing with the canaries of a domain. Costs nothing until one is met.
pub(super) struct Caller<'a> {
    domain: &'a str,
    tenant_key: &'a str,
    entries: &'a [Entry<'a>],
    request_tenant: Option<&'a [u8]>,
    tenant_place: OnceCell<u64>,
}

impl<'a> Caller<'a> {
    pub fn new(domain: &'a super::Domain, entries: &'a [Entry<'a>], request_tenant: Option<&'a [u8]>) -> Self {
        let (domain, tenant_key) = (&domain.name, &domain.tenant_key);
        Caller { domain, tenant_key, entries, request_tenant, tenant_place: OnceCell::new() }
    }

    #[inline]
    pub fn is_held_to(&self, gate: &Gate) -> bool {
        match gate {
            Gate::Enforced => true,
            Gate::Shadow => false,
            Gate::Canary(canary) => self.is_chosen_by(canary),
        }
    }

    pub fn is_chosen_by(&self, canary: &Canary) -> bool {
        let own_tenant = self.entries.iter().find(|entry| entry.key == self.tenant_key.as_bytes());
        let place = match own_tenant.map(|entry| entry.value).or(self.request_tenant) {
            Some(tenant) if canary.tenants.contains(tenant) => return true,
            Some(tenant) => *self.tenant_place.get_or_init(|| self.place([tenant])),
            None => self.place(self.entries.iter().take(canary.depth).map(|entry| entry.value)),
        };
        place < (canary.percent * (PLACES / 100) as f64).round() as u64
    }

    /// Replicas of different releases must agree on this, so neither the key nor the input may ever change.
    fn place(&self, values: impl IntoIterator<Item = &'a [u8]>) -> u64 {
        let mut hasher = SipHasher24::new_with_key(b"tidegate canary.");
        for part in [self.domain.as_bytes()].into_iter().chain(values) {
            hasher.write(&(part.len() as u64).to_le_bytes());
            hasher.write(part);
        }
        hasher.finish() % PLACES
    }
}
