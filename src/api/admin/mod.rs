//! The admin port: the API behind the operator's commands, the status page and `/rlconfig`.

mod settings;

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Full;

pub use self::settings::AdminSettings;
use crate::fleet::Fleet;
use crate::limiter::{Engine, Limiter};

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
