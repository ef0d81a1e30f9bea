//! Ports for servers that must know theirs before they start, or keep it over a restart.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

/// Below the kernel's ephemeral range, so that neither port 0 nor an outgoing connection takes one.
/// Redis servers and their cluster buses have the ports above.
const PORTS: Range<u16> = 10_000..12_000;

/// Holding the UDP port of the same number keeps other tests off it, in this process and in others.
static CLAIMS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());

/// A loopback TCP address where nothing listens, which no other test is given while this process lives.
pub fn free_address() -> SocketAddr {
    PORTS
        .map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
        .find(|&address| claim(address))
        .expect("a free port")
}

/// The port of a [`free_address`].
pub fn free_port() -> u16 {
    free_address().port()
}

fn claim(address: SocketAddr) -> bool {
    let Ok(claim) = UdpSocket::bind(address) else { return false };
    CLAIMS.lock().push(claim);
    let probe = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    probe.set_reuse_address(true).unwrap();
    probe.bind(&address.into()).is_ok()
}
