//! The gRPC port: RateLimitService, health and reflection.

mod codec;
mod standard;

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};
use http_body_util::Full;
use hyper::body::Incoming;
use tonic::Status;
use tonic::body::Body;

pub use standard::StandardServices;

use super::body::{BodyError, BodyReader};
use super::trace_headers::TraceHeaders;
use super::wire::{self, DecodeError, ResponseSettings};
use crate::limiter::{Limiter, Rejection, Verdict};

const SHOULD_RATE_LIMIT: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// One thread's gRPC front end.
pub struct GrpcApi {
    pub limiter: Rc<Limiter>,
    pub body_reader: Rc<BodyReader>,
    pub response: ResponseSettings,
    pub standard: StandardServices,
}

impl GrpcApi {
    pub async fn handle(self: Rc<Self>, request: http::Request<Incoming>) -> Result<http::Response<Body>, Infallible> {
        if request.uri().path() != SHOULD_RATE_LIMIT {
            return Ok(Box::pin(self.standard.handle(request)).await);
        }
        let (head, body) = request.into_parts();
        let (frame, _permit) = match self.body_reader.read(body, codec::PREFIX_BYTES).await {
            Ok(read) => read,
            Err(error) => {
                self.limiter.reject(error.into());
                return Ok(Status::from(error).into_http());
            }
        };
        let request = http::Request::from_parts(head, Full::new(frame));
        // tonic answers a bad frame itself, without calling the method.
        let method_called = Cell::new(false);
        let method = codec::Unary(|call| {
            method_called.set(true);
            self.should_rate_limit(call)
        });
        let response = codec::server().unary(method, request).await;
        if !method_called.get() {
            self.limiter.reject(Rejection::Malformed);
        }
        Ok(response)
    }

    fn should_rate_limit(
        &self,
        call: tonic::Request<Bytes>,
    ) -> impl Future<Output = Result<tonic::Response<Bytes>, Status>> {
        let (metadata, _, message) = call.into_parts();
        let headers = metadata.into_headers();
        async move {
            let carrier = TraceHeaders(&headers);
            let mut request = wire::decode(&message).map_err(|error| self.undecodable(error))?;
            request.timeout = timeout(&headers);
            request.carrier = Some(&carrier);
            let rules = self.limiter.rules();
            let answer = self.limiter.decide(&rules, &request).await.map_err(invalid)?;
            match answer.verdict {
                Verdict::Unavailable(fault) => Err(Status::unavailable(fault.to_string())),
                _ => Ok(tonic::Response::new(wire::encode(&request, &answer, &self.response))),
            }
        }
    }

    fn undecodable(&self, error: DecodeError) -> Status {
        self.limiter.reject(match error {
            DecodeError::Malformed => Rejection::Malformed,
            DecodeError::Invalid(_) => Rejection::Invalid,
        });
        invalid(error)
    }
}

fn invalid(error: impl std::error::Error) -> Status {
    Status::invalid_argument(error.to_string())
}

impl From<BodyError> for Status {
    fn from(error: BodyError) -> Status {
        let code = match error {
            BodyError::TooLarge | BodyError::Overloaded => tonic::Code::ResourceExhausted,
            BodyError::TooSlow(_) => tonic::Code::DeadlineExceeded,
            BodyError::Broken => tonic::Code::Cancelled,
        };
        Status::new(code, error.to_string())
    }
}

/// `grpc-timeout` is a count and a letter for its unit. A malformed one is no reason to fail the call.
fn timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get(&GRPC_TIMEOUT)?.as_bytes().split_last()?;
    let count = u64::from(str::from_utf8(digits).ok()?.parse::<u32>().ok()?);
    match unit {
        b'H' => Some(Duration::from_secs(count * 3600)),
        b'M' => Some(Duration::from_secs(count * 60)),
        b'S' => Some(Duration::from_secs(count)),
        b'm' => Some(Duration::from_millis(count)),
        b'u' => Some(Duration::from_micros(count)),
        b'n' => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grpc_timeout_is_read_in_every_unit() {
        let read = |text: &str| timeout(&HeaderMap::from_iter([(GRPC_TIMEOUT.clone(), text.parse().unwrap())]));
        let forms =
            [("2H", "2h"), ("3M", "3m"), ("99999999S", "99999999s"), ("20m", "20ms"), ("7u", "7us"), ("9n", "9ns")];
        for (text, expected) in forms {
            assert_eq!(read(text), Some(humantime::parse_duration(expected).unwrap()), "{text}");
        }
        for text in ["", "m", "20", "-1m", "1.5S", "20ms", "99999999999999999999H"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
