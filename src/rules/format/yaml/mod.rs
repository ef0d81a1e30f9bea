//! Turns YAML into a plain tree that keeps each scalar as it was typed, and its line.
//!
//! The parser gives either a scalar's type or its text, and must be told which before it shows what comes next. So a
//! first pass learns the kind of every node, and a second asks for the text.

mod anchors;
mod build;
mod survey;

use std::borrow::Cow;
use std::hash::Hasher;

pub use self::anchors::with_distinct_anchors;
pub use self::survey::Budget;
use self::survey::{MAX_NODES, MAX_TEXT_BYTES, TOO_DEEP, TOO_LARGE};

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
    let shape = survey::survey(text, budget);
    faults.extend(shape.error.map(|error| syntax_fault(&error, text)));
    build::build(text, shape.kinds, shape.documents, budget, faults).unwrap_or_else(|error| {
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
    } else if message.contains(TOO_DEEP) {
        ("the YAML is nested too deeply".into(), "look for an alias inside its own anchor")
    } else if let Some(position) = text.lines().position(has_stray_no_break_space) {
        let message = "not valid YAML: a no-break space stands where a space is needed".into();
        return Fault {
            line: position + 1,
            message,
            hint: "it comes with text copied from a web page; retype the spaces",
        };
    } else if source.starts_with("```") {
        ("not valid YAML: this line is a Markdown fence".into(), "remove the ``` lines")
    } else if source.contains('\t') {
        (format!("not valid YAML: {message}"), "indent with spaces, not tabs")
    } else {
        let hint = "check the indentation, and quote a value that starts with * & ! % @ [ or {, or contains `: `";
        (format!("not valid YAML: {message}"), hint)
    };
    Fault { line, message, hint }
}

fn has_stray_no_break_space(line: &str) -> bool {
    let line = line.split('#').next().unwrap_or_default().trim_start_matches([' ', '-']);
    line.starts_with('\u{a0}') || line.contains(":\u{a0}")
}
