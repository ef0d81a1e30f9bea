//! The response's `dynamic_metadata`, a `google.protobuf.Struct`.

use serde_json::{Map, Value, json};

use super::request::UNITS;
use super::writer::Writer;
use crate::limiter::{Answer, Descriptor, Request, ceil_millis};

/// `echo` adds what `RESPONSE_DYNAMIC_METADATA` asks for.
pub fn write(out: &mut Writer, request: &Request<'_>, answer: &Answer<'_>, echo: bool) {
    field(out, "rule_version", |out| number(out, answer.rule_version() as f64));
    if let Some(refusal) = &answer.refusal {
        field(out, "rule_id", |out| out.text(3, &refusal.rule.id));
        if let Some(wait) = refusal.retry_after {
            field(out, "retry_after_ms", |out| number(out, ceil_millis(wait) as f64));
        }
        field(out, "shadow", |out| value(out, &Value::Bool(refusal.shadow)));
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
    if let Some(limit) = descriptor.limit {
        let unit =
            UNITS.iter().find(|(_, period)| *period == limit.unit).map_or("UNKNOWN", |(unit, _)| unit.as_str_name());
        echoed["limit"] = format!("requests_per_unit:{} unit:{unit}", limit.count).into();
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
        field(out, key, |out| value(out, item));
    }
}

fn field(out: &mut Writer, key: &str, write_value: impl FnOnce(&mut Writer)) {
    out.nested(1, |out| {
        out.text(1, key);
        out.nested(2, write_value);
    });
}

fn number(out: &mut Writer, number: f64) {
    prost::encoding::double::encode(2, &number, &mut out.0);
}

fn value(out: &mut Writer, item: &Value) {
    match item {
        Value::Null => prost::encoding::int32::encode(1, &0, &mut out.0),
        Value::Number(item) => number(out, item.as_f64().unwrap_or_default()),
        Value::String(item) => out.text(3, item),
        Value::Bool(item) => prost::encoding::bool::encode(4, item, &mut out.0),
        Value::Object(map) => out.nested(5, |out| fields(out, map)),
        Value::Array(items) => out.nested(6, |out| items.iter().for_each(|item| out.nested(1, |out| value(out, item)))),
    }
}
