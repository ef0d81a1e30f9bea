//! YAML as a tree that keeps each scalar's text and each node's line. Nothing here is specific to rule files.
//!
//! [`Reader::parse`] builds the tree, and the other methods of [`Reader`] take typed values from it.

mod merge;
mod parse;
mod reader;

use std::rc::Rc;

pub use parse::Budget;
pub use reader::{LineMapping, Reader, closest, normalized};

/// One node of a document. It is cheap to clone, and an alias shares its anchor's content and lines.
#[derive(Clone, Debug)]
pub struct Yaml {
    /// Counts from 1.
    pub line: usize,
    pub value: Value,
}

/// The content of a node.
#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Scalar(Rc<str>, Style),
    List(Rc<[Yaml]>),
    /// The names are distinct, and `<<` merges have been applied.
    Map(Rc<[Field]>),
}

/// How a scalar was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Unquoted, so YAML may take it for a number or a boolean.
    Plain,
    /// A `|` block, whose lines are the file's next lines.
    Literal,
    /// Any other string.
    Quoted,
}

/// One key of a mapping, with its value.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: Rc<str>,
    pub line: usize,
    pub value: Yaml,
    /// The fields of this name that `<<` brought in and that lost to this one, highest precedence first.
    pub overridden: Vec<Overridden>,
}

/// A field that came from a `<<` merge, and lost to another of the same name.
#[derive(Clone, Debug)]
pub struct Overridden {
    pub field: Field,
    /// Whether its `<<` comes after the field that won.
    pub is_later: bool,
}

impl Yaml {
    pub fn text(&self) -> Option<&str> {
        if let Value::Scalar(text, _) = &self.value { Some(text) } else { None }
    }

    /// The choice that this scalar names, in any letter case.
    pub fn word<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let word = self.text()?;
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|&(_, choice)| choice)
    }

    /// Accepts YAML 1.1's words too, as envoyproxy/ratelimit does.
    pub fn flag(&self) -> Option<bool> {
        match self.text()?.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "y" => Some(true),
            "false" | "no" | "off" | "n" => Some(false),
            _ => None,
        }
    }

    pub fn items(&self) -> &[Yaml] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    pub fn fields(&self) -> &[Field] {
        if let Value::Map(fields) = &self.value { fields } else { &[] }
    }

    pub fn get(&self, name: &str) -> Option<&Yaml> {
        self.fields().iter().find(|field| &*field.name == name).map(|field| &field.value)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    /// The same value as JSON. A number in a form that JSON lacks, such as `0x10`, stays text.
    pub fn to_json(&self) -> serde_json::Value {
        match &self.value {
            Value::Null => serde_json::Value::Null,
            Value::Scalar(text, Style::Plain) => match &**text {
                "true" | "True" | "TRUE" => true.into(),
                "false" | "False" | "FALSE" => false.into(),
                text => text.parse().map_or_else(|_| text.into(), serde_json::Value::Number),
            },
            Value::Scalar(text, _) => (**text).into(),
            Value::List(items) => items.iter().map(Yaml::to_json).collect(),
            Value::Map(fields) => fields.iter().map(|field| (&*field.name, field.value.to_json())).collect(),
        }
    }
}

/// Whether a panic comes from the YAML parser. The reader catches those and reports an error with its line, so a panic
/// hook should stay quiet.
pub fn is_parser_panic(panic: &std::panic::PanicHookInfo<'_>) -> bool {
    panic.location().is_some_and(|location| location.file().contains("libyaml-safer"))
}
