//! Reads typed values from a YAML tree. A wrong one is reported and read as absent, so that one run finds them all.

use super::hints::{self, Place};
use super::yaml::{Field, Kind, Value, Yaml};
use crate::rules::finding::Findings;
use crate::rules::{Capabilities, Origin};

/// Of a domain, key or name, which are copied into every rule below them.
const MAX_NAME_BYTES: usize = 1024;

pub struct Reader<'f> {
    pub file: Origin,
    pub lines: Lines,
    pub capabilities: Capabilities,
    pub findings: &'f mut Findings,
}

/// How the lines of the text being read lie in its file.
#[derive(Clone, Copy)]
pub enum Lines {
    After(usize),
    /// It is a quoted string on this line.
    AllOn(usize),
}

impl Reader<'_> {
    pub fn line(&self, line: usize) -> usize {
        match self.lines {
            Lines::After(offset) => offset + line,
            Lines::AllOn(line) => line,
        }
    }

    pub fn error(&mut self, line: usize, message: impl AsRef<str>, hint: impl AsRef<str>) {
        self.findings.error(self.file.at(self.line(line)), message, hint);
    }

    pub fn warn(&mut self, line: usize, message: impl AsRef<str>, hint: impl AsRef<str>) {
        self.findings.warn(self.file.at(self.line(line)), message, hint);
    }

    /// Reports a value that `field` cannot take.
    pub fn invalid<T>(&mut self, field: &Field<'_>, hint: impl AsRef<str>) -> Option<T> {
        let found = match &field.value.value {
            Value::Scalar(text, _) => &format!("`{text}`"),
            Value::List(items) if items.is_empty() => "an empty list",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
            Value::Null => "empty",
        };
        self.error(field.line, format!("`{}` cannot be {found}", field.name), hint);
        None
    }

    pub fn unknown(&mut self, field: &Field<'_>, place: Place) {
        let hint = hints::for_unknown_key(&field.name, field.value.text(), place);
        self.error(field.line, format!("unknown key `{}` in {}", field.name, place.name()), hint);
    }

    /// The fields of a mapping that must be there.
    pub fn mapping<'y, 't>(&mut self, yaml: &'y Yaml<'t>, place: Place, example: &str) -> Option<&'y [Field<'t>]> {
        if let Value::Map(fields) = &yaml.value {
            return Some(fields);
        }
        self.error(yaml.line, format!("{} must be a mapping", place.name()), format!("write it as `{example}`"));
        None
    }

    pub fn list<'y, 't>(&mut self, field: &'y Field<'t>) -> Option<&'y [Yaml<'t>]> {
        match &field.value.value {
            Value::List(items) => Some(items),
            Value::Null => None,
            _ => self.invalid(field, "it is a list: start each item with `- `, or put them in [ ]"),
        }
    }

    /// The scalar as it was typed. Null and the empty string are absent.
    pub fn scalar<'y>(&mut self, field: &'y Field<'_>) -> Option<&'y str> {
        match &field.value.value {
            Value::Scalar(text, _) => Some(&**text).filter(|text| !text.is_empty()),
            Value::Null => None,
            _ if field.name == "value" => {
                self.invalid(field, "list several under `values`; quote one that starts with [ or {")
            }
            _ => self.invalid(field, "it takes one value; quote one that starts with [ or {"),
        }
    }

    pub fn name(&mut self, field: &Field<'_>) -> Option<String> {
        let name = self.scalar(field)?;
        if name.len() > MAX_NAME_BYTES {
            self.error(field.line, format!("`{}` is longer than {MAX_NAME_BYTES} bytes", field.name), "shorten it");
            return None;
        }
        Some(name.into())
    }

    pub fn texts(&mut self, field: &Field<'_>) -> Option<Vec<String>> {
        let items = self.list(field)?;
        let text = |item: &Yaml<'_>| {
            if item.text().is_none() {
                let message = format!("an item of `{}` must be one value", field.name);
                self.error(item.line, message, "quote it if it is empty, `null` or contains `: `");
            }
            item.text().map(String::from)
        };
        Some(items.iter().filter_map(text).collect())
    }

    /// Takes YAML 1.1's words too, as Go does.
    pub fn flag(&mut self, field: &Field<'_>) -> Option<bool> {
        match self.scalar(field)?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => self.invalid(field, "write true or false"),
        }
    }

    pub fn number(&mut self, field: &Field<'_>, range: std::ops::RangeInclusive<u64>) -> Option<u64> {
        let text = self.scalar(field)?.trim().replace('_', "");
        let is_octal =
            text.len() > 1 && text.starts_with('0') && text.bytes().all(|digit| matches!(digit, b'0'..=b'7'));
        let number = match text.split_at_checked(2) {
            Some(("0x", digits)) => u64::from_str_radix(digits, 16),
            Some(("0o", digits)) => u64::from_str_radix(digits, 8),
            Some(("0b", digits)) => u64::from_str_radix(digits, 2),
            _ => u64::from_str_radix(&text, if is_octal { 8 } else { 10 }),
        };
        let Some(number) = number.ok().filter(|number| range.contains(number)) else {
            return self.invalid(field, format!("write a whole number from {} to {}", range.start(), range.end()));
        };
        if is_octal && text.parse() != Ok(number) {
            let message = format!("`{text}` is octal for {number}, as in envoyproxy/ratelimit");
            self.warn(field.line, message, "drop the leading zero");
        }
        Some(number)
    }

    /// One of `choices`, in any letter case.
    pub fn word<T: Copy>(&mut self, field: &Field<'_>, choices: &[(&str, T)]) -> Option<T> {
        let word = self.scalar(field)?;
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|&(_, choice)| choice);
        chosen.or_else(|| self.invalid(field, hints::for_unknown_word(word, choices.iter().map(|&(name, _)| name))))
    }

    pub fn variant<T: clap::ValueEnum + Copy>(&mut self, field: &Field<'_>) -> Option<T> {
        let named: Vec<_> =
            T::value_variants().iter().filter_map(|variant| Some((variant.to_possible_value()?, *variant))).collect();
        let choices: Vec<_> = named.iter().map(|(name, variant)| (name.get_name(), *variant)).collect();
        self.word(field, &choices)
    }

    pub fn metadata(&mut self, field: &Field<'_>) -> Option<serde_json::Map<String, serde_json::Value>> {
        match json(&field.value) {
            serde_json::Value::Object(map) => Some(map).filter(|map| !map.is_empty()),
            serde_json::Value::Null => None,
            _ => self.invalid(field, "it is a mapping, such as `metadata: {team: search}`"),
        }
    }
}

fn json(yaml: &Yaml<'_>) -> serde_json::Value {
    match &yaml.value {
        Value::Null => serde_json::Value::Null,
        Value::Scalar(text, Kind::Boolean) => text.eq_ignore_ascii_case("true").into(),
        Value::Scalar(text, Kind::Number) => text.parse().map_or_else(|_| (**text).into(), serde_json::Value::Number),
        Value::Scalar(text, _) => (**text).into(),
        Value::List(items) => items.iter().map(json).collect(),
        Value::Map(fields) => fields.iter().map(|field| (field.name.to_string(), json(&field.value))).collect(),
    }
}
