//! Defines the report that a replica sends in each heartbeat, and finds the replicas whose rules are out of date.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::KillSwitch;
use crate::rules::Mode;

/// One replica's state for one domain. It is stored in Redis as JSON, which other releases read too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaReport {
    pub id: String,
    /// The version of tidegate.
    pub release: String,
    pub uptime_seconds: u64,
    pub version: u64,
    pub digest: String,
    /// How long it has had these rules.
    pub rules_age_ms: u64,
    /// The mode in force, from the kill switch, `--shadow` or the rule file.
    pub mode: Mode,
    pub switch: KillSwitch,
    /// How many Redis nodes have an open circuit breaker.
    pub open_breakers: usize,
    pub reload_error: Option<String>,
    /// Whether another replica has newer rules. The reader sets it, with `mark_lagging`.
    pub lagging: bool,
}

/// The newest rules have the highest version; among equal versions, they are those that appeared last.
pub(super) fn mark_lagging(replicas: &mut [ReplicaReport]) {
    let mut ages = std::collections::BTreeMap::new();
    for replica in replicas.iter() {
        let age = ages.entry((replica.version, replica.digest.clone())).or_insert(0);
        *age = replica.rules_age_ms.max(*age);
    }
    let Some(((version, digest), _)) = ages.into_iter().max_by_key(|((version, _), age)| (*version, Reverse(*age)))
    else {
        return;
    };
    for replica in replicas {
        replica.lagging = (replica.version, &replica.digest) != (version, &digest);
    }
}

/// The host's name, which is the pod's in Kubernetes, and a random part that tells its processes apart.
pub(super) fn new_id() -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "replica".into());
    format!("{}-{:06x}", host.trim(), rand::random::<u32>() >> 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lagging(replicas: &[(u64, &str, u64)]) -> Vec<bool> {
        let report = |&(version, digest, rules_age_ms): &(u64, &str, u64)| ReplicaReport {
            version,
            digest: digest.into(),
            rules_age_ms,
            ..ReplicaReport::default()
        };
        let mut replicas: Vec<_> = replicas.iter().map(report).collect();
        mark_lagging(&mut replicas);
        replicas.iter().map(|replica| replica.lagging).collect()
    }

    #[test]
    fn a_lower_version_lags_however_lately_it_was_loaded() {
        assert_eq!(lagging(&[(7, "a", 900), (6, "b", 1), (7, "a", 5)]), [false, true, false]);
    }

    #[test]
    fn without_versions_the_rules_that_appeared_first_lag() {
        assert_eq!(lagging(&[(0, "old", 900), (0, "new", 50), (0, "old", 1)]), [true, false, true]);
    }
}
