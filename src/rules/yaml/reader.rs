//! Reads typed values from a YAML tree. A wrong one is reported and read as absent, so that one run finds them all.

use super::{Field, Value, Yaml};
use crate::rules::Origin;
use crate::rules::finding::Findings;

/// Reads the YAML of one file, and reports each error with that file's name and a line.
pub struct Reader<'f> {
    file: Origin,
    pub lines: LineMapping,
    pub findings: &'f mut Findings,
}

/// Maps the lines of the text being read to those of its file. They differ for a file inside a ConfigMap.
#[derive(Clone, Copy)]
pub enum LineMapping {
    /// The text starts after this line of the file.
    After(usize),
    /// The text is a quoted string on this line of the file.
    AllOn(usize),
}

impl<'f> Reader<'f> {
    pub fn new(file: Origin, findings: &'f mut Findings) -> Reader<'f> {
        Reader { file, lines: LineMapping::After(0), findings }
    }

    /// The line of the file for a line of the text.
    pub fn line(&self, line: usize) -> usize {
        match self.lines {
            LineMapping::After(offset) => offset + line,
            LineMapping::AllOn(line) => line,
        }
    }

    pub fn origin(&self, line: usize) -> Origin {
        self.file.at(self.line(line))
    }

    pub fn error(&mut self, line: usize, message: impl AsRef<str>, hint: impl AsRef<str>) {
        self.findings.error(self.origin(line), message, hint);
    }

    pub fn warn(&mut self, line: usize, message: impl AsRef<str>, hint: impl AsRef<str>) {
        self.findings.warn(self.origin(line), message, hint);
    }

    /// The file's bytes as text.
    pub fn utf8<'b>(&mut self, bytes: &'b [u8]) -> Option<&'b str> {
        let text = str::from_utf8(bytes);
        if let Err(error) = text {
            let line = 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
            self.error(line, "the file is not UTF-8", "save it as UTF-8, not as UTF-16 or in a code page");
        }
        text.ok()
    }

    /// Reports a value that `field` cannot take.
    pub fn invalid<T>(&mut self, field: &Field, hint: impl AsRef<str>) -> Option<T> {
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

    /// The fields of a node that must be a mapping. `what` names the node in the error.
    pub fn mapping<'y>(&mut self, yaml: &'y Yaml, what: &str, example: &str) -> Option<&'y [Field]> {
        if let Value::Map(fields) = &yaml.value {
            return Some(fields);
        }
        self.error(yaml.line, format!("{what} must be a mapping"), format!("write it as `{example}`"));
        None
    }

    pub fn list<'y>(&mut self, field: &'y Field) -> Option<&'y [Yaml]> {
        match &field.value.value {
            Value::List(items) => Some(items),
            Value::Null => None,
            _ => self.invalid(field, "it is a list: start each item with `- `, or put them in [ ]"),
        }
    }

    /// The scalar as it was typed. Null and the empty string are absent.
    pub fn scalar<'y>(&mut self, field: &'y Field) -> Option<&'y str> {
        match &field.value.value {
            Value::Scalar(text, _) => Some(&**text).filter(|text| !text.is_empty()),
            Value::Null => None,
            _ => self.invalid(field, "it takes one value; quote one that starts with [ or {"),
        }
    }

    pub fn string(&mut self, field: &Field) -> Option<String> {
        self.scalar(field).map(String::from)
    }

    /// Reads a scalar with `parse`, whose error is the hint.
    pub fn parsed<T>(&mut self, field: &Field, parse: fn(&str) -> Result<T, &'static str>) -> Option<T> {
        parse(self.scalar(field)?).map_or_else(|hint| self.invalid(field, hint), Some)
    }

    pub fn strings(&mut self, field: &Field) -> Option<Vec<String>> {
        let items = self.list(field)?;
        let text = |item: &Yaml| {
            if item.text().is_none() {
                let message = format!("an item of `{}` must be one value", field.name);
                self.error(item.line, message, "quote it if it is empty, `null` or contains `: `");
            }
            item.text().map(String::from)
        };
        Some(items.iter().filter_map(text).collect())
    }

    pub fn flag(&mut self, field: &Field) -> Option<bool> {
        self.scalar(field)?;
        field.value.flag().or_else(|| self.invalid(field, "write true or false"))
    }

    /// A whole number in any of YAML 1.1's forms, such as `1_000`, `0x10` or the octal `010`.
    pub fn number(&mut self, field: &Field, range: std::ops::RangeInclusive<u64>) -> Option<u64> {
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
    pub fn word<T: Copy>(&mut self, field: &Field, choices: &[(&str, T)]) -> Option<T> {
        let word = self.scalar(field)?;
        field.value.word(choices).or_else(|| {
            let names = choices.iter().map(|&(name, _)| name);
            match closest(word, names.clone()) {
                Some(name) => self.invalid(field, format!("did you mean `{name}`?")),
                None => self.invalid(field, format!("write one of {}", names.collect::<Vec<_>>().join(", "))),
            }
        })
    }
}

/// The choice that `word` is probably a misspelling of.
pub fn closest<'w>(word: &str, choices: impl Iterator<Item = &'w str>) -> Option<&'w str> {
    const MAX_WORD_BYTES: usize = 64;
    let word = Some(normalized(word)).filter(|word| word.len() <= MAX_WORD_BYTES)?;
    let distances = choices.map(|choice| (strsim::osa_distance(&word, &normalized(choice)), choice));
    distances.min().filter(|&(distance, _)| distance <= word.len().div_ceil(4)).map(|(_, choice)| choice)
}

/// Drops letter case and separators, which people get wrong most often.
pub fn normalized(word: &str) -> String {
    word.replace(['_', '-', ' '], "").to_lowercase()
}
