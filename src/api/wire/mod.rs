//! RateLimitService's two messages, to and from protobuf.

use bytes::Bytes;

use crate::bucket::Period;
use crate::limiter::{Answer, InvalidRequest, Request};

pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// `LIMIT_RESPONSE_HEADERS_ENABLED`, `LIMIT_{LIMIT,REMAINING,RESET}_HEADER`, `RESPONSE_DYNAMIC_METADATA`,
/// `RETRY_AFTER_HEADER`, `REFUSAL_BODY`.
#[derive(Clone, clap::Args)]
pub struct ResponseSettings {}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the message is not a RateLimitRequest")]
    Malformed,
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
}

/// A `RateLimitRequest`, borrowed from `message`. Its strings need not be UTF-8.
pub fn decode(_message: &[u8]) -> Result<Request<'_>, DecodeError> {
    todo!()
}

/// The period of a `RateLimitUnit` number.
pub fn override_unit(_number: u64) -> Result<Period, InvalidRequest> {
    todo!()
}

/// A `RateLimitResponse`.
pub fn encode(_request: &Request<'_>, _answer: &Answer<'_>, _settings: &ResponseSettings) -> Bytes {
    todo!()
}
