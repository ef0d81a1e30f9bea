//! The second pass: builds the tree.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{Budget, Fault, Field, Kind, Value, Yaml};

const MERGE_KEY: &str = "<<";

/// The first so many `documents` of `text`, whose nodes are of these `kinds`.
pub fn build<'t>(
    text: &'t str,
    kinds: Vec<Kind>,
    documents: usize,
    budget: &mut Budget,
    faults: &mut Vec<Fault>,
) -> Result<Vec<Yaml<'t>>, serde_yaml::Error> {
    let line_ends = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
    let mut builder = Builder { text, line_ends, kinds: kinds.into_iter(), line: 1, budget, faults };
    serde_yaml::Deserializer::from_str(text).take(documents).map(|document| builder.deserialize(document)).collect()
}

struct Builder<'t, 'b> {
    text: &'t str,
    line_ends: Vec<usize>,
    kinds: std::vec::IntoIter<Kind>,
    /// Of the last scalar that is a slice of `text`, which the others take.
    line: usize,
    budget: &'b mut Budget,
    faults: &'b mut Vec<Fault>,
}

impl<'t> DeserializeSeed<'t> for &mut Builder<'t, '_> {
    type Value = Yaml<'t>;

    fn deserialize<D: Deserializer<'t>>(self, deserializer: D) -> Result<Yaml<'t>, D::Error> {
        let kind = match self.kinds.next().unwrap_or(Kind::Null) {
            Kind::Collection => return deserializer.deserialize_any(self),
            Kind::Null => {
                deserializer.deserialize_ignored_any(de::IgnoredAny)?;
                return Ok(Yaml { line: self.line, value: Value::Null });
            }
            kind => kind,
        };
        let text = deserializer.deserialize_str(AsTyped)?;
        if kind != Kind::Text {
            self.budget.spend_text(&text)?;
        }
        if let Cow::Borrowed(slice) = text {
            let offset = slice.as_ptr().addr().saturating_sub(self.text.as_ptr().addr());
            self.line = 1 + self.line_ends.partition_point(|&end| end < offset);
        }
        Ok(Yaml { line: self.line, value: Value::Scalar(text, kind) })
    }
}

impl<'t> Visitor<'t> for &mut Builder<'t, '_> {
    type Value = Yaml<'t>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a mapping")
    }

    fn visit_seq<A: SeqAccess<'t>>(self, mut access: A) -> Result<Yaml<'t>, A::Error> {
        let line = self.line;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(&mut *self)? {
            items.push(item);
        }
        items.shrink_to_fit();
        Ok(Yaml { line, value: Value::List(items) })
    }

    fn visit_map<A: MapAccess<'t>>(self, mut access: A) -> Result<Yaml<'t>, A::Error> {
        let mut fields = Vec::new();
        while let Some(Yaml { line, value: key }) = access.next_key_seed(&mut *self)? {
            let value = access.next_value_seed(&mut *self)?;
            match key {
                Value::Scalar(name, _) => fields.push(Field { name, line, value }),
                _ => self.fault(line, "a key must be a word".into(), "quote a value that starts with { or ["),
            }
        }
        let line = fields.first().map_or(self.line, |field| field.line);
        Ok(Yaml { line, value: Value::Map(self.merged(fields)) })
    }
}

impl<'t> Builder<'t, '_> {
    /// A mapping's own keys beat merged ones, and an earlier merged one beats a later.
    fn merged(&mut self, fields: Vec<Field<'t>>) -> Vec<Field<'t>> {
        let mut distinct = Distinct { fields: Vec::with_capacity(fields.len()), names: HashSet::new() };
        let mut inherited = Vec::new();
        for field in fields {
            if field.name != MERGE_KEY {
                if let Err(Field { name, line, .. }) = distinct.add(field) {
                    self.fault(line, format!("`{name}` is repeated"), "keep one; a new list item starts with `- `");
                }
                continue;
            }
            let sources = if let Value::List(sources) = field.value.value { sources } else { vec![field.value] };
            for source in sources {
                match source.value {
                    Value::Map(fields) => inherited.extend(fields),
                    _ => self.fault(field.line, "`<<` merges mappings only".into(), "write `<<: *anchor`"),
                }
            }
        }
        inherited.into_iter().for_each(|field| drop(distinct.add(field)));
        distinct.fields
    }

    fn fault(&mut self, line: usize, message: String, hint: &'static str) {
        self.faults.push(Fault { line, message, hint });
    }
}

/// Fields with different names. The first few are compared directly, which is all that most mappings have.
struct Distinct<'t> {
    fields: Vec<Field<'t>>,
    names: HashSet<Cow<'t, str>>,
}

impl<'t> Distinct<'t> {
    const FEW: usize = 16;

    fn add(&mut self, field: Field<'t>) -> Result<(), Field<'t>> {
        let is_early = self.fields.iter().take(Self::FEW).any(|known| known.name == field.name);
        if is_early || self.fields.len() >= Self::FEW && !self.names.insert(field.name.clone()) {
            return Err(field);
        }
        self.fields.push(field);
        Ok(())
    }
}

struct AsTyped;

impl<'t> Visitor<'t> for AsTyped {
    type Value = Cow<'t, str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a scalar")
    }

    fn visit_borrowed_str<E>(self, text: &'t str) -> Result<Self::Value, E> {
        Ok(text.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }
}
