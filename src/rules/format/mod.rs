//! The rule file format: its types, and reading text into them.

mod descriptor;
mod document;
mod hints;
mod limit;
mod reader;
mod schema;
mod types;
mod yaml;

pub(super) use document::{Manifests, read};
pub use schema::json_schema;
pub(super) use types::{Descriptor, Enforce, LimitItem, RateLimitBlock, RuleFile};
