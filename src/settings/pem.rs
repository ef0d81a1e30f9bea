//! Reads the PEM files that settings name. Each error names the variable.

use std::path::Path;

use anyhow::{Context, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub fn read(variable: &str, path: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("{variable}: cannot read {}", path.display()))
}

/// Fails if the file holds none.
pub fn certificates(variable: &str, path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(&read(variable, path)?).collect::<Result<Vec<_>, _>>();
    let found = found.with_context(|| format!("{variable}: {} is not valid PEM", path.display()))?;
    ensure!(!found.is_empty(), "{variable}: {} holds no PEM certificate", path.display());
    Ok(found)
}
