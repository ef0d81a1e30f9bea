//! Describes the replicas and the domains that each serves.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use siphasher::sip::SipHasher13;

use super::replica::{ReplicaDetails, ReplicaHealth, ReplicaReport, ServedDomain};

/// The domains of one replica. Replicas with equal lists have the same id, so Redis holds each list once.
#[derive(Default)]
pub(super) struct DomainList {
    pub id: String,
    pub domains: BTreeMap<String, ServedDomain>,
}

impl DomainList {
    pub fn new(domains: BTreeMap<String, ServedDomain>) -> DomainList {
        let list = DomainList { id: String::new(), domains };
        DomainList { id: format!("{:016x}", SipHasher13::new().hash(list.encode().as_bytes())), ..list }
    }

    pub fn encode(&self) -> String {
        serde_json::json!(self.domains).to_string()
    }
}

/// One replica.
pub(super) struct Member {
    /// The name that it counts under: its own, or its region's in the global Redis.
    pub name: String,
    /// False if its heartbeats have stopped although it did not shut down.
    pub is_alive: bool,
    pub health: ReplicaHealth,
    pub details: ReplicaDetails,
    pub list: Arc<DomainList>,
}

/// Every replica that uses one Redis and key prefix, whichever domains it serves.
#[derive(Default)]
pub(super) struct Roster {
    pub members: Vec<Member>,
}

/// How many replicas or regions serve a domain, and the highest rule version among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tally {
    pub members: u32,
    pub newest_version: u64,
}

impl Roster {
    /// The distinct domain lists, by id.
    pub fn domain_lists(&self) -> HashMap<&str, Arc<DomainList>> {
        self.members.iter().map(|member| (member.list.id.as_str(), member.list.clone())).collect()
    }

    pub fn alive(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_alive)
    }

    /// The reports of the live replicas that serve `domain`.
    pub fn reports(&self, domain: &str) -> impl Iterator<Item = ReplicaReport> {
        self.alive().filter_map(move |member| {
            Some(ReplicaReport::new(member.health.clone(), member.list.domains.get(domain)?.clone()))
        })
    }

    /// The replicas that served `domain` until their heartbeats stopped.
    pub fn missing(&self, domain: &str) -> impl Iterator<Item = &ReplicaHealth> {
        let missing = self.members.iter().filter(|member| !member.is_alive);
        missing.filter(move |member| member.list.domains.contains_key(domain)).map(|member| &member.health)
    }

    /// For each domain, the live replicas that should serve it and do not.
    ///
    /// Several deployments may share a Redis, each with its own domains. So a replica lacks a domain only if one that
    /// serves it also serves all of this replica's.
    pub fn lacking(&self) -> BTreeMap<&str, Vec<&ReplicaHealth>> {
        let mut by_list = HashMap::<&str, (&DomainList, Vec<&ReplicaHealth>)>::new();
        for member in self.alive() {
            by_list.entry(&member.list.id).or_insert((&member.list, Vec::new())).1.push(&member.health);
        }
        let mut lacking = BTreeMap::<_, Vec<&ReplicaHealth>>::new();
        for (list, replicas) in by_list.values() {
            let covers = |other: &&DomainList| list.domains.keys().all(|name| other.domains.contains_key(name));
            let offered = by_list.values().map(|(other, _)| *other).filter(covers).flat_map(|it| it.domains.keys());
            for name in offered.filter(|name| !list.domains.contains_key(*name)).collect::<HashSet<_>>() {
                lacking.entry(name.as_str()).or_default().extend(replicas);
            }
        }
        lacking.values_mut().for_each(|replicas| replicas.sort_by_key(|replica| &replica.id));
        lacking
    }

    pub fn tally(&self, domain: &str) -> Tally {
        let (mut names, mut newest_version) = (HashSet::new(), 0);
        for member in self.alive() {
            if let Some(served) = member.list.domains.get(domain) {
                names.insert(&member.name);
                newest_version = served.version.max(newest_version);
            }
        }
        Tally { members: names.len() as u32, newest_version }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_lacks_a_domain_only_beside_one_that_has_all_of_its_own() {
        let member = |(id, is_alive, domains): (&str, bool, &[&str])| Member {
            name: id.into(),
            is_alive,
            health: ReplicaHealth { id: id.into(), ..ReplicaHealth::default() },
            details: ReplicaDetails::default(),
            list: Arc::new(DomainList::new(domains.iter().map(|&it| (it.into(), ServedDomain::default())).collect())),
        };
        let members = [
            ("ahead", true, &["api", "new"][..]),
            ("behind", true, &["api"]),
            ("other deployment", true, &["mail"]),
            ("dead", false, &["api", "old"]),
        ];
        let roster = Roster { members: members.map(member).into() };
        let lacking = roster.lacking();
        assert_eq!(Vec::from_iter(lacking.iter().map(|(name, all)| (*name, all.len()))), [("new", 1)]);
        assert_eq!(lacking["new"][0].id, "behind");
        assert_eq!((roster.tally("api").members, roster.missing("api").count()), (2, 1));
    }
}
