//! A non-blocking socket and the protocol spoken on it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::{SockAddr, Socket, Type};

use super::http1::Http1;
use super::http2::Http2;
use super::{Api, Failure, Plan};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A socket this far behind takes no more calls.
const MAX_UNWRITTEN_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed,
    Refused,
    Failed(Failure),
    /// The server promises that it did nothing, so the call can go again.
    Unseen,
}

/// Latency counts from the one, and patience from the other, so that a call which waited its turn is still waited for.
#[derive(Clone, Copy)]
pub struct Times {
    pub planned: Instant,
    pub sent: Instant,
}

pub struct Ended {
    pub planned: Instant,
    pub outcome: Outcome,
}

pub trait Protocol {
    fn has_room(&self) -> bool;

    fn open_calls(&self) -> usize;

    /// Whether it takes no more calls, ever.
    fn is_closing(&self) -> bool;

    fn saw_no_limit(&self) -> bool {
        false
    }

    fn send(&mut self, request: &[u8], times: Times, out: &mut Vec<u8>);

    /// How much of `input` it has used, or `None` if the server breaks the protocol.
    fn receive(&mut self, input: &[u8], out: &mut Vec<u8>, ended: &mut Vec<Ended>) -> Option<usize>;

    fn give_up(&mut self, sent_by: Instant, failure: Failure, out: &mut Vec<u8>, ended: &mut Vec<Ended>);
}

/// The name to put in requests.
pub fn authority(address: &str) -> &str {
    if address.starts_with("unix:") { "localhost" } else { address }
}

pub struct Connection {
    socket: Socket,
    pub protocol: Box<dyn Protocol>,
    input: Vec<u8>,
    output: Vec<u8>,
    pub broken: bool,
}

impl Connection {
    /// Connects to the first of the plan's addresses that accepts, and says which that was.
    pub fn first(plan: &Plan) -> io::Result<(Connection, SockAddr)> {
        let addresses = match plan.address.strip_prefix("unix:") {
            Some(path) => vec![SockAddr::unix(path)?],
            None => plan.address.to_socket_addrs()?.map(SockAddr::from).collect(),
        };
        let mut result = Err(ErrorKind::AddrNotAvailable.into());
        for address in addresses {
            result = result.or_else(|_| Ok((Connection::established(plan, &address)?, address)));
        }
        result
    }

    pub fn established(plan: &Plan, address: &SockAddr) -> io::Result<Connection> {
        Connection::new(plan, address, |socket| socket.connect_timeout(address, CONNECT_TIMEOUT))
    }

    /// Does not wait, so that the calls on other connections keep their times. A failure shows as `broken`.
    pub fn begun(plan: &Plan, address: &SockAddr) -> io::Result<Connection> {
        Connection::new(plan, address, |socket| {
            socket.set_nonblocking(true)?;
            match socket.connect(address) {
                Err(error) if error.raw_os_error() == Some(rustix::io::Errno::INPROGRESS.raw_os_error()) => Ok(()),
                result => result,
            }
        })
    }

    fn new(plan: &Plan, address: &SockAddr, connect: impl Fn(&Socket) -> io::Result<()>) -> io::Result<Connection> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        connect(&socket)?;
        socket.set_nonblocking(true)?;
        let mut output = Vec::new();
        let protocol: Box<dyn Protocol> = match plan.traffic.api {
            Api::Grpc => Box::new(Http2::new(authority(&plan.address), plan.timeout, &mut output)),
            Api::Check | Api::Json | Api::Get => Box::new(Http1::default()),
        };
        Ok(Connection { socket, protocol, input: Vec::new(), output, broken: false })
    }

    pub fn has_room(&self) -> bool {
        !self.broken && self.output.len() < MAX_UNWRITTEN_BYTES && self.protocol.has_room()
    }

    pub fn send(&mut self, request: &[u8], times: Times) {
        self.protocol.send(request, times, &mut self.output);
    }

    pub fn give_up(&mut self, sent_by: Instant, failure: Failure, ended: &mut Vec<Ended>) {
        self.protocol.give_up(sent_by, failure, &mut self.output, ended);
    }

    /// Writes what the socket takes, and says what to wait for. Failures are left to `read`, which first takes the
    /// answers that came before them.
    pub fn flush(&mut self) -> PollFd<'_> {
        if !self.output.is_empty() {
            let written = self.socket.write(&self.output).unwrap_or(0);
            self.output.drain(..written);
        }
        PollFd::new(&self.socket, if self.output.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT })
    }

    pub fn read(&mut self, buffer: &mut [u8], ended: &mut Vec<Ended>) {
        let failure = match self.socket.read(buffer) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return,
            Err(_) | Ok(0) => Failure::ConnectionLost,
            Ok(length) => {
                self.input.extend_from_slice(&buffer[..length]);
                if let Some(used) = self.protocol.receive(&self.input, &mut self.output, ended) {
                    self.input.drain(..used);
                    return;
                }
                Failure::Unreadable
            }
        };
        self.broken = true;
        self.give_up(Instant::now(), failure, ended);
    }
}
