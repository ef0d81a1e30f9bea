//! Turns what the files say into domains.

mod builder;
mod overlap;
mod warnings;

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::Arc;

use siphasher::sip::SipHasher13;

use self::builder::Builder;
use super::finding::Findings;
use super::format::{Descriptor, RuleFile};
use super::key::{KeySpace, Template};
use super::matcher::{RegexCache, Table};
use super::period::MINUTE;
use super::{Domain, Rule, RuleSettings};
use crate::bucket::{Algorithm, Limit, Period};

/// Sorted by name, and not yet numbered. They are only fit for use if `findings` has no error.
pub(super) fn domains(
    files: Vec<RuleFile>,
    settings: &RuleSettings,
    key_prefix: &str,
    findings: &mut Findings,
) -> Vec<Domain> {
    let mut by_name: BTreeMap<String, Vec<RuleFile>> = BTreeMap::new();
    let mut repeats = Vec::new();
    for file in files {
        let group = by_name.entry(file.domain.clone()).or_default();
        match group.first() {
            Some(first) if !settings.merge_domain_config => {
                let message = format!("domain `{}` is already defined at {}", file.domain, first.origin);
                findings.error(
                    file.origin.clone(),
                    message,
                    "keep a domain in one file, or set MERGE_DOMAIN_CONFIG=true",
                );
                // Still compiled, for the errors in it.
                repeats.push(vec![file]);
            }
            _ => group.push(file),
        }
    }
    let mut regexes = RegexCache::default();
    let groups = by_name.into_values().chain(repeats);
    groups.map(|files| domain(files, settings, key_prefix, &mut regexes, findings)).collect()
}

fn domain(
    files: Vec<RuleFile>,
    settings: &RuleSettings,
    key_prefix: &str,
    regexes: &mut RegexCache,
    findings: &mut Findings,
) -> Domain {
    let (name, origin) = (files[0].domain.clone(), files[0].origin.clone());
    let calendar_month = settings.use_calendar_month_rate_limit;
    let tenant_key = agreed(&files, "tenant_key", |file| file.tenant_key.clone(), findings);
    let tenant_key = tenant_key.unwrap_or_else(|| "tenant".into());
    let route_key = agreed(&files, "route_key", |file| file.route_key.clone(), findings);
    let mode = agreed(&files, "mode", |file| file.mode, findings);
    let on_failure = agreed(&files, "on_failure", |file| file.on_failure, findings);
    let version = files.iter().filter_map(|file| file.version).max();
    let mut digest = SipHasher13::new();
    digest.write(&[u8::from(calendar_month)]);
    let mut redacted = Table::default();
    for file in &files {
        digest.write(&file.digest.to_le_bytes());
        note_redacted(&file.descriptors, &mut redacted);
    }

    let keys = KeySpace::new(key_prefix, &name, &tenant_key);
    let builder = Builder { keys: &keys, redacted: &redacted, calendar_month, regexes, findings, nodes: Vec::new() };
    let (mut nodes, children) = builder.build(files);
    overlap::resolve(&mut nodes, &tenant_key, findings);
    if findings.error_count() == 0 {
        warnings::review(&nodes, &children, findings);
    }

    let unused = Limit::new(Algorithm::FixedWindow, 0, Period::Micros(MINUTE), None);
    Domain {
        index: 0,
        name,
        version: version.unwrap_or_default(),
        digest: format!("{:012x}", digest.finish() >> 16),
        mode: mode.unwrap_or_default(),
        tenant_key,
        route_key: route_key.unwrap_or_else(|| "route".into()),
        override_rule: Rule::plain("override".into(), origin, unused, Arc::new([]), Template::default()),
        on_failure,
        has_canary_rate_limit: nodes.iter().any(|node| node.window().is_some_and(|rule| rule.canary_percent.is_some())),
        nodes,
        children,
        keys,
        redacted: redacted.into_keys().map(|key| (key, ())).collect(),
        calendar_month,
    }
}

/// A setting of the whole domain, which its merged files may leave out but not contradict.
fn agreed<T: PartialEq>(
    files: &[RuleFile],
    key: &str,
    setting: impl Fn(&RuleFile) -> Option<T>,
    findings: &mut Findings,
) -> Option<T> {
    let mut given = files.iter().filter_map(|file| Some((setting(file)?, &file.origin)));
    let (first, first_origin) = given.next()?;
    for (_, origin) in given.filter(|(other, _)| *other != first) {
        let message = format!("`{key}` differs from that of the same domain at {first_origin}");
        findings.error(origin.clone(), message, "it holds for the whole domain, so set it in one file");
    }
    Some(first)
}

/// Each key that a node redacts, and whether such a node is fully enforced: a trial must not change others' keys.
fn note_redacted(descriptors: &[Descriptor], redacted: &mut Table<bool>) {
    for node in descriptors {
        if node.redact {
            *redacted.entry(node.key.as_bytes().into()).or_default() |= !is_trial(node);
        }
        note_redacted(&node.descriptors, redacted);
    }
}

/// Whether a node, with all below it, is there only to try something out.
fn is_trial(node: &Descriptor) -> bool {
    let on_trial = |limit: &super::format::LimitItem| limit.shadow_mode || limit.enforce.is_some();
    let has_other = node.rate_limit.is_some() || node.cost.is_some() || node.on_failure.is_some();
    let own_are_trials = node.shadow_mode
        || node.enforce.is_some()
        || !has_other
            && match node.limits.as_deref() {
                None => !node.descriptors.is_empty(),
                Some(limits) => !limits.is_empty() && limits.iter().all(on_trial),
            };
    own_are_trials && node.descriptors.iter().all(is_trial)
}
