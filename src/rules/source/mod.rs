//! Where rules come from: files that are read once, or files that are watched.
//!
//! A source builds a [`RuleSet`] and hands it to [`LiveRules::publish`](super::LiveRules::publish). One that has no
//! YAML fills in the [model](super::model) and calls [`RuleSet::compile`].

mod files;
mod watcher;

use self::files::Location;
use super::finding::Findings;
use super::format::{self, FileContent, Manifests};
use super::{Capabilities, LoadError, RuleSet, RuleSettings};

impl RuleSet {
    /// Loads the files once for a command such as `check`, with every capability, and from ConfigMap manifests too.
    pub fn review(settings: &RuleSettings) -> Result<RuleSet, LoadError> {
        RuleSet::from_files(&Location::new(settings).read()?, settings, Capabilities::ALL, Manifests::Open)
    }

    /// Loads one file's text, with default settings and every capability.
    pub fn parse(text: &str) -> Result<RuleSet, LoadError> {
        let file = FileContent { path: "rules.yaml".into(), bytes: text.into() };
        RuleSet::from_files(&[file], &RuleSettings::default(), Capabilities::ALL, Manifests::Refuse)
    }

    pub(super) fn from_files(
        files: &[FileContent],
        settings: &RuleSettings,
        capabilities: Capabilities,
        manifests: Manifests,
    ) -> Result<RuleSet, LoadError> {
        let mut findings = Findings::default();
        let configs = format::read(files, manifests, &mut findings);
        RuleSet::compile(configs, settings, capabilities, findings)
    }
}
