//! The kinds of mapping in a rule file, and the hint for a key that one of them does not have.

use std::sync::LazyLock;

use crate::rules::json_schema;
use crate::rules::yaml::{Field, Reader, closest, normalized};

/// A kind of mapping in a rule file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Descriptor,
    RateLimit,
    Limit,
    File,
    Enforce,
    Replaced,
}

impl Section {
    const ALL: [Section; 6] =
        [Section::Descriptor, Section::RateLimit, Section::Limit, Section::File, Section::Enforce, Section::Replaced];

    pub fn name(self) -> &'static str {
        match self {
            Section::File => "the top level",
            Section::Descriptor => "an item of `descriptors`",
            Section::Limit => "an item of `limits`",
            Section::RateLimit => "`rate_limit`",
            Section::Enforce => "`enforce`",
            Section::Replaced => "an item of `replaces`",
        }
    }

    pub fn report_unknown(self, reader: &mut Reader<'_>, field: &Field) {
        let hint = unknown_key_hint(&field.name, field.value.text(), self);
        reader.error(field.line, format!("unknown key `{}` in {}", field.name, self.name()), hint);
    }

    fn keys(self) -> impl Iterator<Item = &'static str> {
        static SCHEMA: LazyLock<serde_json::Value> = LazyLock::new(json_schema);
        let definitions = &SCHEMA["definitions"];
        let mapping = match self {
            Section::File => &*SCHEMA,
            Section::Descriptor => &definitions["Descriptor"],
            Section::Limit => &definitions["Limit"],
            Section::RateLimit => &definitions["RateLimit"],
            Section::Enforce => &definitions["Enforce"],
            Section::Replaced => &definitions["Replaced"],
        };
        mapping["properties"].as_object().into_iter().flat_map(|properties| properties.keys().map(String::as_str))
    }
}

/// Guesses what the author of an unknown key meant.
fn unknown_key_hint(key: &str, value: Option<&str>, section: Section) -> String {
    if normalized(key).contains("burst") && section != Section::Limit {
        return format!("bursts are `limits: [{{rate: …, burst: {}}}]`", value.unwrap_or("…"));
    }
    if section == Section::Limit && Section::RateLimit.keys().any(|known| known == key) {
        return format!("`{key}` belongs in `rate_limit`; here, write `rate: 100/min`");
    }
    if let Some(home) = Section::ALL.into_iter().find(|home| home.keys().any(|known| known == key)) {
        return format!("`{key}` belongs in {}; check its indentation", home.name());
    }
    if let Some(known) = closest(key, section.keys()) {
        return format!("did you mean `{known}`?");
    }
    match Section::ALL.into_iter().find_map(|home| Some((closest(key, home.keys())?, home))) {
        Some((known, home)) => format!("did you mean `{known}`? It belongs in {}", home.name()),
        None => format!("the keys here are {}", section.keys().collect::<Vec<_>>().join(", ")),
    }
}
