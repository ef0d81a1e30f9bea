//! The metrics of the tokens that Redis missed in an outage.

use opentelemetry::KeyValue;

use super::{Instrument, Sources, counter, gauge};
use crate::limiter::{DropCause, OwedKind, OwedTotals};

pub(super) fn all(sources: &Sources) -> Vec<Instrument> {
    if sources.engine.stores().redis().is_none() && sources.engine.stores().global_redis().is_none() {
        return Vec::new();
    }
    let by_kind = |name, help, value: fn(OwedTotals) -> u64| {
        counter(name, help, move |s, out| {
            for kind in OwedKind::ALL {
                out.observe(value(s.engine.owed_totals(kind)), &[KeyValue::new("kind", kind.name())]);
            }
        })
    };
    vec![
        by_kind("owed_tokens_delivered", "Tokens that Redis missed and got later", |totals| totals.delivered),
        by_kind("owed_tokens_unknown", "Tokens that were sent once and never confirmed", |totals| totals.unknown),
        counter("owed_tokens_dropped", "Tokens that Redis missed and will never get", |s, out| {
            for kind in OwedKind::ALL {
                for (cause, tokens) in DropCause::ALL.into_iter().zip(s.engine.owed_totals(kind).dropped) {
                    out.observe(tokens, &[KeyValue::new("kind", kind.name()), KeyValue::new("cause", cause.name())]);
                }
            }
        }),
        gauge("owed_entries", "Buckets, slots and idempotent checks that Redis has yet to be told of", |s, out| {
            out.observe(s.engine.owed_entries() as u64, &[]);
        }),
    ]
}
