//! Plain HTTP calls: a new connection each, no proxy, no redirects, and any status is an answer.

use http::{HeaderMap, Request};
use serde_json::Value;

use super::PATIENCE;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

#[track_caller]
pub fn get(url: &str) -> Response {
    get_with(url, &[])
}

#[track_caller]
pub fn get_with(url: &str, headers: &[(&str, &str)]) -> Response {
    request("GET", url, headers, "")
}

#[track_caller]
pub fn post_json(url: &str, body: &Value) -> Response {
    request("POST", url, &[("content-type", "application/json")], body.to_string())
}

#[track_caller]
pub fn request(method: &str, url: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Response {
    try_request(method, url, headers, body).expect("an HTTP response")
}

/// For a server that may not be listening.
pub fn try_get(url: &str) -> Result<Response, ureq::Error> {
    try_request("GET", url, &[], "")
}

pub fn try_request(
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: impl AsRef<[u8]>,
) -> Result<Response, ureq::Error> {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).max_redirects(0);
    let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
    let request = Request::builder().method(method).uri(url);
    let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let response = match body.as_ref() {
        [] if matches!(method, "GET" | "HEAD" | "OPTIONS" | "DELETE") => agent.run(request.body(())?),
        bytes => agent.run(request.body(bytes)?),
    };
    let (head, mut body) = response?.into_parts();
    Ok(Response { status: head.status.as_u16(), headers: head.headers, body: body.read_to_string()? })
}
