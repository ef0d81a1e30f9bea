//! Asks a cluster which node has which slots, or the sentinels which node is the primary.

use std::ops::RangeInclusive;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::future::select_ok;
use rand::seq::IndexedRandom;
use tokio::time::{sleep, timeout};

use super::address::Address;
use super::deployment::{Deployment, Topology};
use super::failure::Failure;
use super::health::Outage;
use super::link::{Command, Link, Value, Writes};
use super::router::{Core, Router};

/// A cluster announces changes with redirects, so it is seldom asked while all is well.
const CLUSTER_INTERVAL: Duration = Duration::from_secs(10);
/// After a planned failover the old primary takes writes for a while, and only the sentinels know better.
const SENTINEL_INTERVAL: Duration = Duration::from_millis(500);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// The last guide is asked alone for this long, before the others are.
const GUIDE_PATIENCE: Duration = Duration::from_millis(400);
/// A guide that is cut off from its peers has stale news, so it is changed this often while a node is sick.
const ROUNDS_PER_GUIDE: u64 = 25;
const MEMBERS_ASKED: usize = 3;

pub enum Map {
    /// One server, where any keys may share a script.
    Plain(Address),
    Proxy(Address),
    Cluster(Vec<SlotRange>),
}

pub struct SlotRange {
    pub slots: RangeInclusive<usize>,
    pub primary: Address,
    replicas: Vec<Address>,
}

impl Map {
    pub fn description(&self) -> &'static str {
        match self {
            Self::Plain(_) => "one plain server",
            Self::Proxy(_) => "a proxy, or a server that refuses CLIENT ID, so a script covers one hash tag",
            Self::Cluster(_) => "a node of a cluster, so all its shards are used",
        }
    }
}

pub async fn run(core: Rc<Core>, router: Weak<Router>) {
    let deployment = &*core.redis.deployment;
    if deployment.topology == Topology::Single {
        while !router.upgrade().is_some_and(|router| router.is_cluster()) {
            core.changed.notified().await;
        }
    }
    let mut discovery = Discovery { deployment, guide: None, members: Vec::new() };
    let mut outage: Option<Outage> = None;
    for round in 1.. {
        let sick = router.upgrade().map(|router| router.sick_nodes()).unwrap_or_default();
        let answer = discovery.ask(&sick, !sick.is_empty() && round % ROUNDS_PER_GUIDE == 0).await;
        let Some(router) = router.upgrade() else { return };
        match (&answer, &outage) {
            (Ok(map), _) => {
                router.adopt(map);
                outage.take().into_iter().for_each(Outage::recover);
            }
            // The last map serves for as long as its nodes do.
            (Err(failure), _) if router.has_map() => core.redis.registry.note_stale_map(failure),
            (Err(failure), Some(outage)) => outage.update(failure),
            (Err(failure), None) => {
                let seeds: Vec<String> = deployment.seeds.iter().map(Address::to_string).collect();
                outage = Some(Outage::begin(core.redis.registry.health(seeds.join(",")), failure));
                router.fail_unmapped(failure.fault());
            }
        }
        let is_well = router.has_map() && router.sick_nodes().is_empty();
        let interval = if router.is_cluster() { CLUSTER_INTERVAL } else { SENTINEL_INTERVAL };
        drop(router);
        sleep(SHORTEST_INTERVAL).await;
        let _ = timeout(if is_well { interval } else { SHORTEST_INTERVAL }, core.map_in_doubt.notified()).await;
    }
}

struct Discovery<'a> {
    deployment: &'a Deployment,
    /// The server that answered last.
    guide: Option<(Address, Link)>,
    /// A cluster's nodes in its last map, for when the seeds are gone.
    members: Vec<Address>,
}

impl Discovery<'_> {
    async fn ask(&mut self, sick: &[Address], change_guide: bool) -> Result<Map, Failure> {
        let last = self.guide.take();
        let is_last = |address: &Address| last.as_ref().is_some_and(|(guide, _)| guide == address);
        let mut others: Vec<&Address> = self.members.iter().filter(|member| !sick.contains(member)).collect();
        others = others.sample(&mut rand::rng(), MEMBERS_ASKED).copied().collect();
        others.extend(&self.deployment.seeds);
        let has_choice = others.iter().any(|other| !is_last(other) && !sick.contains(other));
        if change_guide && has_choice {
            others.retain(|other| !is_last(other));
        } else if let Some((address, link)) = last
            && let Ok(Ok(map)) = timeout(GUIDE_PATIENCE, self.ask_one(&link, &address)).await
        {
            return Ok(self.remember(address, link, map));
        }
        let ask = |address: &Address| {
            let (this, address) = (&*self, address.clone());
            Box::pin(async move {
                let link = match this.deployment.topology {
                    Topology::Sentinel { .. } => Link::open_sentinel(&address, this.deployment).await?,
                    _ => Link::open(&address, this.deployment, Writes::AtOnce).await?,
                };
                let map = this.ask_one(&link, &address).await?;
                Ok::<_, Failure>((address, link, map))
            })
        };
        let (address, link, map) = select_ok(others.into_iter().map(ask)).await?.0;
        Ok(self.remember(address, link, map))
    }

    async fn ask_one(&self, link: &Link, address: &Address) -> Result<Map, Failure> {
        match &self.deployment.topology {
            Topology::Sentinel { name } => link.patiently(ask_sentinel(link, address, name)).await,
            _ => link.patiently(ask_cluster(link, address)).await,
        }
    }

    fn remember(&mut self, address: Address, link: Link, map: Map) -> Map {
        self.guide = Some((address, link));
        if let Map::Cluster(ranges) = &map {
            let members = ranges.iter().flat_map(|range| range.replicas.iter().chain([&range.primary]));
            self.members = members.cloned().collect::<std::collections::HashSet<_>>().into_iter().collect();
        }
        map
    }
}

pub async fn ask_cluster(link: &Link, asked: &Address) -> Result<Map, Failure> {
    let reply = link.send(Command::new("CLUSTER SLOTS")).await?;
    let range = |range: &Value| {
        let [first, last, primary, replicas @ ..] = range.items() else { return None };
        Some(SlotRange {
            slots: first.number()?..=last.number()?,
            primary: address(primary, asked)?,
            replicas: replicas.iter().filter_map(|replica| address(replica, asked)).collect(),
        })
    };
    let ranges: Vec<SlotRange> = reply.items().iter().filter_map(range).collect();
    if ranges.is_empty() {
        return Err(Failure::Reply("no slot of the cluster is assigned to a node".into()));
    }
    Ok(Map::Cluster(ranges))
}

async fn ask_sentinel(link: &Link, asked: &Address, name: &str) -> Result<Map, Failure> {
    let reply = link.send(Command::new("SENTINEL get-master-addr-by-name").arg(name.to_string())).await?;
    let unknown = || Failure::Reply(format!("the sentinels watch no primary named {name:?}"));
    address(&reply, asked).map(Map::Plain).ok_or_else(unknown)
}

fn address(node: &Value, asked: &Address) -> Option<Address> {
    let [host, port, ..] = node.items() else { return None };
    Some(asked.neighbour(host.text().unwrap_or_default(), port.number()?))
}
