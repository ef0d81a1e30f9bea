//! The HTTP port: checks as JSON, health and metrics.

mod check;
mod intake;
mod metrics;
mod proto_json;

use std::rc::Rc;

use http::header::ALLOW;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use hyper::body::Incoming;
use opentelemetry::propagation::Extractor;

pub use intake::{Intake, IntakeError};
pub use metrics::Metrics;

use super::grpc::Health;
use super::reply::{Failure, json, respond};
pub use super::reply::{Response, text};
use super::wire::ResponseSettings;
use crate::limiter::{Answer, InvalidRequest, Limiter, Rejection, Verdict};

/// One thread's HTTP front end.
pub struct HttpApi {
    pub limiter: Rc<Limiter>,
    pub intake: Rc<Intake>,
    pub response: ResponseSettings,
    pub health: Health,
    pub metrics: Metrics,
}

impl HttpApi {
    pub async fn handle(&self, request: http::Request<Incoming>) -> Response {
        self.route(request).await.unwrap_or_else(|failure| {
            let mut response = failure.response();
            if failure.status == StatusCode::METHOD_NOT_ALLOWED {
                response.headers_mut().insert(ALLOW, HeaderValue::from_static("POST"));
            }
            response
        })
    }

    async fn route(&self, request: http::Request<Incoming>) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        let carrier = Carrier(&head.headers);
        let shed = |&error: &IntakeError| self.limiter.reject(error.into());
        match head.uri.path() {
            "/v1/check" if head.method == Method::POST => {
                let (body, _held) = self.intake.read(body, 0).await.inspect_err(shed)?;
                check::answer(&self.limiter, &body, &carrier).await
            }
            "/v1/check" => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "send the check with POST")),
            // envoyproxy/ratelimit takes any method here.
            "/json" => {
                let (body, _held) = self.intake.read(body, 0).await.inspect_err(shed)?;
                proto_json::answer(&self.limiter, &self.response, &body, &carrier).await
            }
            "/healthcheck" if self.health.is_serving() => Ok(text(StatusCode::OK, "OK")),
            "/healthcheck" => Ok(text(StatusCode::INTERNAL_SERVER_ERROR, "shutting down")),
            "/metrics" => Ok(self.metrics.respond().await),
            _ => Err(Failure::new(StatusCode::NOT_FOUND, "the paths are /v1/check, /json, /healthcheck and /metrics")),
        }
    }
}

impl From<InvalidRequest> for Failure {
    fn from(error: InvalidRequest) -> Failure {
        Failure::bad_request(error)
    }
}

impl From<IntakeError> for Failure {
    fn from(error: IntakeError) -> Failure {
        let status = match error {
            IntakeError::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            IntakeError::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
            IntakeError::TooSlow(_) => StatusCode::REQUEST_TIMEOUT,
            IntakeError::Broken => StatusCode::BAD_REQUEST,
        };
        Failure::new(status, error)
    }
}

fn status_of(answer: &Answer<'_>) -> Result<StatusCode, Failure> {
    match answer.verdict {
        Verdict::Allowed => Ok(StatusCode::OK),
        Verdict::Refused => Ok(StatusCode::TOO_MANY_REQUESTS),
        Verdict::Unavailable(fault) => Err(Failure::new(StatusCode::SERVICE_UNAVAILABLE, fault)),
    }
}

/// `example` shows the caller what was expected.
fn parse<'a, T: serde::Deserialize<'a>>(limiter: &Limiter, body: &'a [u8], example: &str) -> Result<T, Failure> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(body).map_err(|error| {
        limiter.reject(Rejection::Malformed);
        Failure::bad_request(format!("{error}; send JSON such as {example}"))
    })
}

/// A call's headers, in which a tracer finds the caller's span.
pub struct Carrier<'a>(pub &'a HeaderMap);

impl Extractor for Carrier<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(http::HeaderName::as_str).collect()
    }
}
