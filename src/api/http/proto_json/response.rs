//! A `RateLimitResponse` as JSON: camelCase names, and no field that has its default value.

use base64::prelude::{BASE64_STANDARD, Engine};
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitResponse;
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::{DescriptorStatus, RateLimit};
use envoy_types::pb::google::protobuf::{self, Struct, value::Kind};
use serde_json::Value;

use crate::api::wire::UnitPeriod;
use crate::limiter::Status;

/// `statuses` supplies each limit's `unit_multiplier`, which the generated types lack.
pub fn to_json(response: RateLimitResponse, statuses: &[Status<'_>]) -> Value {
    let code = response.overall_code().as_str_name();
    let multipliers = statuses.iter().map(|status| UnitPeriod::of_limit(&status.limit?.1)?.multiplier);
    let headers = response.response_headers_to_add.into_iter();
    let headers = headers.map(|header| message([("key", header.key.into()), ("value", header.value.into())]));
    message([
        ("overallCode", code.into()),
        ("statuses", response.statuses.into_iter().zip(multipliers).map(status).collect()),
        ("responseHeadersToAdd", headers.collect()),
        ("rawBody", BASE64_STANDARD.encode(response.raw_body).into()),
        ("dynamicMetadata", response.dynamic_metadata.map(structure).into()),
    ])
}

fn status((status, multiplier): (DescriptorStatus, Option<u64>)) -> Value {
    message([
        ("code", status.code().as_str_name().into()),
        ("currentLimit", status.current_limit.map(|current| limit(current, multiplier)).into()),
        ("limitRemaining", status.limit_remaining.into()),
        // Resets are whole seconds.
        ("durationUntilReset", status.duration_until_reset.map(|reset| format!("{}s", reset.seconds)).into()),
    ])
}

fn limit(limit: RateLimit, multiplier: Option<u64>) -> Value {
    let unit = (limit.unit != 0).then(|| limit.unit().as_str_name());
    message([
        ("name", limit.name.into()),
        ("requestsPerUnit", limit.requests_per_unit.into()),
        ("unit", unit.into()),
        ("unitMultiplier", multiplier.into()),
    ])
}

fn message<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let is_default =
        |value: &Value| value.is_null() || *value == 0 || *value == "" || value.as_array().is_some_and(Vec::is_empty);
    fields.into_iter().filter(|(_, value)| !is_default(value)).collect()
}

fn structure(structure: Struct) -> Value {
    structure.fields.into_iter().map(|(name, field)| (name, value(field))).collect()
}

fn value(field: protobuf::Value) -> Value {
    match field.kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        // Without the `.0`, which readers that expect an integer refuse.
        Some(Kind::NumberValue(number)) if number as i64 as f64 == number => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::BoolValue(flag)) => flag.into(),
        Some(Kind::StructValue(inner)) => structure(inner),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(value).collect(),
    }
}
