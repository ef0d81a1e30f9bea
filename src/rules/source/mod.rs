//! Where rules come from: files that are read once, or files that are watched.
//!
//! A source builds a [`RuleSet`] and hands it to [`LiveRules::publish`](super::LiveRules::publish). One that has no
//! YAML fills in the [model](super::model) and calls [`RuleSet::compile`].

mod files;
mod watcher;

use self::files::Location;
use super::finding::Findings;
use super::format::{self, FileContent, Manifests};
use super::model::DomainConfig;
use super::{Capabilities, LoadError, RuleSet, RuleSettings};

impl RuleSet {
    /// Loads the files once for a command such as `check`, with every capability, and from ConfigMap manifests too.
    pub fn review(settings: &RuleSettings) -> Result<RuleSet, LoadError> {
        RuleSet::review_with(settings, |_| ())
    }

    /// Like [`RuleSet::review`], but `rewrite` changes each domain before it is compiled.
    pub fn review_with(settings: &RuleSettings, rewrite: impl Fn(&mut DomainConfig)) -> Result<RuleSet, LoadError> {
        let mut findings = Findings::default();
        let mut configs = format::read(&Location::new(settings).read()?, Manifests::Open, &mut findings);
        configs.iter_mut().for_each(rewrite);
        RuleSet::compile(configs, settings, Capabilities::ALL, findings)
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
