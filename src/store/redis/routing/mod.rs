//! Finds the node that owns each key, and follows failovers and slot migrations.

mod discovery;
mod router;
mod routes;

use std::rc::Rc;

pub use self::router::Router;
use super::node::ThreadContext;
use crate::process::essential;

/// Creates a thread's router, with a task that keeps its topology current.
pub fn start(context: Rc<ThreadContext>) -> Rc<Router> {
    let router = Router::new(context.clone());
    let stopped = context.stopped.clone();
    let task = stopped.run_until_cancelled_owned(discovery::run(context, Rc::downgrade(&router)));
    essential::spawn_local("the task that follows Redis's topology", task);
    router
}
