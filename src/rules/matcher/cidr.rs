//! Matches addresses against CIDR ranges, longest prefix first.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Found, NodeId};

/// How many bits of an IPv4-mapped IPv6 address come before the IPv4 one.
const MAPPED_BITS: u8 = 96;

/// A range, or one address. Host bits are dropped, and an IPv4-mapped range becomes its IPv4 one.
pub fn parse(text: &str) -> Option<IpNet> {
    let text = text.trim();
    let network = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()?.trunc();
    match (network, network.addr().to_canonical()) {
        (IpNet::V6(mapped), address @ IpAddr::V4(_)) => IpNet::new(address, mapped.prefix_len() - MAPPED_BITS).ok(),
        _ => Some(network),
    }
}

/// The `cidr` ranges of sibling nodes.
#[derive(Default)]
pub(super) struct Networks {
    /// The prefix lengths in use, ascending: IPv4's, then IPv6's.
    lengths: [Vec<u8>; 2],
    table: hashbrown::HashMap<IpNet, NodeId, foldhash::fast::RandomState>,
}

impl Networks {
    /// Returns the node that has the network, which is an earlier one if it is a duplicate.
    pub fn add(&mut self, network: IpNet, node: NodeId) -> NodeId {
        let lengths = &mut self.lengths[usize::from(network.addr().is_ipv6())];
        if let Err(position) = lengths.binary_search(&network.prefix_len()) {
            lengths.insert(position, network.prefix_len());
        }
        *self.table.entry(network).or_insert(node)
    }

    pub fn find(&self, value: &[u8]) -> Found {
        let mut found = Found::new();
        if !self.table.is_empty()
            && let Some(address) = address(value)
        {
            for &length in self.lengths[usize::from(address.is_ipv6())].iter().rev() {
                let node = IpNet::new(address, length).ok().and_then(|network| self.table.get(&network.trunc()));
                found.extend(node.copied().filter(|node| !found.contains(node)));
            }
        }
        found
    }
}

pub(super) fn contains(networks: &[IpNet], value: &str) -> bool {
    address(value.as_bytes()).is_some_and(|address| networks.iter().any(|network| network.contains(&address)))
}

fn address(value: &[u8]) -> Option<IpAddr> {
    Some(str::from_utf8(value).ok()?.parse::<IpAddr>().ok()?.to_canonical())
}
