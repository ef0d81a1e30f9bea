//! How a command reaches the deployment: through a replica's admin API, or straight through Redis.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::runtime::LocalRuntime;
use tokio::time::timeout;

use crate::api::admin::{AdminSettings, Call, Operator};
use crate::cli::table::printable;
use crate::fleet::Fleet;
use crate::limiter::{Engine, Limiter, LimiterSettings};
use crate::rules::{Capabilities, LiveRules, RuleSettings};
use crate::settings::parse;
use crate::store::{StoreSettings, Stores};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Reach {
    /// Ask the replica whose admin port is here, instead of the one on this host
    #[arg(long, value_name = "HOST:PORT", value_parser = parse::host_and_port)]
    replica: Option<String>,
    /// Ask no replica: work straight against Redis, with the rule files at hand
    #[arg(long, conflicts_with = "replica")]
    direct: bool,
    #[command(flatten)]
    admin: AdminSettings,
    #[command(flatten)]
    rules: RuleSettings,
    #[command(flatten)]
    limiter: LimiterSettings,
    #[command(flatten)]
    store: StoreSettings,
}

impl Reach {
    pub fn call<R: DeserializeOwned>(&self, call: Call) -> anyhow::Result<R> {
        let runtime = LocalRuntime::new()?;
        let answer = runtime.block_on(self.find_and_call(call));
        // A name lookup that hangs on a blocking thread must not hold up the exit.
        runtime.shutdown_background();
        serde_json::from_value(answer?).context("the answer is not one of this version of tidegate")
    }

    async fn find_and_call(&self, call: Call) -> anyhow::Result<Value> {
        if self.direct {
            let stores = Stores::from_settings(&self.store)?;
            stores.redis().context("--direct needs REDIS_URL")?;
            return self.call_redis(stores, call).await;
        }
        let address = match &self.replica {
            Some(address) => address.clone(),
            None => self.admin.local_address()?.to_string(),
        };
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(&address)).await;
        let cause = match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) => {
                let answer = timeout(ANSWER_TIMEOUT, self.call_replica(stream, &address, call)).await;
                return answer.with_context(|| format!("the replica at {address} did not answer"))?;
            }
            Err(error) => format!("no replica answers at {address}: {error}"),
        };
        if self.replica.is_some() {
            bail!(cause);
        }
        let stores = Stores::from_settings(&self.store)?;
        if stores.redis().is_none() {
            bail!("{cause}; name one with --replica, or set REDIS_URL to work straight against Redis");
        }
        eprintln!("No replica answers at {address}: working straight against Redis.");
        self.call_redis(stores, call).await
    }

    async fn call_replica(&self, stream: TcpStream, address: &str, call: Call) -> anyhow::Result<Value> {
        let (method, path, body) = call.to_http();
        let mut request = http::Request::builder().method(method).uri(path);
        request = request.header(HOST, address).header(CONTENT_TYPE, "application/json");
        if let Some(token) = self.admin.token() {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(Full::<bytes::Bytes>::from(body)).context("ADMIN_TOKEN cannot be sent")?;

        let foreign = || format!("{address} does not answer as tidegate's admin port does");
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::task::spawn_local(connection);
        let (head, body) = sender.send_request(request).await.with_context(foreign)?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|error| anyhow!(error));
        let answer: Value = serde_json::from_slice(&body.with_context(foreign)?.to_bytes()).with_context(foreign)?;
        match answer["error"].as_str() {
            _ if head.status.is_success() => Ok(answer),
            Some(error) => bail!(printable(error)),
            None => bail!(foreign()),
        }
    }

    /// The same code as in a replica, in a process that does not join the fleet.
    async fn call_redis(&self, stores: Stores, call: Call) -> anyhow::Result<Value> {
        // The service's timeout is meant for a Redis next door, and a laptop is far away.
        let store_timeout = self.limiter.store_timeout.max(CONNECT_TIMEOUT);
        let rules = LiveRules::watch(&self.rules, Capabilities { global_redis: stores.global_redis().is_some() })
            .context("working straight against Redis needs the service's rule files (--rules)")?;
        let engine = Engine::new(LimiterSettings { store_timeout, ..self.limiter.clone() }, rules, stores);
        let limiter = Limiter::new(engine.clone(), Vec::new(), None);
        let operator = Operator::new(engine.clone(), Fleet::new(engine.clone()), limiter);
        // If Redis is still out of reach by then, the call says so.
        let _ = timeout(CONNECT_TIMEOUT, operator.settled()).await;

        if let Call::Inspect(target) | Call::Reset(target) = &call
            && !operator.has_served_rules(target.domain.as_deref()).await
        {
            eprintln!("warning: these rule files differ from the replicas', so limits and keys may differ too");
        }
        Ok(serde_json::to_value(operator.run(call).await?)?)
    }
}
