//! The settings that choose which headers, body and metadata a response carries.

use http::HeaderName;

use crate::settings::BoolFlag;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Answers")]
pub struct ResponseSettings {
    /// Add a retry-after header to refusals
    #[arg(long, env = "RETRY_AFTER_HEADER", bool_default = true)]
    pub retry_after_header: bool,

    /// Give refusals a JSON body with the reason and the wait
    #[arg(long, env = "REFUSAL_BODY", bool_default = true)]
    pub refusal_body: bool,

    /// Add headers with the limit, what remains of it, and the seconds until it resets
    #[arg(long, env = "LIMIT_RESPONSE_HEADERS_ENABLED", bool_default = false)]
    pub limit_response_headers_enabled: bool,

    /// The name of the header with the limit
    #[arg(long, env = "LIMIT_LIMIT_HEADER", value_name = "NAME", value_parser = header_name,
          default_value = "RateLimit-Limit")]
    pub limit_limit_header: String,

    /// The name of the header with what remains
    #[arg(long, env = "LIMIT_REMAINING_HEADER", value_name = "NAME", value_parser = header_name,
          default_value = "RateLimit-Remaining")]
    pub limit_remaining_header: String,

    /// The name of the header with the seconds until the reset
    #[arg(long, env = "LIMIT_RESET_HEADER", value_name = "NAME", value_parser = header_name,
          default_value = "RateLimit-Reset")]
    pub limit_reset_header: String,

    /// Add headers with the limit and what remains of it for each unit, such as RateLimit-Remaining-Hours
    #[arg(long, env = "LIMIT_PER_UNIT_HEADERS_ENABLED", bool_default = false)]
    pub limit_per_unit_headers_enabled: bool,

    /// Add the limit, what remains and the reset to the request that Envoy sends upstream
    #[arg(long, env = "LIMIT_REQUEST_HEADERS_ENABLED", bool_default = false)]
    pub limit_request_headers_enabled: bool,

    /// The name of the upstream's header with the limit
    #[arg(long, env = "LIMIT_REQUEST_LIMIT_HEADER", value_name = "NAME", value_parser = header_name,
          default_value = "RateLimit-Limit")]
    pub limit_request_limit_header: String,

    /// The name of the upstream's header with what remains
    #[arg(long, env = "LIMIT_REQUEST_REMAINING_HEADER", value_name = "NAME", value_parser = header_name,
          default_value = "RateLimit-Remaining")]
    pub limit_request_remaining_header: String,

    /// The name of the upstream's header with the seconds until the reset
    #[arg(long, env = "LIMIT_REQUEST_RESET_HEADER", value_name = "NAME", value_parser = header_name,
          default_value = "RateLimit-Reset")]
    pub limit_request_reset_header: String,

    /// Add the request's descriptors and the matched rules' `metadata` to the dynamic metadata
    #[arg(long, env = "RESPONSE_DYNAMIC_METADATA", bool_default = false)]
    pub response_dynamic_metadata: bool,
}

fn header_name(text: &str) -> Result<String, http::header::InvalidHeaderName> {
    text.parse::<HeaderName>().map(|_| text.to_owned())
}
