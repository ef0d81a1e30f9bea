//! One limit of a rule file, ready for the request path.

use std::sync::{Arc, OnceLock};

use bytes::BytesMut;

use super::canary::Gate;
use super::key::{self, TRIAL_SUFFIX, Template};
use super::tree::Step;
use super::{Entry, Origin, period};
use crate::bucket::{Algorithm, Key, Limit};

/// A longer value is hashed in a stat path.
const MAX_STAT_VALUE_BYTES: usize = 256;

/// One limit of a rule file: an item of `limits`, or a `rate_limit`.
pub struct Rule {
    /// From 0, dense in its [`RuleSet`](super::RuleSet).
    pub index: usize,
    /// Unique in the domain, the same after a reload, and free of request values.
    pub id: String,
    pub name: Option<String>,
    pub origin: Origin,
    /// Has `allows_debt` for `charge: after`.
    pub limit: Limit,
    pub lease: bool,
    pub global: bool,
    /// Whether it has `shadow_mode`, its own or its node's.
    pub shadow: bool,
    /// `enforce.percent`, if it is a canary.
    pub canary_percent: Option<f64>,
    pub(super) is_rate_limit: bool,
    pub(super) gate: Gate,
    pub(super) path: Arc<[Arc<Step>]>,
    pub(super) template: Template,
    /// Whether a trial needs a bucket of its own, because the one that it will have is in use.
    pub(super) trial_apart: bool,
    pub(super) stat_path: OnceLock<Vec<String>>,
}

/// A node's `rate_limit`.
pub struct RateLimit {
    /// `None` if it is `unlimited`.
    pub rule: Option<Rule>,
    pub quota: bool,
    pub replaces: Vec<String>,
    pub metadata: Option<serde_json::Map<String, serde_json::Value>>,
}

impl Rule {
    /// An enforced rule with no name and no options.
    pub(super) fn plain(id: String, origin: Origin, limit: Limit, path: Arc<[Arc<Step>]>, template: Template) -> Rule {
        Rule {
            index: 0,
            id,
            name: None,
            origin,
            limit,
            lease: false,
            global: false,
            shadow: false,
            canary_percent: None,
            is_rate_limit: false,
            gate: Gate::Enforced,
            path,
            template,
            trial_apart: false,
            stat_path: OnceLock::new(),
        }
    }

    /// The bucket that `entries` reach under this rule, split off `arena`. `trial` says that it came from
    /// `Matches::shadow` or `Matches::trial_rate_limit`.
    #[inline]
    pub fn key(&self, entries: &[Entry<'_>], trial: bool, arena: &mut BytesMut) -> Key {
        self.template.fill(entries, (self.trial_apart && (trial || self.shadow)).then_some(TRIAL_SUFFIX), arena)
    }

    /// Whether it is in shadow for anyone.
    pub(super) fn is_trial(&self) -> bool {
        !matches!(self.gate, Gate::Enforced)
    }

    /// How many of a descriptor's entries lead to this rule.
    pub fn depth(&self) -> usize {
        self.path.len()
    }

    /// The limit in words, such as `100/1s token_bucket, burst 200`.
    pub fn describe(&self) -> String {
        let (algorithm, count) = (self.limit.algorithm(), self.limit.count());
        let period = period::canonical(self.limit.period());
        let mut text = match algorithm {
            Algorithm::Concurrent => format!("{count} concurrent, timeout {period}"),
            _ => format!("{count}/{period} {}", algorithm.name()),
        };
        if self.limit.capacity() != count {
            text += &format!(", burst {}", self.limit.capacity());
        }
        let options =
            [(self.limit.allows_debt(), ", charge after"), (self.lease, ", lease"), (self.global, ", global")];
        text.extend(options.into_iter().filter_map(|(set, word)| set.then_some(word)));
        text
    }

    /// envoyproxy/ratelimit's stat path, one `key` or `key_value` a level, with no request value in it.
    pub fn stat_path(&self) -> &[String] {
        self.stat_path.get_or_init(|| self.path.iter().map(|step| step.stat_name()).collect())
    }

    /// The stat path with request values, if `detailed_metric` or `value_to_metric` asks for them. Honours `redact`.
    pub fn detailed_stat_path(&self, entries: &[Entry<'_>]) -> Option<Vec<String>> {
        let everywhere = self.path.last()?.detailed_metric;
        let has_value = |step: &Step| (everywhere || step.value_to_metric) && step.shared.is_none();
        if !self.path.iter().any(|step| has_value(step)) {
            return None;
        }
        let level = |(step, entry): (&Arc<Step>, &Entry<'_>)| match entry.value {
            _ if !has_value(step) => step.stat_name(),
            [] => step.key.clone(),
            value if step.redact || value.len() > MAX_STAT_VALUE_BYTES => {
                format!("{}_{}", step.key, key::hashed(value))
            }
            value => format!("{}_{}", step.key, String::from_utf8_lossy(value)),
        };
        Some(self.path.iter().zip(entries).map(level).collect())
    }
}
