//! Matches addresses against CIDR ranges, longest prefix first.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Found, NodeId};

/// How many bits of an IPv4-mapped IPv6 address come before the IPv4 one.
const MAPPED_BITS: u8 = 96;

/// A range, or one address.
pub fn parse(text: &str) -> Option<IpNet> {
    range(text.trim().as_bytes())
}

/// Drops the host bits, and turns an IPv4-mapped range into its IPv4 one.
fn canonical(network: IpNet) -> IpNet {
    let network = network.trunc();
    match (network, network.addr().to_canonical()) {
        (IpNet::V6(mapped), address @ IpAddr::V4(_)) => {
            IpNet::new(address, mapped.prefix_len() - MAPPED_BITS).unwrap_or(network)
        }
        _ => network,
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
            && let Some(range) = range(value)
        {
            let lengths = self.lengths[usize::from(range.addr().is_ipv6())].iter().rev();
            for &length in lengths.skip_while(|&&length| length > range.prefix_len()) {
                let node = IpNet::new(range.addr(), length).ok().and_then(|network| self.table.get(&network.trunc()));
                found.extend(node.copied().filter(|node| !found.contains(node)));
            }
        }
        found
    }
}

pub(super) fn contains(networks: &[IpNet], value: &str) -> bool {
    range(value.as_bytes()).is_some_and(|range| networks.iter().any(|network| network.contains(&range)))
}

/// A request's value is one address, or a prefix from Envoy's `masked_remote_address`. A network must hold all of it.
fn range(value: &[u8]) -> Option<IpNet> {
    let text = str::from_utf8(value).ok()?;
    match text.parse::<IpAddr>() {
        Ok(address) => Some(address.to_canonical().into()),
        Err(_) => text.parse().ok().map(canonical),
    }
}
