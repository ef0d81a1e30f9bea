//! What the whole process shares: the tasks that it cannot do without, and its standard error.

pub mod essential;
pub mod stderr;
