//! The first pass: learns the kind of each node, and holds the text to its bounds.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::Kind;

/// Both count an alias as all that it stands for, and are shared by the files of a load.
pub const MAX_NODES: usize = 8_000_000;
pub const MAX_TEXT_BYTES: usize = 128 << 20;
pub const TOO_LARGE: &str = "the rules are too large";
/// In the parser's message.
pub const TOO_DEEP: &str = "recursion limit";
/// Far more open brackets than the parser accepts.
const ABSURD_DEPTH: usize = 1024;

/// What a load has used of its bounds.
#[derive(Default)]
pub struct Budget {
    nodes: usize,
    text_bytes: usize,
}

#[derive(Default)]
pub struct Shape {
    /// In the order met.
    pub kinds: Vec<Kind>,
    /// How many come before the error.
    pub documents: usize,
    pub error: Option<serde_yaml::Error>,
}

pub fn survey(text: &str, budget: &mut Budget) -> Shape {
    // The parser's time grows with the square of the depth, and it reads to the end before it minds. The brackets
    // may be quoted text, so it is the parser that decides, on the start alone.
    let start = deeply_nested_start(text).map(|start| scan(start, &mut Budget::default()));
    match start.and_then(|shape| shape.error).filter(|error| error.to_string().contains(TOO_DEEP)) {
        Some(error) => Shape { error: Some(error), ..Shape::default() },
        None => scan(text, budget),
    }
}

fn deeply_nested_start(text: &str) -> Option<&str> {
    let mut depth = 0_usize;
    let end = text.bytes().position(|byte| {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == ABSURD_DEPTH
    })?;
    Some(&text[..end])
}

fn scan(text: &str, budget: &mut Budget) -> Shape {
    let mut shape = Shape::default();
    for document in serde_yaml::Deserializer::from_str(text) {
        shape.error = Survey { kinds: &mut shape.kinds, budget }.deserialize(document).err();
        // The iterator repeats a syntax error for ever.
        if shape.error.is_some() {
            break;
        }
        shape.documents += 1;
    }
    shape
}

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
    pub(super) fn spend_text<E: de::Error>(&mut self, text: &str) -> Result<(), E> {
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT_BYTES { Err(E::custom(TOO_LARGE)) } else { Ok(()) }
    }
}
