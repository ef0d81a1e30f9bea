//! Decides which environment variables count as set, and names them in errors.

use std::ffi::OsStr;

use clap::error::{ContextKind, ContextValue};

/// envoyproxy/ratelimit gives these a meaning when they are empty: every interface, and no folder.
const MEANINGFUL_WHEN_EMPTY: [&str; 3] = ["HOST", "GRPC_HOST", "RUNTIME_APPDIRECTORY"];

/// Templates leave variables empty.
fn is_unset(name: &OsStr, value: &OsStr) -> bool {
    let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
    is_service_link(&name, &value) || (value.is_empty() && !MEANINGFUL_WHEN_EMPTY.contains(&&*name))
}

/// Whether Kubernetes set this variable for a Service in the namespace, whose name may start like a setting's.
fn is_service_link(name: &str, value: &str) -> bool {
    let is_port = |text: &str| text.parse::<u16>().is_ok();
    let is_protocol = |text: &str| ["TCP", "UDP", "SCTP"].iter().any(|protocol| protocol.eq_ignore_ascii_case(text));
    match name.split('_').collect::<Vec<_>>()[..] {
        [.., "SERVICE", "HOST"] => true,
        [.., "PORT", port, protocol] | [.., "PORT", port, protocol, "PROTO" | "PORT" | "ADDR"]
            if is_port(port) && is_protocol(protocol) =>
        {
            true
        }
        [.., "PORT"] if value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)) => true,
        _ => name.contains("_SERVICE_PORT") && is_port(value),
    }
}

/// The variables that count as set.
pub fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter(|(name, value)| !is_unset(name, value))
        .map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
}

/// Keeps `command` and its subcommands from reading the variables that count as unset.
pub fn skip_unset(command: clap::Command) -> clap::Command {
    let skipped = |name: &OsStr| std::env::var_os(name).is_some_and(|value| is_unset(name, &value));
    command
        .mut_args(|argument| if argument.get_env().is_some_and(skipped) { argument.env(None) } else { argument })
        .mut_subcommands(skip_unset)
}

/// Blames a bad value on the variable that held it. clap names only the flag, which the user may never have typed.
pub fn name_variable(error: &mut clap::Error, command: &clap::Command) {
    let text = |kind| error.get(kind).map(ContextValue::to_string);
    let (Some(flag), Some(value)) = (text(ContextKind::InvalidArg), text(ContextKind::InvalidValue)) else { return };
    let variable = command.get_arguments().find(|argument| argument.to_string() == flag).and_then(clap::Arg::get_env);
    if let Some(name) = variable.filter(|name| std::env::var_os(name).is_some_and(|held| held == *value)) {
        error.insert(ContextKind::InvalidArg, ContextValue::String(name.display().to_string()));
    }
}
