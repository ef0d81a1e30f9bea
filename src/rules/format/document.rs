//! From a file's bytes to its documents: rule files, or Kubernetes manifests that hold some.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use super::hints::Place;
use super::reader::{Lines, Reader};
use super::types::RuleFile;
use super::yaml::{self, Budget, Value, Yaml};
use crate::rules::files::{Source, is_ignored};
use crate::rules::finding::Findings;
use crate::rules::{Capabilities, Origin};

/// What to do with a Kubernetes manifest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manifests {
    Refuse,
    /// Read the rule files under each ConfigMap's `data`.
    Open,
}

pub fn read(
    sources: &[Source],
    capabilities: Capabilities,
    manifests: Manifests,
    findings: &mut Findings,
) -> Vec<RuleFile> {
    let mut loaded = Loaded::default();
    for source in sources {
        let mut reader = Reader { file: Origin::whole(&source.path), lines: Lines::After(0), capabilities, findings };
        match str::from_utf8(&source.bytes) {
            Ok(text) => loaded.read_text(text, manifests, &mut reader),
            Err(error) => {
                let line = 1 + memchr::memchr_iter(b'\n', &source.bytes[..error.valid_up_to()]).count();
                reader.error(line, "the file is not UTF-8", "save it as UTF-8, not as UTF-16 or in a code page");
            }
        }
    }
    loaded.files
}

#[derive(Default)]
struct Loaded {
    files: Vec<RuleFile>,
    budget: Budget,
}

impl Loaded {
    fn read_text(&mut self, text: &str, manifests: Manifests, reader: &mut Reader<'_>) {
        let text = &*yaml::with_distinct_anchors(text.trim_start_matches('\u{feff}'));
        let before = (self.files.len(), reader.findings.error_count());
        let mut faults = Vec::new();
        let documents = yaml::parse(text, &mut self.budget, &mut faults);
        for fault in faults {
            reader.error(fault.line, fault.message, fault.hint);
        }
        for document in documents.iter().filter(|document| !document.is_null()) {
            match (document.get("apiVersion").and(document.get("kind")), manifests) {
                (None, _) => self.files.extend(reader.rule_file(document)),
                (Some(_), Manifests::Open) => self.read_manifest(document, text, reader),
                (Some(_), Manifests::Refuse) => reader.error(
                    document.line,
                    "this is a Kubernetes manifest, not a rule file",
                    "mount the ConfigMap and name its folder; `tidegate check` reads manifests as they are",
                ),
            }
        }
        if before == (self.files.len(), reader.findings.error_count()) {
            reader.error(
                0,
                "the file has no rules",
                "a rule file starts with `domain:`; delete one that is not needed",
            );
        }
    }

    fn read_manifest(&mut self, manifest: &Yaml<'_>, text: &str, reader: &mut Reader<'_>) {
        if let Some(Yaml { value: Value::List(items), .. }) = manifest.get("items") {
            items.iter().for_each(|item| self.read_manifest(item, text, reader));
        }
        let is_configmap = manifest.get("kind").and_then(Yaml::text) == Some("ConfigMap");
        let files = manifest.get("data").filter(|_| is_configmap).map_or(&[][..], Yaml::fields);
        // The same manifest often has ConfigMaps for Envoy or statsd.
        if !files.iter().any(|file| file.value.text().is_some_and(looks_like_rules)) {
            return;
        }
        let lines: Vec<_> = text.lines().collect();
        for file in files.iter().filter(|file| !is_ignored(&file.name)) {
            let after_name = lines.get(file.line - 1).and_then(|line| line.split_once(':'));
            let is_block = after_name.is_some_and(|(_, rest)| rest.trim_start().starts_with('|'));
            reader.lines = if is_block { Lines::After(file.line) } else { Lines::AllOn(file.line) };
            self.read_text(file.value.text().unwrap_or_default(), Manifests::Refuse, reader);
        }
        reader.lines = Lines::After(0);
    }
}

fn looks_like_rules(text: &str) -> bool {
    let is_json = text.trim_start().starts_with('{') && text.contains("\"domain\"") && text.contains("\"descriptors\"");
    is_json || text.lines().any(|line| line.starts_with("domain:") || line.starts_with("descriptors:"))
}

impl Reader<'_> {
    fn rule_file(&mut self, document: &Yaml<'_>) -> Option<RuleFile> {
        let mut hasher = SipHasher13::new();
        document.digest(&mut hasher);
        let mut file = RuleFile {
            origin: self.file.at(self.line(document.line)),
            digest: hasher.finish(),
            domain: String::new(),
            name: None,
            version: None,
            mode: None,
            on_failure: None,
            tenant_key: None,
            route_key: None,
            descriptors: Vec::new(),
        };
        for field in self.mapping(document, Place::File, "domain: NAME")? {
            match &*field.name {
                "domain" => file.domain = self.name(field).unwrap_or_default(),
                "name" => file.name = self.name(field),
                "version" => file.version = self.number(field, 0..=u64::MAX),
                "mode" => file.mode = self.variant(field),
                "on_failure" => file.on_failure = self.variant(field),
                "tenant_key" => file.tenant_key = self.name(field),
                "route_key" => file.route_key = self.name(field),
                "descriptors" => file.descriptors = self.descriptors(field, 1),
                _ => self.unknown(field, Place::File),
            }
        }
        if file.domain.is_empty() {
            self.error(
                document.line,
                "`domain` is missing or empty",
                "add `domain:` with the one that Envoy's filter sends",
            );
            return None;
        }
        Some(file)
    }
}
