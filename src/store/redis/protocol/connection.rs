//! Sends commands over one connection to one server. This is the only file that uses fred.
//!
//! fred is used as a plain client that never reconnects and never sends a command again. Its cluster client can hand
//! callers each other's replies, and its reconnection replays commands, which would charge twice.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use fred::clients::Client;
use fred::error::{Error, ErrorKind};
use fred::interfaces::ClientLike;
use fred::types::config::{Config, ConnectionConfig, ServerConfig, TcpConfig};
use fred::types::{ClusterHash, ConnectHandle, CustomCommand, Resp3Frame};
pub use fred::util::redis_keyslot as slot_of;

use super::error::RedisError;
use crate::store::redis::settings::{Address, Deployment, Login};

/// The timeout for connecting, and for each step of the handshake or of topology discovery.
const SETUP_TIMEOUT: Duration = Duration::from_secs(3);

/// A RESP reply other than an error.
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

    pub(crate) fn items(&self) -> &[Value] {
        if let Self::Array(items) = self { items } else { &[] }
    }
}

/// A Redis command and its arguments.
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

/// Whether the socket sets `TCP_NODELAY`. It matters because fred makes a separate write for each script.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    Immediate,
    /// Nagle's algorithm joins the later scripts of a pipeline into one packet. A single script still leaves at once.
    Coalesced,
}

/// An authenticated connection to one server. Dropping it closes the socket.
pub struct Connection {
    client: Client,
    task: RefCell<ConnectHandle>,
    end: RefCell<Option<RedisError>>,
    /// Each command that awaits its reply holds a clone.
    pending: Rc<()>,
    replies: Cell<u64>,
}

impl Connection {
    pub async fn open(address: &Address, deployment: &Deployment, writes: WriteMode) -> Result<Connection, RedisError> {
        Self::open_as(address, deployment, &deployment.login, deployment.database, writes).await
    }

    pub async fn open_sentinel(address: &Address, deployment: &Deployment) -> Result<Connection, RedisError> {
        Self::open_as(address, deployment, &deployment.sentinel_login, 0, WriteMode::Immediate).await
    }

    async fn open_as(
        address: &Address,
        deployment: &Deployment,
        login: &Login,
        database: u8,
        writes: WriteMode,
    ) -> Result<Connection, RedisError> {
        let credentials = login
            .credentials()
            .map_err(|error| RedisError::Disconnected(format!("cannot read REDIS_AUTH_FILE: {error}")))?;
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
            tcp: TcpConfig { nodelay: Some(writes == WriteMode::Immediate), ..TcpConfig::default() },
            ..ConnectionConfig::default()
        };
        let client = Client::new(config, None, Some(connection), None);
        // Not `init`, which would leave its task and socket behind if this future were dropped.
        let task = RefCell::new(client.connect());
        let connection =
            Connection { client, task, end: RefCell::default(), pending: Rc::default(), replies: Cell::new(0) };
        match connection.with_timeout(async { connection.client.wait_for_connect().await.map_err(from_fred) }).await {
            Ok(()) => Ok(connection),
            Err(RedisError::Disconnected(cause)) if cause.contains("closed") || cause.contains("reset") => {
                Err(RedisError::Disconnected(
                    "the server closed the new connection: it may be down behind a proxy, expect TLS or a client \
                 certificate, or be twemproxy, which is not supported"
                        .into(),
                ))
            }
            Err(failure) => Err(failure),
        }
    }

    /// Commands go out in the order in which these futures are first polled. One that is sent after the connection
    /// has ended is never answered, so the caller must also watch [`Connection::ended`] or a deadline.
    pub async fn send(&self, command: Command) -> Result<Value, RedisError> {
        let _pending = self.pending.clone();
        let frame = self.client.custom_raw(command.name, command.args).await.map_err(from_fred)?;
        self.replies.set(self.replies.get() + 1);
        value(frame)
    }

    /// Runs `work`, and fails if the connection ends or [`SETUP_TIMEOUT`] passes first.
    pub async fn with_timeout<T>(&self, work: impl Future<Output = Result<T, RedisError>>) -> Result<T, RedisError> {
        tokio::select! {
            biased;
            failure = self.ended() => Err(failure),
            result = tokio::time::timeout(SETUP_TIMEOUT, work) => result.unwrap_or(Err(RedisError::Unresponsive)),
        }
    }

    /// Resolves with the cause when the connection ends. Only one task at a time may wait for this.
    pub fn ended(&self) -> impl Future<Output = RedisError> {
        poll_fn(|context| {
            let mut end = self.end.borrow_mut();
            if let Some(failure) = &*end {
                return Poll::Ready(failure.clone());
            }
            let result = ready!(Pin::new(&mut *self.task.borrow_mut()).poll(context));
            let error = result.ok().and_then(Result::err).unwrap_or_else(Error::new_canceled);
            Poll::Ready(end.insert(from_fred(error)).clone())
        })
    }

    pub fn awaits_reply(&self) -> bool {
        Rc::strong_count(&self.pending) > 1
    }

    pub fn replies(&self) -> u64 {
        self.replies.get()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Dropping the client leaves its socket open, and `quit` waits on a server that hangs.
        self.task.get_mut().abort();
    }
}

fn value(frame: Resp3Frame) -> Result<Value, RedisError> {
    match frame {
        Resp3Frame::BlobString { data, .. } | Resp3Frame::SimpleString { data, .. } => Ok(Value::Bytes(data)),
        Resp3Frame::Number { data, .. } => Ok(Value::Integer(data)),
        Resp3Frame::Array { data, .. } => data.into_iter().map(value).collect::<Result<_, _>>().map(Value::Array),
        Resp3Frame::SimpleError { data, .. } => Err(RedisError::reply(&data)),
        // The connection speaks RESP2, where nothing else is left but nil.
        _ => Ok(Value::Nil),
    }
}

fn from_fred(error: Error) -> RedisError {
    let details = error.details();
    let starts_with_code = details.split(' ').next().is_some_and(|word| word.bytes().all(|b| b.is_ascii_uppercase()));
    match error.kind() {
        ErrorKind::Canceled => RedisError::Disconnected("the connection was closed".into()),
        ErrorKind::Timeout => RedisError::Unresponsive,
        ErrorKind::IO | ErrorKind::Tls => RedisError::Disconnected(readable(details).into()),
        ErrorKind::Protocol => {
            RedisError::Disconnected("the reply is not Redis's protocol; does the server expect TLS?".into())
        }
        _ if starts_with_code => RedisError::reply(details),
        _ => RedisError::Disconnected(details.into()),
    }
}

/// fred formats an I/O error with `Debug`, where the message is the part in quotes.
fn readable(details: &str) -> &str {
    details.split_once("message: \"").and_then(|(_, rest)| rest.split('"').next()).unwrap_or(details)
}
