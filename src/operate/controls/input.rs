//! Reads the selectors, counts, times and reasons that operators and import files give. Each error names its input.

use std::fmt;

use jiff::Timestamp;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::bucket::MAX_COUNT;
use crate::controls::quoted;
use crate::operate::TargetEntry;
use crate::settings::parse;

const MAX_REASON_CHARS: usize = 256;

/// A selector's keys and values. In JSON it is an object, or a list of `key` and `value` as `inspect` takes.
#[derive(Clone, Default)]
pub struct SelectorEntries(pub Vec<(String, String)>);

impl Serialize for SelectorEntries {
    /// It writes a list, because an object would lose a repeated key, which must get its error.
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().cloned().map(|(key, value)| TargetEntry { key, value }))
    }
}

impl<'de> Deserialize<'de> for SelectorEntries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SelectorEntries::default())
    }
}

impl<'de> Visitor<'de> for SelectorEntries {
    type Value = SelectorEntries;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(r#"`entries` such as {"tenant": "acme"}"#)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, Value>()? {
            // Databases export numeric ids without quotes.
            let value = match value {
                Value::String(text) => text,
                Value::Number(number) if !number.is_f64() => number.to_string(),
                _ => return Err(A::Error::custom(format!("the value of the entry {} must be a string", quoted(&key)))),
            };
            self.0.push((key, value));
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(TargetEntry { key, value }) = list.next_element()? {
            self.0.push((key, value));
        }
        Ok(self)
    }
}

/// A whole number, with or without quotes. `field` is its name.
pub(super) fn count(field: &str, given: &Value) -> Result<u64, String> {
    let number = match given {
        Value::String(text) => text.trim().replace('_', "").parse::<u64>().ok().map(|number| number as f64),
        other => other.as_f64(),
    };
    // Every count in range is exact as a double.
    let valid = number.filter(|number| number.fract() == 0.0 && (0.0..=MAX_COUNT as f64).contains(number));
    valid.map(|number| number as u64).ok_or_else(|| {
        let text = given.as_str().map_or_else(|| given.to_string(), str::to_owned);
        format!("the {field} {} is not a whole number from 0 to {MAX_COUNT}", quoted(&text))
    })
}

/// A time with its offset from UTC, in microseconds since the Unix epoch.
pub(super) fn time(text: &str) -> Result<i64, String> {
    let time = text.trim().parse().map(Timestamp::as_microsecond);
    time.map_err(|_| {
        format!("`until` must be a time with an offset, such as 2027-01-08T17:00Z, and not {}", quoted(text))
    })
}

/// The end that `until` or `for` gives a control, which must be in the future.
pub(super) fn end(until: Option<&str>, duration: Option<&str>, now: i64) -> Result<Option<i64>, String> {
    match (until, duration) {
        (None, None) => Ok(None),
        (Some(_), Some(_)) => Err("give `until` or `for`, not both".into()),
        (Some(text), None) => match time(text)? {
            until if until <= now => Err(format!("`until` is {}, which has passed", quoted(text))),
            until => Ok(Some(until)),
        },
        (None, Some(text)) => {
            let not_a_duration =
                |_| format!("`for` must be a duration above zero, such as 7d, and not {}", quoted(text));
            let micros = parse::timeout(text).map_err(not_a_duration)?.as_micros() as i64;
            Ok(Some((now + micros) / 1000 * 1000))
        }
    }
}

pub fn reason(given: Option<String>) -> Result<Option<Box<str>>, String> {
    match given.filter(|text| !text.is_empty()) {
        Some(text) if text.chars().count() > MAX_REASON_CHARS => {
            Err(format!("the reason {} is longer than {MAX_REASON_CHARS} characters", quoted(&text)))
        }
        reason => Ok(reason.map(Into::into)),
    }
}
