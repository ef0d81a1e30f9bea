//! envoyproxy/ratelimit's renamings for DogStatsD, which move parts of a stat's name into tags.

use anyhow::{Context, anyhow};
use regex::Regex;

use crate::telemetry::settings::{self, Tags, variable};

/// One renaming: a pattern for stat names, and templates for the new name and tags. The word is envoyproxy/ratelimit's.
pub struct Mogrifier {
    pattern: Regex,
    name: String,
    tags: Tags,
}

impl Mogrifier {
    pub fn from_environment(key: &str) -> anyhow::Result<Mogrifier> {
        let prefix = format!("DOG_STATSD_MOGRIFIER_{}", key.to_uppercase());
        let required = |part| {
            variable(&format!("{prefix}_{part}"))
                .with_context(|| format!("USE_DOG_STATSD_MOGRIFIERS names {key}, but {prefix}_{part} is not set"))
        };
        let tags = settings::tags(&variable(&format!("{prefix}_TAGS")).unwrap_or_default())
            .map_err(|error| anyhow!("{prefix}_TAGS: {error}"))?;
        // In Go `$1_a` is the first group and then `_a`; the regex crate would read a group named `1_a`.
        let group = Regex::new(r"\$([0-9]+)")?;
        let template = |text: &str| group.replace_all(text, "$${$1}").into_owned();
        Ok(Mogrifier {
            pattern: Regex::new(&required("PATTERN")?).with_context(|| format!("{prefix}_PATTERN"))?,
            name: template(&required("NAME")?),
            tags: tags.into_iter().map(|(key, value)| (key, template(&value))).collect(),
        })
    }

    /// The new name and tags, if the stat matches.
    pub fn apply(&self, stat: &str) -> Option<(String, Tags)> {
        let groups = self.pattern.captures(stat)?;
        let fill = |template: &str| {
            let mut text = String::new();
            groups.expand(template, &mut text);
            text
        };
        Some((fill(&self.name), self.tags.iter().map(|(key, value)| (key.clone(), fill(value))).collect()))
    }
}
