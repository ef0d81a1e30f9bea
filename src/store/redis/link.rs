//! One connection to one server. The only module that knows fred.
//!
//! fred is used as a plain client that never reconnects and never sends a command again. Its cluster client can hand
//! callers each other's replies, and its reconnection replays commands, which would charge twice.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use fred::clients::Client;
use fred::error::{Error, ErrorKind};
use fred::interfaces::ClientLike;
use fred::types::config::{Config, ConnectionConfig, ServerConfig, TcpConfig};
use fred::types::{ClusterHash, ConnectHandle, CustomCommand, Resp3Frame};
pub use fred::util::redis_keyslot as slot_of;

use super::address::Address;
use super::deployment::{Deployment, Login};
use super::failure::Failure;

/// The longest wait for a connection to be made, or for the replies that say whether it is fit for use.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Nil,
    Integer(i64),
    Bytes(Bytes),
    Array(Vec<Value>),
}

impl Value {
    pub(super) fn text(&self) -> Option<&str> {
        let Self::Bytes(bytes) = self else { return None };
        str::from_utf8(bytes).ok()
    }

    /// An integer, whether it was sent as one or as text.
    pub(super) fn number<N: TryFrom<i64>>(&self) -> Option<N> {
        let number = if let Self::Integer(number) = self { *number } else { self.text()?.parse().ok()? };
        number.try_into().ok()
    }

    pub(super) fn items(&self) -> &[Value] {
        if let Self::Array(items) = self { items } else { &[] }
    }
}

pub struct Command {
    name: CustomCommand,
    args: Vec<fred::types::Value>,
}

impl Command {
    /// `name` may be several words.
    pub fn new(name: &'static str) -> Command {
        Command { name: CustomCommand::new_static(name, ClusterHash::Random, false), args: Vec::new() }
    }

    pub fn from_words(words: &[Bytes]) -> Option<Command> {
        let (name, args) = words.split_first()?;
        let name = CustomCommand::new(str::from_utf8(name).ok()?, ClusterHash::Random, false);
        Some(Command { name, args: args.iter().cloned().map(fred::types::Value::Bytes).collect() })
    }

    /// `EVAL` or `EVALSHA`, with one argument after the keys.
    pub fn script(
        name: &'static str,
        script: &'static str,
        keys: impl ExactSizeIterator<Item = Bytes>,
        argument: Bytes,
    ) -> Command {
        let mut args = Vec::with_capacity(keys.len() + 3);
        args.push(fred::types::Value::Bytes(Bytes::from_static(script.as_bytes())));
        args.push(fred::types::Value::Integer(keys.len() as i64));
        args.extend(keys.chain([argument]).map(fred::types::Value::Bytes));
        Command { args, ..Command::new(name) }
    }

    pub fn arg(mut self, arg: impl Into<Bytes>) -> Command {
        self.args.push(fred::types::Value::Bytes(arg.into()));
        self
    }
}

/// fred writes each script to the socket by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    AtOnce,
    /// For a flight of many small scripts: the kernel holds the later ones until the first is answered, and sends them
    /// as one packet (Nagle's algorithm). A lone script still leaves at once.
    Gathered,
}

/// Dropping it closes the socket.
pub struct Link {
    client: Client,
    task: RefCell<ConnectHandle>,
    end: RefCell<Option<Failure>>,
    awaited: Cell<usize>,
    replies: Cell<u64>,
}

impl Link {
    pub async fn open(address: &Address, deployment: &Deployment, writes: Writes) -> Result<Link, Failure> {
        Self::open_as(address, deployment, &deployment.login, deployment.database, writes).await
    }

    pub async fn open_sentinel(address: &Address, deployment: &Deployment) -> Result<Link, Failure> {
        Self::open_as(address, deployment, &deployment.sentinel_login, 0, Writes::AtOnce).await
    }

    async fn open_as(
        address: &Address,
        deployment: &Deployment,
        login: &Login,
        database: u8,
        writes: Writes,
    ) -> Result<Link, Failure> {
        let credentials =
            login.credentials().map_err(|error| Failure::Lost(format!("cannot read REDIS_AUTH_FILE: {error}")))?;
        let config = Config {
            server: match address {
                Address::Tcp { host, port } => ServerConfig::new_centralized(host, *port),
                Address::Unix(path) => ServerConfig::Unix { path: path.clone() },
            },
            username: credentials.user,
            password: credentials.password,
            database: (database != 0).then_some(database),
            tls: deployment.tls.clone().map(|tls| tokio_rustls::TlsConnector::from(tls).into()),
            ..Config::default()
        };
        let connection = ConnectionConfig {
            max_command_attempts: 1,
            tcp: TcpConfig { nodelay: Some(writes == Writes::AtOnce), ..TcpConfig::default() },
            ..ConnectionConfig::default()
        };
        let client = Client::new(config, None, Some(connection), None);
        // Not `init`, which would leave its task and socket behind if this future were dropped.
        let task = RefCell::new(client.connect());
        let link = Link { client, task, end: RefCell::default(), awaited: Cell::new(0), replies: Cell::new(0) };
        match link.patiently(async { link.client.wait_for_connect().await.map_err(failure) }).await {
            Ok(()) => Ok(link),
            Err(Failure::Lost(cause)) if cause.contains("closed") || cause.contains("reset") => Err(Failure::Lost(
                "the server closed the new connection: it may be down behind a proxy, expect TLS or a client \
                 certificate, or be twemproxy, which is not supported"
                    .into(),
            )),
            Err(failure) => Err(failure),
        }
    }

    /// Commands go out in the order in which these futures are first polled. One that is sent after the connection
    /// has ended is never answered, so the caller must also watch [`Link::ended`] or a deadline.
    pub async fn send(&self, command: Command) -> Result<Value, Failure> {
        let _awaited = Awaited::new(&self.awaited);
        let frame = self.client.custom_raw(command.name, command.args).await.map_err(failure)?;
        self.replies.set(self.replies.get() + 1);
        value(frame)
    }

    /// Runs `work` until the connection ends or patience runs out.
    pub async fn patiently<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            failure = self.ended() => Err(failure),
            result = tokio::time::timeout(PATIENCE, work) => result.unwrap_or(Err(Failure::Silent)),
        }
    }

    /// Why the connection ended. Only one task at a time may wait for this.
    pub fn ended(&self) -> impl Future<Output = Failure> {
        poll_fn(|context| {
            let mut end = self.end.borrow_mut();
            if let Some(failure) = &*end {
                return Poll::Ready(failure.clone());
            }
            let result = ready!(Pin::new(&mut *self.task.borrow_mut()).poll(context));
            let error = result.ok().and_then(Result::err).unwrap_or_else(Error::new_canceled);
            Poll::Ready(end.insert(failure(error)).clone())
        })
    }

    pub fn awaits_reply(&self) -> bool {
        self.awaited.get() > 0
    }

    pub fn replies(&self) -> u64 {
        self.replies.get()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Dropping the client leaves its socket open, and `quit` waits on a server that hangs.
        self.task.get_mut().abort();
    }
}

struct Awaited<'a>(&'a Cell<usize>);

impl<'a> Awaited<'a> {
    fn new(count: &'a Cell<usize>) -> Self {
        count.set(count.get() + 1);
        Awaited(count)
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

fn value(frame: Resp3Frame) -> Result<Value, Failure> {
    match frame {
        Resp3Frame::BlobString { data, .. } | Resp3Frame::SimpleString { data, .. } => Ok(Value::Bytes(data)),
        Resp3Frame::Number { data, .. } => Ok(Value::Integer(data)),
        Resp3Frame::Array { data, .. } => data.into_iter().map(value).collect::<Result<_, _>>().map(Value::Array),
        Resp3Frame::SimpleError { data, .. } => Err(Failure::reply(&data)),
        // The connection speaks RESP2, where nothing else is left but nil.
        _ => Ok(Value::Nil),
    }
}

fn failure(error: Error) -> Failure {
    let details = error.details();
    let starts_with_code = details.split(' ').next().is_some_and(|word| word.bytes().all(|b| b.is_ascii_uppercase()));
    match error.kind() {
        ErrorKind::Canceled => Failure::Lost("the connection was closed".into()),
        ErrorKind::Timeout => Failure::Silent,
        ErrorKind::IO | ErrorKind::Tls => Failure::Lost(readable(details).into()),
        ErrorKind::Protocol => Failure::Lost("the reply is not Redis's protocol; does the server expect TLS?".into()),
        _ if starts_with_code => Failure::reply(details),
        _ => Failure::Lost(details.into()),
    }
}

/// fred words an I/O error in its `Debug` form, where the message is the part in quotes.
fn readable(details: &str) -> &str {
    details.split_once("message: \"").and_then(|(_, rest)| rest.split('"').next()).unwrap_or(details)
}
