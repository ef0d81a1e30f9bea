//! The admin port: the API behind the operator's commands, the status page and `/rlconfig`.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;

use crate::fleet::Fleet;
use crate::limiter::{Engine, Limiter};

/// `DEBUG_HOST`, `DEBUG_PORT`, `ADMIN_TOKEN`.
#[derive(Clone, clap::Args)]
pub struct AdminSettings {}

impl AdminSettings {
    /// Where to listen: on loopback whatever `DEBUG_HOST` says, unless there is a token.
    pub fn listen_address(&self) -> anyhow::Result<SocketAddr> {
        Ok(([127, 0, 0, 1], 0).into())
    }
}

/// Lives on the control thread, with a limiter of its own.
pub struct Admin {}

impl Admin {
    pub fn new(_settings: &AdminSettings, _engine: Arc<Engine>, _fleet: Fleet, _limiter: Rc<Limiter>) -> Rc<Admin> {
        Rc::new(Admin {})
    }

    pub async fn handle(&self, _request: http::Request<hyper::body::Incoming>) -> http::Response<Full<Bytes>> {
        todo!()
    }
}
