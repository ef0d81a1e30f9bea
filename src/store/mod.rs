//! Where buckets live: in Redis, or in this process.

mod deadline;
mod error;
pub mod memory;
pub mod redis;
mod settings;
mod stores;

use std::rc::Rc;
use std::time::Duration;

pub use deadline::{ApplyBy, Deadline};
pub use error::StoreError;
pub use settings::StoreSettings;
pub use stores::Stores;

/// It is told of each script run, on the thread that sent it: the round trip, and the number of decisions.
pub type ScriptObserver = Rc<dyn Fn(Duration, usize)>;
