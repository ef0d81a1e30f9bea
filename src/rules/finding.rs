//! Errors and warnings about rule files, each with its place and a way out.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::ser::SerializeStruct;

/// Findings of one severity past this many are only counted.
const MAX_FINDINGS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    pub file: Arc<PathBuf>,
    /// From 1; 0 stands for the whole file.
    pub line: usize,
}

impl Origin {
    pub(super) fn whole(file: &Path) -> Origin {
        Origin { file: Arc::new(file.into()), line: 0 }
    }

    pub(super) fn at(&self, line: usize) -> Origin {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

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

/// Every fault of one load; `Display` gives them all, each with file, line and hint.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct LoadError {
    /// By file and line.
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
pub(super) struct Findings {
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
        // A fault inside an anchor is met again at each alias.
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

/// Messages quote the file, which may hold anything.
fn one_line(text: &str) -> String {
    const MAX_CHARACTERS: usize = 400;
    let mut characters = text.chars().map(|character| if character.is_control() { ' ' } else { character });
    let mut line: String = characters.by_ref().take(MAX_CHARACTERS).collect();
    if characters.next().is_some() {
        line.push('…');
    }
    line
}
