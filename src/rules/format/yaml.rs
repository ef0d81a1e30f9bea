//! Turns YAML into a plain tree that keeps each scalar as it was typed, and its line.
//!
//! The parser gives either a scalar's type or its text, and must be told which before it shows what comes next. So a
//! first pass learns the kind of every node, and a second asks for the text.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::hash::Hasher;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

/// Both count an alias as all that it stands for, and are shared by the files of a load.
const MAX_NODES: usize = 8_000_000;
const MAX_TEXT_BYTES: usize = 128 << 20;
const MERGE_KEY: &str = "<<";

#[derive(Debug)]
pub struct Yaml<'t> {
    pub line: usize,
    pub value: Value<'t>,
}

#[derive(Debug)]
pub enum Value<'t> {
    Null,
    Scalar(Cow<'t, str>, Kind),
    List(Vec<Yaml<'t>>),
    /// With merge keys applied.
    Map(Vec<Field<'t>>),
}

#[derive(Debug)]
pub struct Field<'t> {
    pub name: Cow<'t, str>,
    pub line: usize,
    pub value: Yaml<'t>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Boolean,
    Number,
    Text,
    Collection,
}

pub struct Fault {
    pub line: usize,
    pub message: String,
    pub hint: &'static str,
}

/// What a load has used of its bounds.
#[derive(Default)]
pub struct Budget {
    nodes: usize,
    text_bytes: usize,
}

impl<'t> Yaml<'t> {
    pub fn text(&self) -> Option<&str> {
        if let Value::Scalar(text, _) = &self.value { Some(text) } else { None }
    }

    pub fn fields(&self) -> &[Field<'t>] {
        if let Value::Map(fields) = &self.value { fields } else { &[] }
    }

    pub fn get(&self, name: &str) -> Option<&Yaml<'t>> {
        self.fields().iter().find(|field| field.name == name).map(|field| &field.value)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Feeds everything but layout and comments, the same way on every platform.
    pub fn digest(&self, hasher: &mut impl Hasher) {
        let mut write = |mark: u8, length: usize, text: &str| {
            hasher.write(&(u64::from(mark) << 56 | length as u64).to_le_bytes());
            hasher.write(text.as_bytes());
        };
        match &self.value {
            Value::Null => write(0, 0, ""),
            Value::Scalar(text, _) => write(1, text.len(), text),
            Value::List(items) => {
                write(2, items.len(), "");
                items.iter().for_each(|item| item.digest(hasher));
            }
            Value::Map(fields) => {
                write(3, fields.len(), "");
                fields.iter().for_each(|field| write(4, field.name.len(), &field.name));
                fields.iter().for_each(|field| field.value.digest(hasher));
            }
        }
    }
}

/// The documents of `text` up to the first that is not YAML. What is wrong goes to `faults`.
pub fn parse<'t>(text: &'t str, budget: &mut Budget, faults: &mut Vec<Fault>) -> Vec<Yaml<'t>> {
    let mut kinds = Vec::new();
    let mut sound = 0;
    // The iterator repeats a syntax error for ever.
    for document in serde_yaml::Deserializer::from_str(text) {
        if let Err(error) = (Survey { kinds: &mut kinds, budget }).deserialize(document) {
            faults.push(syntax_fault(&error, text));
            break;
        }
        sound += 1;
    }
    let line_ends = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
    let mut builder = Builder { text, line_ends, kinds: kinds.into_iter(), line: 1, budget, faults };
    let documents: Result<_, _> =
        serde_yaml::Deserializer::from_str(text).take(sound).map(|document| builder.deserialize(document)).collect();
    documents.unwrap_or_else(|error| {
        faults.push(syntax_fault(&error, text));
        Vec::new()
    })
}

fn syntax_fault(error: &serde_yaml::Error, text: &str) -> Fault {
    let line = error.location().map_or(0, |location| location.line());
    let source = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    let message = error.to_string();
    let (message, hint) = if ["repetition limit", TOO_LARGE].iter().any(|sign| message.contains(sign)) {
        let message = format!("{TOO_LARGE}: over {MAX_NODES} YAML nodes or {} MiB", MAX_TEXT_BYTES >> 20);
        (message, "an alias counts as all that it repeats; list values under one node's `values`")
    } else if message.contains("recursion limit") {
        ("the YAML is nested too deeply".into(), "look for an alias inside its own anchor")
    } else if source.contains('\t') {
        (format!("not valid YAML: {message}"), "indent with spaces, not tabs")
    } else {
        let hint = "check the indentation, and quote a value that starts with * & ! % @ [ or {, or contains `: `";
        (format!("not valid YAML: {message}"), hint)
    };
    Fault { line, message, hint }
}

const TOO_LARGE: &str = "the rules are too large";

/// The first pass: the kind of each node, in the order met.
struct Survey<'s> {
    kinds: &'s mut Vec<Kind>,
    budget: &'s mut Budget,
}

impl Survey<'_> {
    fn note<E: de::Error>(&mut self, kind: Kind) -> Result<(), E> {
        self.kinds.push(kind);
        self.budget.nodes += 1;
        if self.budget.nodes > MAX_NODES { Err(E::custom(TOO_LARGE)) } else { Ok(()) }
    }
}

macro_rules! note_scalars {
    ($($method:ident($type:ty) => $kind:ident,)*) => {$(
        fn $method<E: de::Error>(self, _: $type) -> Result<(), E> {
            self.note(Kind::$kind)
        }
    )*};
}

impl<'t> DeserializeSeed<'t> for &mut Survey<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'t>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'t> Visitor<'t> for &mut Survey<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value with no !tag")
    }

    note_scalars! {
        visit_bool(bool) => Boolean,
        visit_i64(i64) => Number,
        visit_u64(u64) => Number,
        visit_i128(i128) => Number,
        visit_u128(u128) => Number,
        visit_f64(f64) => Number,
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.budget.spend_text(text)?;
        self.note(Kind::Text)
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.note(Kind::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<(), E> {
        self.note(Kind::Null)
    }

    fn visit_seq<A: SeqAccess<'t>>(self, mut items: A) -> Result<(), A::Error> {
        self.note(Kind::Collection)?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'t>>(self, mut fields: A) -> Result<(), A::Error> {
        self.note(Kind::Collection)?;
        while fields.next_key_seed(&mut *self)?.is_some() {
            fields.next_value_seed(&mut *self)?;
        }
        Ok(())
    }
}

impl Budget {
    fn spend_text<E: de::Error>(&mut self, text: &str) -> Result<(), E> {
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT_BYTES { Err(E::custom(TOO_LARGE)) } else { Ok(()) }
    }
}

/// The second pass.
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
