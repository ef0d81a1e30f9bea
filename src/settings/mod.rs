//! Helpers for reading flags and environment variables.
//!
//! Each part of the service declares its own settings with these, and `server::Settings` gathers them.

pub mod compat;
pub mod environment;
pub mod parse;
pub mod pem;

use clap::{Arg, ArgAction};

/// Declares a boolean setting: `#[arg(long, env = "NAME", bool_default = false)]`.
pub trait BoolFlag {
    /// Accepts `--flag`, `--flag=false` and Go's spellings of a boolean. For an `Option<bool>`, pass `None`.
    fn bool_default(self, default: impl Into<Option<bool>>) -> Self;
}

impl BoolFlag for Arg {
    fn bool_default(self, default: impl Into<Option<bool>>) -> Arg {
        self.value_name("BOOL")
            .value_parser(parse::boolean)
            .action(ArgAction::Set)
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .default_value(default.into().map(|default| if default { "true" } else { "false" }))
    }
}
