//! Encodes the response's `dynamic_metadata`, a `google.protobuf.Struct`.

use serde_json::{Map, Value, json};

use super::UnitPeriod;
use super::fields::{list_value, map_entry, structure, value};
use super::writer::Writer;
use crate::limiter::{Answer, Descriptor, Request, ceil_millis};

/// With `echo`, which `RESPONSE_DYNAMIC_METADATA` sets, it adds the request and the matched rules' `metadata`.
pub fn write(out: &mut Writer, request: &Request<'_>, answer: &Answer<'_>, echo: bool) {
    field(out, "rule_version", |out| number(out, answer.rule_version() as f64));
    if let Some(refusal) = &answer.refusal {
        field(out, "rule_id", |out| out.text(value::STRING, &refusal.rule.id));
        if let Some(wait) = refusal.retry_after {
            field(out, "retry_after_ms", |out| number(out, ceil_millis(wait) as f64));
        }
        field(out, "shadow", |out| write_value(out, &Value::Bool(refusal.shadow)));
    }
    if echo {
        fields(out, &echoed(request, answer));
    }
}

fn echoed(request: &Request<'_>, answer: &Answer<'_>) -> Map<String, Value> {
    let mut echoed = Map::new();
    echoed.insert("domain".into(), String::from_utf8_lossy(request.domain).into());
    let descriptors = request.descriptors.iter().map(|descriptor| echoed_descriptor(descriptor, answer));
    echoed.insert("descriptors".into(), descriptors.collect());
    if request.hits != 0 {
        echoed.insert("hitsAddend".into(), request.hits.into());
    }
    let mut merged = Map::new();
    let passed = answer.statuses.iter().filter(|status| !status.over_limit);
    passed.filter_map(|status| status.rate_limit?.metadata.as_ref()).for_each(|metadata| merge(&mut merged, metadata));
    if !merged.is_empty() {
        echoed.insert("metadata".into(), merged.into());
    }
    echoed
}

fn echoed_descriptor(descriptor: &Descriptor<'_>, answer: &Answer<'_>) -> Value {
    let entries = descriptor.entries.iter().map(|&entry| {
        let value = answer.domain.map_or_else(|| String::from_utf8_lossy(entry.value), |domain| domain.shown(entry));
        format!("{}={value}", String::from_utf8_lossy(entry.key))
    });
    let mut echoed = json!({ "entries": entries.collect::<Value>() });
    if let Some(limit) = descriptor.limit
        && let Some(UnitPeriod { unit, multiplier }) = UnitPeriod::new(limit.period)
    {
        let multiplier = multiplier.map(|times| format!(" unit_multiplier:{{value:{times}}}")).unwrap_or_default();
        echoed["limit"] = format!("requests_per_unit:{} unit:{}{multiplier}", limit.count, unit.as_str_name()).into();
    }
    if let Some(hits) = descriptor.hits {
        echoed["hitsAddend"] = hits.into();
    }
    echoed
}

/// The first value of a key wins, and maps merge.
fn merge(into: &mut Map<String, Value>, from: &Map<String, Value>) {
    for (key, new) in from {
        match (into.get_mut(key), new) {
            (Some(Value::Object(into)), Value::Object(from)) => merge(into, from),
            (Some(_), _) => {}
            (None, _) => drop(into.insert(key.clone(), new.clone())),
        }
    }
}

fn fields(out: &mut Writer, map: &Map<String, Value>) {
    for (key, item) in map {
        field(out, key, |out| write_value(out, item));
    }
}

fn field(out: &mut Writer, key: &str, write: impl FnOnce(&mut Writer)) {
    out.nested(structure::FIELDS, |out| {
        out.text(map_entry::KEY, key);
        out.nested(map_entry::VALUE, write);
    });
}

fn number(out: &mut Writer, number: f64) {
    prost::encoding::double::encode(value::NUMBER, &number, &mut out.0);
}

fn write_value(out: &mut Writer, item: &Value) {
    match item {
        Value::Null => prost::encoding::int32::encode(value::NULL, &0, &mut out.0),
        Value::Number(item) => number(out, item.as_f64().unwrap_or_default()),
        Value::String(item) => out.text(value::STRING, item),
        Value::Bool(item) => prost::encoding::bool::encode(value::BOOL, item, &mut out.0),
        Value::Object(map) => out.nested(value::STRUCT, |out| fields(out, map)),
        Value::Array(items) => out.nested(value::LIST, |out| {
            items.iter().for_each(|item| out.nested(list_value::VALUES, |out| write_value(out, item)))
        }),
    }
}
