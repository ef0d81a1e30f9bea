//! `/json`: RateLimitService's two messages in proto3's JSON mapping.

mod request;
mod response;

use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use http::StatusCode;
use prost::Message;

use super::{Carrier, Failure, Response, json, parse, status_of};
use crate::api::wire::{self, ResponseSettings};
use crate::limiter::{Limiter, Rejection, Request};

const EXAMPLE: &str = r#"{"domain": "api", "descriptors": [{"entries": [{"key": "tenant", "value": "acme"}]}]}"#;

pub(super) async fn answer(
    limiter: &Limiter,
    settings: &ResponseSettings,
    body: &[u8],
    carrier: &Carrier<'_>,
) -> Result<Response, Failure> {
    let parsed: request::JsonRequest = parse(limiter, body, EXAMPLE)?;
    let request = parsed.to_request().inspect_err(|_| limiter.reject(Rejection::Invalid))?;
    let request = Request { carrier: Some(carrier), ..request };
    let rules = limiter.rules();
    let answer = limiter.decide(&rules, &request).await?;
    let status = status_of(&answer)?;
    // By way of protobuf, so that what an answer holds is decided in one place.
    let message = RateLimitResponse::decode(wire::encode(&request, &answer, settings))
        .map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok(json(status, &response::to_json(message)))
}
