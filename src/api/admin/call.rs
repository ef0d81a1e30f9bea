//! What an operator can ask, and how it is written in HTTP.

use http::{Method, StatusCode, Uri};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use url::form_urlencoded;

use super::Failure;
use crate::fleet::{MAX_ROWS, Position};

pub const DEFAULT_ROWS: usize = 10;

const PATHS: &str = "GET /, /rlconfig, /api/status or /api/top, or POST /api/inspect, /api/reset or /api/mode";

/// A domain may be left out while only one is loaded; `Status` then covers them all.
pub enum Call {
    Status { domain: Option<String> },
    Top { domain: Option<String>, limit: usize },
    Inspect(Target),
    Reset(Target),
    Mode(Turn),
}

/// A descriptor. It travels in a body, so that its values stay out of proxies' logs.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Target {
    pub domain: Option<String>,
    pub entries: Vec<TargetEntry>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TargetEntry {
    pub key: String,
    pub value: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Turn {
    pub domain: Option<String>,
    pub mode: Position,
}

impl Call {
    pub(super) fn from_http(method: &Method, uri: &Uri, body: &[u8]) -> Result<Call, Failure> {
        let parameter = |wanted: &str| {
            let mut query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
            query.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
        };
        match (method, uri.path()) {
            (&Method::GET, "/api/status") => Ok(Call::Status { domain: parameter("domain") }),
            (&Method::GET, "/api/top") => {
                let limit = parameter("limit").map_or(Ok(DEFAULT_ROWS), |text| Call::parse_rows(&text));
                let limit = limit.map_err(|error| Failure::bad_request(format!("limit: {error}")))?;
                Ok(Call::Top { domain: parameter("domain"), limit })
            }
            (&Method::POST, "/api/inspect") => parse(body).map(Call::Inspect),
            (&Method::POST, "/api/reset") => parse(body).map(Call::Reset),
            (&Method::POST, "/api/mode") => parse(body).map(Call::Mode),
            _ => Err(Failure::new(StatusCode::NOT_FOUND, format!("no such request; {PATHS}"))),
        }
    }

    /// The method, the path with its query, and the body.
    pub fn to_http(&self) -> (Method, String, String) {
        let get = |path: &str, domain: &Option<String>, limit: Option<usize>| {
            let mut query = form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(domain.iter().map(|domain| ("domain", domain)));
            query.extend_pairs(limit.map(|limit| ("limit", limit.to_string())));
            (Method::GET, format!("{path}?{}", query.finish()), String::new())
        };
        let post = |path: &str, body: serde_json::Value| (Method::POST, path.to_owned(), body.to_string());
        match self {
            Call::Status { domain } => get("/api/status", domain, None),
            Call::Top { domain, limit } => get("/api/top", domain, Some(*limit)),
            Call::Inspect(target) => post("/api/inspect", serde_json::json!(target)),
            Call::Reset(target) => post("/api/reset", serde_json::json!(target)),
            Call::Mode(turn) => post("/api/mode", serde_json::json!(turn)),
        }
    }

    pub fn parse_rows(text: &str) -> Result<usize, String> {
        let rows = text.parse().ok().filter(|rows| (1..=MAX_ROWS).contains(rows));
        rows.ok_or_else(|| format!("expected a number from 1 to {MAX_ROWS}"))
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(body).map_err(Failure::bad_request)
}
