//! Errors and warnings about rules, each with its position and a hint.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::ser::SerializeStruct;

/// Findings of one severity past this many are only counted.
const MAX_FINDINGS: usize = 1000;

/// Where something was written: a file and a line, or the name of a resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub file: Arc<PathBuf>,
    /// Counts from 1, and is 0 for the whole file.
    pub line: usize,
}

impl Origin {
    /// A whole file, or a resource with this name.
    pub fn whole(file: &Path) -> Origin {
        Origin { file: Arc::new(file.into()), line: 0 }
    }

    pub fn at(&self, line: usize) -> Origin {
        Origin { file: self.file.clone(), line }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}", self.file.display()),
            line => write!(f, "{}:{line}", self.file.display()),
        }
    }
}

impl serde::Serialize for Origin {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut origin = serializer.serialize_struct("Origin", 2)?;
        origin.serialize_field("file", &self.file.to_string_lossy())?;
        origin.serialize_field("line", &(self.line > 0).then_some(self.line))?;
        origin.end()
    }
}

/// An error stops a load, and a warning does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

/// One error or warning.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub origin: Origin,
    pub severity: Severity,
    pub message: String,
    pub hint: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Error => "error",
            Severity::Warning => "warning",
        };
        write!(f, "{}: {severity}: {}\n  hint: {}", self.origin, self.message, self.hint)
    }
}

/// All the errors of one load. `Display` lists each with its file, line and hint.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct LoadError {
    /// Sorted by file and line.
    pub errors: Vec<Finding>,
    /// How many more there were.
    pub omitted: usize,
}

impl LoadError {
    pub(super) fn one(origin: Origin, message: impl AsRef<str>, hint: impl AsRef<str>) -> LoadError {
        LoadError { errors: vec![finding(origin, Severity::Error, message.as_ref(), hint.as_ref())], omitted: 0 }
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines: Vec<_> = self.errors.iter().map(Finding::to_string).collect();
        if self.omitted > 0 {
            lines.push(format!("and {} more errors", self.omitted));
        }
        f.write_str(&lines.join("\n"))
    }
}

/// Gathers what a load finds, so that one run reports everything.
#[derive(Default)]
pub struct Findings {
    errors: Vec<Finding>,
    warnings: Vec<Finding>,
    error_count: usize,
}

impl Findings {
    pub fn error(&mut self, origin: Origin, message: impl AsRef<str>, hint: impl AsRef<str>) {
        self.error_count += 1;
        if self.errors.len() < MAX_FINDINGS {
            self.errors.push(finding(origin, Severity::Error, message.as_ref(), hint.as_ref()));
        }
    }

    pub fn warn(&mut self, origin: Origin, message: impl AsRef<str>, hint: impl AsRef<str>) {
        if self.warnings.len() < MAX_FINDINGS {
            self.warnings.push(finding(origin, Severity::Warning, message.as_ref(), hint.as_ref()));
        }
    }

    pub fn error_count(&self) -> usize {
        self.error_count
    }

    /// The warnings, if there was no error.
    pub fn finish(self) -> Result<Vec<Finding>, LoadError> {
        // An error inside an anchor is found again at each alias.
        let distinct = |mut findings: Vec<Finding>| {
            findings.sort();
            findings.dedup();
            findings
        };
        match self.error_count {
            0 => Ok(distinct(self.warnings)),
            count => Err(LoadError { omitted: count - self.errors.len(), errors: distinct(self.errors) }),
        }
    }
}

fn finding(origin: Origin, severity: Severity, message: &str, hint: &str) -> Finding {
    Finding { origin, severity, message: one_line(message), hint: one_line(hint) }
}

/// Shortens a message and removes control characters, since it may quote anything from the file.
fn one_line(text: &str) -> String {
    const MAX_CHARACTERS: usize = 400;
    let mut characters = text.chars().map(|character| if character.is_control() { ' ' } else { character });
    let mut line: String = characters.by_ref().take(MAX_CHARACTERS).collect();
    if characters.next().is_some() {
        line.push('…');
    }
    line
}
