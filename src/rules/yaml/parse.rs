//! Builds the tree from the events of a libyaml port, which accepts the same syntax as envoyproxy/ratelimit's parser.

use std::collections::HashMap;
use std::io::{BufReader, Chain, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};

use libyaml_safer::{Event, EventData, Parser, ScalarStyle};

use super::{Field, Reader, Style, Value, Yaml, merge};

const MAX_NODES: usize = 8_000_000;
const MAX_TEXT_BYTES: usize = 128 << 20;
const MAX_NESTING: usize = 128;
const QUOTE_HINT: &str = "check the indentation, and quote a value that starts with * & ! % @ [ or {, or contains `: `";

/// How much YAML the files of one load have used. An alias counts as everything that it repeats.
#[derive(Clone, Copy, Default)]
pub struct Budget {
    nodes: usize,
    text_bytes: usize,
}

/// Why parsing stopped.
enum ParseError {
    Syntax(String),
    TooLarge,
    TooDeep,
}

/// An anchored node, with what each alias to it costs.
struct Anchor {
    node: Yaml,
    size: Budget,
    nesting: usize,
}

/// Turns the events of one text into nodes.
struct Composer<'c, 'f> {
    parser: Parser<BufReader<Chain<&'c [u8], &'static [u8]>>>,
    text_bytes: u64,
    /// The line of the latest event or error.
    line: usize,
    /// An anchor is `None` until its node ends.
    anchors: HashMap<String, Option<Anchor>>,
    budget: &'c mut Budget,
    reader: &'c mut Reader<'f>,
}

impl Reader<'_> {
    /// The documents of `text` up to its first syntax error, which is reported. Empty documents are left out.
    pub fn parse(&mut self, text: &str, budget: &mut Budget) -> Vec<Yaml> {
        let text = text.trim_start_matches('\u{feff}');
        // The parser panics if a block scalar or an escape ends the input, so the input always ends with a line break.
        let line_break: &[u8] = if text.ends_with('\n') { b"" } else { b"\n" };
        let mut parser = Parser::new();
        parser.set_encoding(libyaml_safer::Encoding::Utf8);
        parser.set_input(BufReader::new(text.as_bytes().chain(line_break)));
        let text_bytes = text.len() as u64;
        let mut composer = Composer { parser, text_bytes, line: 1, anchors: HashMap::new(), budget, reader: self };
        let mut documents = Vec::new();
        if let Err(error) = composer.documents(&mut documents) {
            let (line, message, hint) = describe(error, composer.line, text);
            self.error(line, message, hint);
        }
        documents
    }
}

impl Composer<'_, '_> {
    fn documents(&mut self, documents: &mut Vec<Yaml>) -> Result<(), ParseError> {
        loop {
            match self.next_event()?.data {
                EventData::StreamEnd => return Ok(()),
                EventData::DocumentStart { .. } => {
                    self.anchors.clear();
                    let root = self.node(0)?.map(|(root, _)| root);
                    // A document counts only once its end has parsed too.
                    self.next_event()?;
                    documents.extend(root.filter(|root| !root.is_null()));
                }
                _ => {}
            }
        }
    }

    fn next_event(&mut self) -> Result<Event, ParseError> {
        // The parser also panics on a tag that a comma follows, as in `[!a, b]`.
        let parsed = catch_unwind(AssertUnwindSafe(|| self.parser.parse()));
        let event = parsed.map_err(|_| unexpected_tag())?.map_err(|error| {
            self.line = error.problem_mark().map_or(0, |mark| mark.line as usize + 1);
            let context = error.context().zip(error.context_mark());
            let context = context.map(|(context, mark)| format!(", {context} at {mark}")).unwrap_or_default();
            let position = error.problem_mark().map(|mark| format!(" at {mark}")).unwrap_or_default();
            ParseError::Syntax(format!("{}{position}{context}", error.problem()))
        })?;
        self.line = event.start_mark.line as usize + 1;
        Ok(event)
    }

    /// The next node and how many levels of collections it has, or `None` at the end of a collection.
    fn node(&mut self, depth: usize) -> Result<Option<(Yaml, usize)>, ParseError> {
        let mut event = self.next_event()?;
        let (line, spent_before) = (self.line, *self.budget);
        let (anchor, tag) = match &mut event.data {
            EventData::Alias { anchor } => return self.alias(anchor, depth).map(Some),
            EventData::Scalar { anchor, tag, .. }
            | EventData::SequenceStart { anchor, tag, .. }
            | EventData::MappingStart { anchor, tag, .. } => (anchor.take(), tag.take()),
            _ => return Ok(None),
        };
        if tag.as_ref().is_some_and(|tag| tag.starts_with('!')) {
            return Err(unexpected_tag());
        }
        self.anchors.extend(anchor.clone().map(|name| (name, None)));
        self.spend(Budget { nodes: 1, text_bytes: 0 })?;
        let (node, nesting) = match event.data {
            EventData::Scalar { mut value, style, .. } => {
                // Drops the line break that `parse` added, if a block scalar took it in.
                if event.end_mark.index > self.text_bytes && value.ends_with('\n') {
                    value.pop();
                }
                self.spend(Budget { nodes: 0, text_bytes: value.len() })?;
                (Yaml { line, value: scalar(&value, style, tag.as_deref()) }, 0)
            }
            _ if depth == MAX_NESTING => return Err(ParseError::TooDeep),
            start => {
                let (mut children, mut nesting) = (Vec::new(), 0);
                while let Some((child, child_nesting)) = self.node(depth + 1)? {
                    children.push(child);
                    nesting = nesting.max(child_nesting);
                }
                match start {
                    EventData::MappingStart { .. } => (self.mapping(line, &children), nesting + 1),
                    _ => (Yaml { line, value: Value::List(children.into()) }, nesting + 1),
                }
            }
        };
        // If the name was defined again inside the node, that later definition stays.
        if let Some(slot @ None) = anchor.and_then(|name| self.anchors.get_mut(&name)) {
            let nodes = self.budget.nodes - spent_before.nodes;
            let size = Budget { nodes, text_bytes: self.budget.text_bytes - spent_before.text_bytes };
            *slot = Some(Anchor { node: node.clone(), size, nesting });
        }
        Ok(Some((node, nesting)))
    }

    fn alias(&mut self, name: &str, depth: usize) -> Result<(Yaml, usize), ParseError> {
        let anchor = self.anchors.get(name).ok_or_else(|| ParseError::Syntax(format!("unknown anchor `{name}`")))?;
        let anchor = anchor.as_ref().filter(|anchor| depth + anchor.nesting <= MAX_NESTING);
        let Anchor { node, size, nesting } = anchor.ok_or(ParseError::TooDeep)?;
        let aliased = (node.clone(), *nesting);
        self.spend(*size)?;
        Ok(aliased)
    }

    fn mapping(&mut self, start_line: usize, keys_and_values: &[Yaml]) -> Yaml {
        let mut fields = Vec::new();
        for [Yaml { line, value: key }, value] in keys_and_values.as_chunks().0 {
            if let Value::Scalar(name, _) = key {
                fields.push(Field { name: name.clone(), line: *line, value: value.clone(), overridden: Vec::new() });
            } else {
                self.reader.error(*line, "a key must be a word", "quote a value that starts with { or [");
            }
        }
        let line = fields.first().map_or(start_line, |field| field.line);
        Yaml { line, value: Value::Map(merge::apply(fields, self.reader)) }
    }

    fn spend(&mut self, size: Budget) -> Result<(), ParseError> {
        self.budget.nodes += size.nodes;
        self.budget.text_bytes += size.text_bytes;
        let fits = self.budget.nodes <= MAX_NODES && self.budget.text_bytes <= MAX_TEXT_BYTES;
        if fits { Ok(()) } else { Err(ParseError::TooLarge) }
    }
}

fn scalar(text: &str, style: ScalarStyle, tag: Option<&str>) -> Value {
    let is_plain = match tag {
        Some(tag) => matches!(tag.strip_prefix("tag:yaml.org,2002:"), Some("null" | "bool" | "int" | "float")),
        None => style == ScalarStyle::Plain,
    };
    match text {
        "" | "~" | "null" | "Null" | "NULL" if is_plain => Value::Null,
        _ if is_plain => Value::Scalar(text.into(), Style::Plain),
        _ if style == ScalarStyle::Literal => Value::Scalar(text.into(), Style::Literal),
        _ => Value::Scalar(text.into(), Style::Quoted),
    }
}

fn unexpected_tag() -> ParseError {
    ParseError::Syntax("expected a value with no !tag".into())
}

/// The line, message and hint for an error. Common accidents of copying and pasting get a message of their own.
fn describe(error: ParseError, line: usize, text: &str) -> (usize, String, &'static str) {
    let problem = match error {
        ParseError::Syntax(problem) => problem,
        ParseError::TooDeep => {
            return (line, "the YAML is nested too deeply".into(), "look for an alias inside its own anchor");
        }
        ParseError::TooLarge => {
            let message =
                format!("the files are too large: over {MAX_NODES} YAML nodes or {} MiB", MAX_TEXT_BYTES >> 20);
            return (line, message, "an alias counts as all that it repeats; list values under one node's `values`");
        }
    };
    let first_line_with = |test: fn(&str) -> bool| text.lines().position(test).map(|index| index + 1);
    // The parser gives no position for a control character.
    let has_control = |line: &str| line.contains(|c: char| c.is_control() && c != '\t');
    let line = if line == 0 { first_line_with(has_control).unwrap_or(0) } else { line };
    let source = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    let (line, problem, hint) = if let Some(line) = first_line_with(has_stray_no_break_space) {
        let hint = "it comes with text copied from a web page; retype the spaces";
        (line, "a no-break space stands where a space is needed", hint)
    } else if source.starts_with("```") {
        (line, "this line is a Markdown fence", "remove the ``` lines")
    } else {
        (line, &*problem, if source.contains('\t') { "indent with spaces, not tabs" } else { QUOTE_HINT })
    };
    (line, format!("not valid YAML: {problem}"), hint)
}

fn has_stray_no_break_space(line: &str) -> bool {
    let line = line.split('#').next().unwrap_or_default().trim_start_matches([' ', '-']);
    line.starts_with('\u{a0}') || line.contains(":\u{a0}")
}
