//! Binds listening sockets, and limits the open connections of each.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::either::Either;

use super::log::ALWAYS;
use crate::process::protocol_errors::ProtocolError;

const BACKLOG: i32 = 4096;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// A peer that has vanished, or that reads nothing, is dropped after about this long.
const DEAD_PEER_TIMEOUT: Duration = Duration::from_secs(60);

pub type Stream = Either<TcpStream, UnixStream>;

/// A TCP or Unix listening socket, with a permit for each connection that it may have open.
pub struct Listener {
    name: &'static str,
    address: String,
    socket: Either<TcpListener, (UnixListener, PathBuf)>,
    max_connections: usize,
    permits: Arc<Semaphore>,
    warned_at: Option<Instant>,
}

/// Whether another process of the same user may listen on a port too, as in an overlapping restart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PortSharing {
    Allowed,
    Refused,
}

/// A connection that is not yet registered with a runtime, so that it can move to a worker thread.
pub struct AcceptedSocket {
    socket: Either<std::net::TcpStream, std::os::unix::net::UnixStream>,
    permit: OwnedSemaphorePermit,
}

impl AcceptedSocket {
    /// The peer's address and the one that it dialled. It is `None` on a Unix socket, or if the peer has gone.
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        let Either::Left(socket) = &self.socket else { return None };
        Some((socket.peer_addr().ok()?.ip(), socket.local_addr().ok()?.ip()))
    }

    /// Registers the socket with this thread's runtime. It counts against the listener's limit until the permit is
    /// dropped.
    pub fn register(self) -> io::Result<(Stream, OwnedSemaphorePermit)> {
        let stream = match self.socket {
            Either::Left(socket) => Either::Left(TcpStream::from_std(socket)?),
            Either::Right(socket) => Either::Right(UnixStream::from_std(socket)?),
        };
        Ok((stream, self.permit))
    }
}

impl Listener {
    pub fn tcp(
        name: &'static str,
        address: SocketAddr,
        max_connections: usize,
        sharing: PortSharing,
    ) -> anyhow::Result<Listener> {
        // Asked for any free port, the kernel could hand out one that another process shares.
        let shared = sharing == PortSharing::Allowed && address.port() != 0;
        let taken = shared && bind_tcp(address, false).is_err();
        let socket = bind_tcp(address, shared)
            .and_then(listen)
            .with_context(|| format!("the {name} listener cannot use {address}"))?;
        if taken {
            tracing::warn!(listener = name, %address, "another process listens here too, and gets some of the connections");
        }
        Ok(Listener::new(name, socket.local_addr()?.to_string(), Either::Left(socket), max_connections))
    }

    pub fn unix(name: &'static str, path: &Path, max_connections: usize) -> anyhow::Result<Listener> {
        let address = path.display().to_string();
        let socket = bind_unix(path).with_context(|| format!("the {name} listener cannot use {address}"))?;
        Ok(Listener::new(name, address, Either::Right((socket, path.into())), max_connections))
    }

    fn new(
        name: &'static str,
        address: String,
        socket: Either<TcpListener, (UnixListener, PathBuf)>,
        max_connections: usize,
    ) -> Listener {
        let permits = Arc::new(Semaphore::new(max_connections.min(Semaphore::MAX_PERMITS)));
        Listener { name, address, socket, max_connections, permits, warned_at: None }
    }

    /// Hands each connection to `serve`, until this future is dropped.
    pub async fn run(mut self, mut serve: impl FnMut(AcceptedSocket)) {
        tracing::info!(target: ALWAYS, listener = self.name, address = %self.address, "listening");
        loop {
            match self.accept().await {
                Ok(socket) => match self.permits.clone().try_acquire_owned() {
                    Ok(permit) => serve(AcceptedSocket { socket, permit }),
                    Err(_) => {
                        let (name, most) = (self.name, self.max_connections);
                        ProtocolError::TooManyConnections.report(format_args!("on {name}, at most {most} may be open"))
                    }
                },
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // The usual cause is a lack of file descriptors, so retrying at once would spin.
                Err(error) => {
                    self.warn(format!("cannot accept a connection: {error}"));
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    async fn accept(&self) -> io::Result<Either<std::net::TcpStream, std::os::unix::net::UnixStream>> {
        match &self.socket {
            Either::Left(listener) => {
                let (stream, _) = listener.accept().await?;
                // It fails only if the peer has gone already, which the first read finds out.
                let _ = tune(&stream);
                stream.into_std().map(Either::Left)
            }
            Either::Right((listener, _)) => listener.accept().await?.0.into_std().map(Either::Right),
        }
    }

    fn warn(&mut self, message: String) {
        if self.warned_at.is_none_or(|then| then.elapsed() >= WARNING_INTERVAL) {
            self.warned_at = Some(Instant::now());
            tracing::warn!(listener = self.name, "{message}");
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Either::Right((_, path)) = &self.socket {
            let _ = std::fs::remove_file(path);
        }
    }
}

/// As in Go, either wildcard address means both families, or IPv4 alone on a host without IPv6.
fn bind_tcp(address: SocketAddr, shared: bool) -> io::Result<Socket> {
    let open = |address| Socket::new(Domain::for_address(address), Type::STREAM, None).map(|socket| (socket, address));
    let on = |ip: IpAddr| SocketAddr::new(ip, address.port());
    let (socket, address) = if address.ip().is_unspecified() {
        open(on(Ipv6Addr::UNSPECIFIED.into())).or_else(|_| open(on(Ipv4Addr::UNSPECIFIED.into())))?
    } else {
        open(address)?
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(shared)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn listen(socket: Socket) -> io::Result<TcpListener> {
    socket.set_nonblocking(true)?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// Replaces a stale socket file that a killed process left behind, but never any other file.
fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err_and(is_refused) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(DEAD_PEER_TIMEOUT))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_PEER_TIMEOUT / 2).with_interval(DEAD_PEER_TIMEOUT / 6))
}
