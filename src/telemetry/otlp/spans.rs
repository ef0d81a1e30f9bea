//! A span for each traced call, made once it is answered. It holds nothing that came from the request.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::trace::SdkTracer;

use super::parent;
use crate::limiter::{Answer, Observer, Request, Verdict, ceil_millis};
use crate::rules::RuleSet;
use crate::telemetry::observer::request_outcome;

const NAME: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";

/// The [`Observer`] that records a span for each traced call.
pub struct SpanObserver {
    tracer: SdkTracer,
    follows_caller: bool,
}

impl SpanObserver {
    pub fn new(tracer: SdkTracer, follows_caller: bool) -> SpanObserver {
        SpanObserver { tracer, follows_caller }
    }
}

impl Observer for SpanObserver {
    fn decided(&self, _rules: &Arc<RuleSet>, request: &Request<'_>, answer: &Answer<'_>, elapsed: Duration) {
        let parent = request.carrier.map_or_else(Context::new, parent::find);
        if self.follows_caller && !parent.span().span_context().is_sampled() {
            return;
        }
        let now = SystemTime::now();
        let builder = SpanBuilder::from_name(NAME).with_kind(SpanKind::Server).with_start_time(now - elapsed);
        let mut span = builder.start_with_context(&self.tracer, &parent);
        if span.is_recording() {
            describe(&mut span, answer);
        }
        span.end_with_timestamp(now);
    }
}

fn describe(span: &mut impl Span, answer: &Answer<'_>) {
    let number = |key, value: u64| KeyValue::new(key, i64::try_from(value).unwrap_or(i64::MAX));
    span.set_attributes([
        KeyValue::new("tidegate.outcome", request_outcome(answer).name()),
        number("tidegate.descriptors", answer.statuses.len() as u64),
    ]);
    if let Some(domain) = answer.domain {
        span.set_attribute(KeyValue::new("tidegate.domain", domain.name.clone()));
        span.set_attribute(number("tidegate.rule_version", domain.version));
    }
    if let Some(refusal) = answer.refusal {
        span.set_attribute(KeyValue::new("tidegate.rule", refusal.rule.id.clone()));
        span.set_attribute(KeyValue::new("tidegate.reason", refusal.reason.name()));
        span.set_attributes(refusal.retry_after.map(|wait| number("tidegate.retry_after_ms", ceil_millis(wait))));
    }
    if let Some((fault, _)) = answer.buckets.iter().find_map(|bucket| bucket.failure) {
        span.set_attribute(KeyValue::new("tidegate.store_failure", fault.name()));
    }
    if let Verdict::Unavailable(fault) = answer.verdict {
        span.set_status(Status::error(fault.to_string()));
    }
}
