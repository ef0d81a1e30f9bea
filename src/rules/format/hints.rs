//! What someone who wrote an unknown key probably meant.

use std::sync::LazyLock;

use super::json_schema;

/// A kind of mapping in a rule file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Descriptor,
    RateLimit,
    Limit,
    File,
    Enforce,
    Replaced,
}

impl Place {
    const ALL: [Place; 6] =
        [Place::Descriptor, Place::RateLimit, Place::Limit, Place::File, Place::Enforce, Place::Replaced];

    pub fn name(self) -> &'static str {
        match self {
            Place::File => "the top level",
            Place::Descriptor => "an item of `descriptors`",
            Place::Limit => "an item of `limits`",
            Place::RateLimit => "`rate_limit`",
            Place::Enforce => "`enforce`",
            Place::Replaced => "an item of `replaces`",
        }
    }

    pub fn keys(self) -> impl Iterator<Item = &'static str> {
        static SCHEMA: LazyLock<serde_json::Value> = LazyLock::new(json_schema);
        let definitions = &SCHEMA["definitions"];
        let mapping = match self {
            Place::File => &*SCHEMA,
            Place::Descriptor => &definitions["Descriptor"],
            Place::Limit => &definitions["Limit"],
            Place::RateLimit => &definitions["RateLimit"],
            Place::Enforce => &definitions["Enforce"],
            Place::Replaced => &definitions["Replaced"],
        };
        mapping["properties"].as_object().into_iter().flat_map(|properties| properties.keys().map(String::as_str))
    }
}

pub fn for_unknown_key(key: &str, value: Option<&str>, place: Place) -> String {
    if squeezed(key).contains("burst") && place != Place::Limit {
        return format!("bursts are `limits: [{{rate: …, burst: {}}}]`", value.unwrap_or("…"));
    }
    if place == Place::Limit && Place::RateLimit.keys().any(|known| known == key) {
        return format!("`{key}` belongs in `rate_limit`; here, write `rate: 100/min`");
    }
    if let Some(home) = Place::ALL.into_iter().find(|home| home.keys().any(|known| known == key)) {
        return format!("`{key}` belongs in {}; check its indentation", home.name());
    }
    if let Some(known) = closest(key, place.keys()) {
        return format!("did you mean `{known}`?");
    }
    match Place::ALL.into_iter().find_map(|home| Some((closest(key, home.keys())?, home))) {
        Some((known, home)) => format!("did you mean `{known}`? It belongs in {}", home.name()),
        None => format!("the keys here are {}", place.keys().collect::<Vec<_>>().join(", ")),
    }
}

pub fn for_unknown_word<'w>(word: &str, choices: impl Iterator<Item = &'w str> + Clone) -> String {
    match closest(word, choices.clone()) {
        Some(choice) => format!("did you mean `{choice}`?"),
        None => format!("write one of {}", choices.collect::<Vec<_>>().join(", ")),
    }
}

fn closest<'w>(word: &str, choices: impl Iterator<Item = &'w str>) -> Option<&'w str> {
    const MAX_WORD_BYTES: usize = 64;
    let word = Some(squeezed(word)).filter(|word| word.len() <= MAX_WORD_BYTES)?;
    let distances = choices.map(|choice| (strsim::osa_distance(&word, &squeezed(choice)), choice));
    distances.min().filter(|&(distance, _)| distance <= word.len().div_ceil(4)).map(|(_, choice)| choice)
}

/// Without the case and the separators, which people get wrong most.
fn squeezed(word: &str) -> String {
    word.replace(['_', '-', ' '], "").to_lowercase()
}
