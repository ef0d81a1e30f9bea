//! One `ShouldRateLimit` call, from its message to its answer.

use std::task::{Context, Waker};

use bytes::Bytes;
use h2::server::SendResponse;
use http::HeaderMap;
use tonic::Status;

use super::backlog::Arrival;
use super::protocol;
use crate::api::body::{BodyError, MemoryPermit};
use crate::api::trace_headers::TraceHeaders;
use crate::api::wire::{self, DecodeError, ResponseSettings};
use crate::limiter::{InvalidRequest, Limiter, Rejection, Verdict};

/// A call whose message has arrived.
pub struct Call {
    headers: HeaderMap,
    message: Bytes,
    respond: SendResponse<Bytes>,
    _permit: MemoryPermit,
}

impl Call {
    /// If the body could not be read, or holds no message, it answers with the error and returns `None`.
    pub fn new(
        limiter: &Limiter,
        headers: HeaderMap,
        read: Result<(Bytes, MemoryPermit), BodyError>,
        mut respond: SendResponse<Bytes>,
    ) -> Option<Call> {
        let (cause, status) = match read.map(|(body, permit)| (protocol::unframe(body), permit)) {
            Ok((Ok(message), permit)) => return Some(Call { headers, message, respond, _permit: permit }),
            Ok((Err(status), _)) => (Rejection::Malformed, status),
            Err(error) => (error.into(), error.into()),
        };
        limiter.reject(cause);
        protocol::send_status(&mut respond, status);
        None
    }

    pub fn is_cancelled(&mut self) -> bool {
        self.respond.poll_reset(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    /// Ends a call whose answer nobody waits for. It returns the call instead if the limiter must still hear of it.
    pub fn shed(mut self, limiter: &Limiter) -> Option<Call> {
        if !wire::decode(&self.message).is_ok_and(|request| limiter.shed(&request)) {
            return Some(self);
        }
        protocol::send_status(&mut self.respond, Status::deadline_exceeded("overloaded: the call waited too long"));
        None
    }

    pub async fn decide(mut self, limiter: &Limiter, settings: &ResponseSettings, arrival: Arrival) {
        let carrier = TraceHeaders(&self.headers);
        let mut request = match wire::decode(&self.message) {
            Ok(request) => request,
            Err(error) => {
                limiter.reject(match error {
                    DecodeError::Malformed => Rejection::Malformed,
                    DecodeError::Invalid(_) => Rejection::Invalid,
                });
                return protocol::send_status(&mut self.respond, Status::invalid_argument(error.to_string()));
            }
        };
        (request.arrived, request.timeout) = (Some(arrival.at), arrival.timeout);
        request.carrier = Some(&carrier);
        let rules = limiter.rules();
        let status = match limiter.decide(&rules, &request).await {
            Ok(answer) => match answer.verdict {
                Verdict::Unavailable(fault) => Status::unavailable(fault.to_string()),
                _ => {
                    let body = wire::encode(&request, &answer, settings, protocol::PREFIX_BYTES);
                    // It fails only if the caller has gone.
                    return drop(protocol::send_message(&mut self.respond, body));
                }
            },
            Err(error @ InvalidRequest::RulesNotLoaded) => Status::unavailable(error.to_string()),
            Err(error) => Status::invalid_argument(error.to_string()),
        };
        protocol::send_status(&mut self.respond, status);
    }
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
