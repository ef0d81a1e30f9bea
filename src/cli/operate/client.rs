//! Sends a command's action to a replica's admin API, or runs it in this process straight against Redis.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::runtime::LocalRuntime;
use tokio::time::timeout;

use crate::api::admin::{AdminSettings, Endpoint};
use crate::cli::table::printable;
use crate::fleet::Fleet;
use crate::limiter::{Engine, Limiter, LimiterSettings};
use crate::operate::Operator;
use crate::rules::{Capabilities, LiveRules, RuleSet, RuleSettings};
use crate::settings::parse;
use crate::store::{StoreSettings, Stores};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 256 << 20;

// The flags and settings that say where an action runs. A doc comment here would become help text.
#[derive(clap::Args)]
pub struct AdminClient {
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

impl AdminClient {
    pub fn run<A: Endpoint>(&self, action: A) -> anyhow::Result<A::Report> {
        let runtime = LocalRuntime::new()?;
        let report = runtime.block_on(self.choose_route_and_run(action));
        // A name lookup that hangs on a blocking thread must not hold up the exit.
        runtime.shutdown_background();
        report
    }

    async fn choose_route_and_run<A: Endpoint>(&self, action: A) -> anyhow::Result<A::Report> {
        if self.direct {
            let stores = Stores::from_settings(&self.store)?;
            stores.redis().context("--direct needs REDIS_URL")?;
            return self.run_against_redis(stores, action).await;
        }
        let address = match &self.replica {
            Some(address) => address.clone(),
            None => self.admin.local_address()?.to_string(),
        };
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(&address)).await;
        let cause = match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) => {
                let answer = timeout(ANSWER_TIMEOUT, self.run_on_replica(stream, &address, action)).await;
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
        self.run_against_redis(stores, action).await
    }

    async fn run_on_replica<A: Endpoint>(
        &self,
        stream: TcpStream,
        address: &str,
        action: A,
    ) -> anyhow::Result<A::Report> {
        let (path, body) = action.to_http();
        let mut request = http::Request::builder().method(A::METHOD).uri(path);
        request = request.header(HOST, address).header(CONTENT_TYPE, "application/json");
        if let Some(token) = self.admin.token() {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(Full::<bytes::Bytes>::from(body)).context("ADMIN_TOKEN cannot be sent")?;

        let not_tidegate = || format!("{address} does not answer as tidegate's admin port does");
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::task::spawn_local(connection);
        let (head, body) = sender.send_request(request).await.with_context(not_tidegate)?.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|error| anyhow!(error));
        let answer: Value =
            serde_json::from_slice(&body.with_context(not_tidegate)?.to_bytes()).with_context(not_tidegate)?;
        match answer["error"].as_str() {
            _ if head.status.is_success() => {
                serde_json::from_value(answer).context("the answer is not one of this version of tidegate")
            }
            Some(error) => bail!(printable(error)),
            None => bail!(not_tidegate()),
        }
    }

    /// Runs the action as a replica would, but without sending heartbeats.
    async fn run_against_redis<A: Endpoint>(&self, stores: Stores, action: A) -> anyhow::Result<A::Report> {
        // The service's timeout suits a nearby Redis, and a command may run on a distant laptop.
        let store_timeout = self.limiter.store_timeout.max(CONNECT_TIMEOUT);
        let rules = RuleSet::load(&self.rules, Capabilities { global_redis: stores.global_redis().is_some() })
            .context("working straight against Redis needs the service's rule files (--rules)")?;
        let rules = LiveRules::fixed(rules);
        let stores = stores.with_key_prefix(rules.current().key_prefix());
        let engine = Engine::new(LimiterSettings { store_timeout, ..self.limiter.clone() }, rules, stores);
        let limiter = Limiter::new(engine.clone(), Vec::new(), None);
        let operator = Operator::new(engine.rules().clone(), engine.stores(), Fleet::new(engine.clone()), limiter);
        // If Redis is still out of reach by then, the call says so.
        let _ = timeout(CONNECT_TIMEOUT, operator.settled()).await;

        if let Some(target) = action.target()
            && operator.rules_differ_from_replicas(&target.domain).await
        {
            eprintln!("warning: these rule files differ from the replicas', so limits and keys may differ too");
        }
        Ok(operator.run(action).await?)
    }
}
