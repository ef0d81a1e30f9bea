//! Reads `limits` and `rate_limit`.

use super::hints::Place;
use super::reader::Reader;
use super::types::{ChargeTime, LimitItem, RateLimitBlock, Replaced, Scope};
use super::yaml::{Field, Yaml};
use crate::bucket::{Algorithm, Limit, MAX_COUNT, MAX_LOG_ENTRIES, Period};
use crate::rules::period::{self, MINUTE, UNITS};

/// What `algorithm` can name.
pub const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::TokenBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
];
/// Of one node. Each is a bucket in every decision that reaches the node.
const MAX_LIMITS: usize = 32;
const DEFAULT_TIMEOUT: Period = Period::Micros(MINUTE);

impl LimitItem {
    pub fn limit(&self) -> Limit {
        let limit = match self.rate {
            Some((count, period)) => {
                Limit::new(self.algorithm.unwrap_or(Algorithm::TokenBucket), count, period, self.burst)
            }
            None => {
                let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
                Limit::new(Algorithm::Concurrent, self.concurrent.unwrap_or_default(), timeout, None)
            }
        };
        if self.charge == Some(ChargeTime::After) { limit.with_debt() } else { limit }
    }

    pub fn is_global(&self) -> bool {
        self.scope == Some(Scope::Global)
    }

    /// What is wrong with its keys taken together, each with a hint.
    fn conflicts(&self, has_global_redis: bool) -> Vec<(String, &'static str)> {
        let limit = self.limit();
        let (algorithm, name) = (limit.algorithm(), limit.algorithm().name());
        let mut conflicts = Vec::new();
        let mut add = |message: &str, hint| conflicts.push((message.to_owned(), hint));
        if self.rate.is_some() == self.concurrent.is_some() {
            add("a limit has either `rate` or `concurrent`", "write `rate: 100/s` or `concurrent: 10`, one an item");
            return conflicts;
        }
        if self.burst.is_some() && !matches!(algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket) {
            add(&format!("a {name} limit has no `burst`"), "remove it, or use a token_bucket");
        }
        if self.timeout.is_some() && self.rate.is_some() {
            add("`timeout` is for `concurrent` limits", "remove it; a rate's period follows the slash");
        }
        if self.concurrent.is_some() && self.algorithm.is_some() {
            add("a concurrent limit has no `algorithm`", "remove it");
        }
        if self.concurrent.is_some() && limit.allows_debt() {
            add("a concurrent limit cannot have `charge: after`", "remove it; a refund frees the slot");
        }
        if matches!(algorithm, Algorithm::SlidingLog | Algorithm::Concurrent) && limit.count() > MAX_LOG_ENTRIES {
            let message = format!("a {name} limit counts to {MAX_LOG_ENTRIES} at most");
            add(&message, "it stores an entry for each request; a sliding_window has no such cap");
        }
        for (option, _) in [("lease", self.lease), ("scope: global", self.is_global())].iter().filter(|(_, set)| *set) {
            if algorithm != Algorithm::TokenBucket {
                add(&format!("a {name} limit cannot have `{option}`"), "remove it, or use a token_bucket");
            } else if limit.allows_debt() {
                add(
                    &format!("`{option}` cannot go with `charge: after`"),
                    "tokens taken ahead know no debt; remove one",
                );
            }
        }
        if self.is_global() && !has_global_redis {
            add("`scope: global` needs a global Redis", "set GLOBAL_REDIS_URL and REGION, or remove `scope`");
        }
        conflicts
    }
}

impl Reader<'_> {
    pub fn limits(&mut self, field: &Field<'_>) -> Option<Vec<LimitItem>> {
        let items = self.list(field)?;
        if items.len() > MAX_LIMITS {
            self.error(
                field.line,
                format!("a node has at most {MAX_LIMITS} limits"),
                "every one is checked on each call",
            );
            return None;
        }
        Some(items.iter().filter_map(|item| self.limit(item)).collect())
    }

    fn limit(&mut self, yaml: &Yaml<'_>) -> Option<LimitItem> {
        let errors = self.findings.error_count();
        let mut item = LimitItem { line: self.line(yaml.line), ..LimitItem::default() };
        for field in self.mapping(yaml, Place::Limit, "- rate: 100/s")? {
            match &*field.name {
                "rate" => item.rate = self.parsed(field, parse_rate),
                "burst" => item.burst = self.number(field, 1..=MAX_COUNT),
                "algorithm" => item.algorithm = self.word(field, &ALGORITHMS.map(|each| (each.name(), each))),
                "concurrent" => item.concurrent = self.number(field, 0..=MAX_COUNT),
                "timeout" => item.timeout = self.parsed(field, period::parse),
                "name" => item.name = self.name(field),
                "charge" => item.charge = self.variant(field),
                "shadow_mode" => item.shadow_mode = self.flag(field) == Some(true),
                "enforce" => item.enforce = self.enforce(field),
                "lease" => item.lease = self.flag(field) == Some(true),
                "scope" => item.scope = self.variant(field),
                _ => self.unknown(field, Place::Limit),
            }
        }
        let is_sound = self.findings.error_count() == errors;
        if is_sound || item.rate.is_some() || item.concurrent.is_some() {
            for (message, hint) in item.conflicts(self.capabilities.global_redis) {
                self.error(yaml.line, message, hint);
            }
        }
        is_sound.then_some(item)
    }

    fn parsed<T>(&mut self, field: &Field<'_>, parse: fn(&str) -> Result<T, &'static str>) -> Option<T> {
        parse(self.scalar(field)?).map_or_else(|hint| self.invalid(field, hint), Some)
    }

    pub fn rate_limit(&mut self, field: &Field<'_>) -> Option<RateLimitBlock> {
        if field.value.is_null() {
            return None;
        }
        let errors = self.findings.error_count();
        let mut block = RateLimitBlock { line: self.line(field.line), ..RateLimitBlock::default() };
        let mut unit = None;
        let example = "rate_limit: {unit: minute, requests_per_unit: 100}";
        for field in self.mapping(&field.value, Place::RateLimit, example)? {
            match &*field.name {
                "unit" => unit = Some(field),
                "requests_per_unit" => block.requests_per_unit = self.number(field, 0..=MAX_COUNT).unwrap_or_default(),
                "unlimited" => block.unlimited = self.flag(field) == Some(true),
                "name" => block.name = self.name(field),
                "replaces" => block.replaces = self.replaces(field),
                _ => self.unknown(field, Place::RateLimit),
            }
        }
        if block.unlimited {
            // As in Go, anything but a real unit is let through here.
            let text = unit.and_then(|unit| unit.value.text()).unwrap_or_default();
            if UNITS.iter().any(|(name, _)| name.eq_ignore_ascii_case(text)) {
                self.error(field.line, "an `unlimited` rate_limit has no `unit`", "remove one of them");
            }
        } else {
            block.unit = unit.and_then(|unit| self.word(unit, &UNITS));
            if block.unit.is_none() && self.findings.error_count() == errors {
                self.error(field.line, "`unit` is missing", format!("write it as `{example}`"));
            } else if field.value.get("requests_per_unit").is_none_or(Yaml::is_null) {
                let hint = "write `requests_per_unit: 0` if that is meant";
                self.warn(field.line, "with no `requests_per_unit`, this refuses every request", hint);
            }
        }
        if block.replaces.iter().any(|replaced| Some(&replaced.name) == block.name.as_ref()) {
            self.error(field.line, "a rate_limit cannot replace its own name", "name the other rule in `replaces`");
        }
        Some(block)
    }

    fn replaces(&mut self, field: &Field<'_>) -> Vec<Replaced> {
        let items = self.list(field).unwrap_or_default();
        let replaced = |item: &Yaml<'_>| {
            let mut name = None;
            for field in self.mapping(item, Place::Replaced, "- name: NAME")? {
                match &*field.name {
                    "name" => name = self.name(field),
                    _ => self.unknown(field, Place::Replaced),
                }
            }
            if name.is_none() {
                self.error(item.line, "an item of `replaces` needs a `name`", "write it as `- name: NAME`");
            }
            Some(Replaced { name: name? })
        };
        items.iter().filter_map(replaced).collect()
    }
}

fn parse_rate(text: &str) -> Result<(u64, Period), &'static str> {
    let at_word = || text.to_ascii_lowercase().find("per ").map(|at| (&text[..at], &text[at + 4..]));
    let (count, period) =
        text.split_once('/').or_else(at_word).ok_or("write COUNT/PERIOD, such as 100/s, 5/15min or 10 per minute")?;
    let count = count.trim().replace('_', "").parse().ok().filter(|&count| count <= MAX_COUNT);
    let count = count.ok_or("the count is a whole number up to 10^12, in digits alone; for 0.5/s write 1/2s")?;
    Ok((count, period::parse(period)?))
}
