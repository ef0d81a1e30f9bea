//! Reduces a log line to its time and the few values that its request needs.

use std::borrow::Cow;
use std::collections::BTreeSet;

use serde_json::value::RawValue;
use smallvec::{SmallVec, smallvec};

use super::json;
use super::skipped::{Skip, SkipReason};
use crate::rehearse::time::parse_instant;
use crate::rules::yaml::closest;

/// The number of the field that holds the time.
const TIME: usize = 0;
/// The length that stands for a missing value in a [`Record`].
const MISSING: u32 = u32::MAX;
/// An error lists the fields of this many lines.
const SAMPLE_LINES: usize = 1000;
const MAX_LISTED_FIELDS: usize = 200;

/// What is kept of one line.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// In microseconds since the Unix epoch.
    pub time: i64,
    /// Each column's length and bytes.
    pub(super) columns: &'a [u8],
}

impl<'a> Record<'a> {
    /// The value of each column, or `None` where the line lacks a field for it.
    pub fn values(self) -> impl Iterator<Item = Option<&'a [u8]>> {
        let mut rest = self.columns;
        std::iter::from_fn(move || {
            let length = u32::from_ne_bytes(*rest.split_off(..4)?.first_chunk()?);
            Some(if length == MISSING { None } else { rest.split_off(..length as usize) })
        })
    }

    /// Decodes the value of a column that [`Columns::count`] added.
    pub fn count(value: &[u8]) -> u64 {
        value.first_chunk().map_or(0, |&bytes| u64::from_ne_bytes(bytes))
    }
}

/// One value to make from each line.
#[derive(PartialEq)]
enum Column {
    Text(Vec<Piece>),
    /// A whole number, from the field with this number.
    Count(usize),
}

/// A part of a text column.
#[derive(PartialEq)]
enum Piece {
    Literal(String),
    Field(usize),
}

/// The columns to make from each line, and what the lines so far have had.
pub struct Columns {
    columns: Vec<Column>,
    names: Vec<String>,
    /// For each field, whether any line has had its key.
    seen: Vec<bool>,
    /// For each field, the records that had no value for it.
    missing: Vec<u64>,
    sampled_lines: usize,
    sampled_names: BTreeSet<String>,
    buffer: Vec<u8>,
}

impl Columns {
    pub fn new(time_field: &str) -> Columns {
        let mut columns = Columns {
            columns: Vec::new(),
            names: Vec::new(),
            seen: Vec::new(),
            missing: Vec::new(),
            sampled_lines: 0,
            sampled_names: BTreeSet::new(),
            buffer: Vec::new(),
        };
        columns.field(time_field);
        columns
    }

    /// Adds a column of text in which each `{name}` stands for a field, and returns its number.
    pub fn text(&mut self, mut text: &str) -> Result<usize, &'static str> {
        let mut pieces = Vec::new();
        while let Some((literal, rest)) = text.split_once('{') {
            let name;
            (name, text) = rest.split_once('}').ok_or("a `{` has no `}`")?;
            pieces.extend([Piece::Literal(literal.into()), Piece::Field(self.field(name))]);
        }
        pieces.push(Piece::Literal(text.into()));
        if pieces.iter().any(|piece| matches!(piece, Piece::Literal(text) if text.contains('}'))) {
            return Err("a `}` has no `{`");
        }
        pieces.retain(|piece| !matches!(piece, Piece::Literal(text) if text.is_empty()));
        Ok(position_or_push(&mut self.columns, Column::Text(pieces)))
    }

    /// Adds a column for the whole number in a field, and returns its number.
    pub fn count(&mut self, name: &str) -> usize {
        let column = Column::Count(self.field(name));
        position_or_push(&mut self.columns, column)
    }

    fn field(&mut self, name: &str) -> usize {
        let number = position_or_push(&mut self.names, name.trim_matches(['{', '}', ' ']).into());
        self.seen.resize(self.names.len(), false);
        self.missing.resize(self.names.len(), 0);
        number
    }

    pub(super) fn read(&mut self, line: &[u8]) -> Result<Record<'_>, Skip> {
        let mut found: SmallVec<[_; 8]> = smallvec![None; self.names.len()];
        json::find(line, &self.names, &mut found).map_err(|_| Skip::from(SkipReason::NotJson))?;
        self.seen.iter_mut().zip(&found).for_each(|(seen, raw)| *seen |= raw.is_some());
        if self.sampled_lines < SAMPLE_LINES && self.sampled_names.len() < MAX_LISTED_FIELDS {
            self.sampled_lines += 1;
            json::list_names(&serde_json::from_slice(line).unwrap_or_default(), "", &mut self.sampled_names);
        }

        let names = &self.names;
        let bad = |field: usize, hint: &str| Skip::bad_value(&names[field], hint);
        let mut texts: SmallVec<[_; 8]> = SmallVec::new();
        for (field, raw) in found.iter().enumerate() {
            texts.push(raw.map_or(Ok(None), text_of).map_err(|hint| bad(field, hint))?);
        }
        let time = texts[TIME].as_deref().ok_or(Skip::from(SkipReason::NoTime))?;
        let time = parse_instant(time.trim()).map_err(|hint| bad(TIME, &format!("it is `{time:.40}`, and {hint}")))?;

        self.buffer.clear();
        for column in &self.columns {
            column.write(&texts, &mut self.buffer).map_err(|field| bad(field, "it must be a whole number"))?;
        }
        self.missing.iter_mut().zip(&texts).for_each(|(missing, text)| *missing += u64::from(text.is_none()));
        Ok(Record { time, columns: &self.buffer })
    }

    /// Fails if there were lines of JSON, and none of them had one of the fields.
    pub(super) fn check_all_were_seen(&self) -> anyhow::Result<()> {
        let unseen = self.names.iter().zip(&self.seen).find(|(_, seen)| !**seen);
        let Some((name, _)) = unseen.filter(|_| self.sampled_lines > 0) else { return Ok(()) };
        let fields: Vec<_> = self.sampled_names.iter().take(MAX_LISTED_FIELDS).map(String::as_str).collect();
        let hint = match closest(name, fields.iter().copied()) {
            Some(field) => format!(" (did you mean `{field}`?)"),
            None if *name == self.names[TIME] => " (name the time's field with --time)".into(),
            None => String::new(),
        };
        anyhow::bail!("no line has the field `{name}`{hint}; the fields are: {}", fields.join(", "))
    }

    /// Each field that some records had no value for, with the number of those records.
    pub(super) fn missing(&self) -> impl Iterator<Item = (String, u64)> {
        self.names.iter().cloned().zip(self.missing.iter().copied()).filter(|&(_, records)| records > 0)
    }
}

impl Column {
    /// Appends the value as a [`Record`] holds it. The error is the number of a field that has no count.
    fn write(&self, texts: &[Option<Cow<'_, str>>], buffer: &mut Vec<u8>) -> Result<(), usize> {
        let start = buffer.len();
        buffer.extend(MISSING.to_ne_bytes());
        match self {
            Column::Count(field) => {
                let Some(text) = &texts[*field] else { return Ok(()) };
                buffer.extend(text.trim().parse::<u64>().map_err(|_| *field)?.to_ne_bytes());
            }
            Column::Text(pieces) => {
                for piece in pieces {
                    let text = match piece {
                        Piece::Literal(text) => Some(text.as_str()),
                        Piece::Field(field) => texts[*field].as_deref(),
                    };
                    let Some(text) = text else {
                        buffer.truncate(start + 4);
                        return Ok(());
                    };
                    buffer.extend_from_slice(text.as_bytes());
                }
            }
        }
        let length = (buffer.len() - start - 4) as u32;
        buffer[start..start + 4].copy_from_slice(&length.to_ne_bytes());
        Ok(())
    }
}

/// The text that Envoy would have sent. It logs a missing value as `null` or as `-`.
fn text_of(raw: &RawValue) -> Result<Option<Cow<'_, str>>, &'static str> {
    let json = raw.get();
    let text: Cow<'_, str> = match json.as_bytes() {
        b"null" => return Ok(None),
        [b'{' | b'[', ..] => return Err("it must be one value; write a nested field as {outer.inner}"),
        [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => json[1..json.len() - 1].into(),
        [b'"', ..] => serde_json::from_str::<String>(json).map_err(|_| "it has an invalid escape")?.into(),
        _ => json.strip_suffix(".0").unwrap_or(json).into(),
    };
    Ok(Some(text).filter(|text| text != "-"))
}

fn position_or_push<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}
