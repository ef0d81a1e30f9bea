//! Where the rules are, and the settings that change how they are read.

use std::path::PathBuf;

use crate::settings::BoolFlag;

// The settings of the rule loader. A doc comment here would become the help text of each command.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Rules")]
pub struct RuleSettings {
    /// A rule file, or a folder of them [default: the RUNTIME_* folder if one is set, else config]
    #[arg(long, env = "RULES", value_name = "PATH")]
    pub rules: Option<PathBuf>,

    /// Without --rules, rules are read from ROOT/SUBDIRECTORY/APPDIRECTORY [default: /srv/runtime_data/current]
    #[arg(long, env = "RUNTIME_ROOT", value_name = "ROOT")]
    pub runtime_root: Option<String>,

    /// See --runtime-root
    #[arg(long, env = "RUNTIME_SUBDIRECTORY", value_name = "SUBDIRECTORY")]
    pub runtime_subdirectory: Option<String>,

    /// See --runtime-root [default: config]
    #[arg(long, env = "RUNTIME_APPDIRECTORY", value_name = "APPDIRECTORY")]
    pub runtime_appdirectory: Option<String>,

    /// Also read files such as config.yaml beside the RUNTIME_* folder. Edits are noticed either way
    #[arg(long, env = "RUNTIME_WATCH_ROOT", bool_default = true)]
    pub runtime_watch_root: bool,

    /// Start even if there are no rules yet
    #[arg(long, env = "FORCE_START_WITHOUT_INITIAL_CONFIG", bool_default = false)]
    pub force_start_without_initial_config: bool,

    /// Let several files add rules to one domain
    #[arg(long, env = "MERGE_DOMAIN_CONFIG", bool_default = false)]
    pub merge_domain_config: bool,

    /// Text put before every Redis key
    #[arg(long, env = "CACHE_KEY_PREFIX", value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub cache_key_prefix: String,

    /// Make a rate_limit's month the UTC calendar month, not 30 days
    #[arg(long, env = "USE_CALENDAR_MONTH_RATE_LIMIT", bool_default = false)]
    pub use_calendar_month_rate_limit: bool,
}

impl Default for RuleSettings {
    fn default() -> Self {
        RuleSettings {
            rules: None,
            runtime_root: None,
            runtime_subdirectory: None,
            runtime_appdirectory: None,
            runtime_watch_root: true,
            force_start_without_initial_config: false,
            merge_domain_config: false,
            cache_key_prefix: String::new(),
            use_calendar_month_rate_limit: false,
        }
    }
}

/// The features that the service is configured for, and that rules may therefore use.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Without it, `scope: global` is a load error.
    pub global_redis: bool,
}

impl Capabilities {
    pub const ALL: Capabilities = Capabilities { global_redis: true };
}
