//! The SHA-256 digests that a published data set's members must have.

use super::archive::Members;
use super::hex;
use super::spec::DatasetSpec;
use crate::files;
use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};
use std::path::Path;

/// A listing in the format of `sha256sum`.
pub struct Checksums(pub String);

impl Checksums {
    /// Those in the file that `$CIFAR_CHECKSUMS` names, or else the published ones, if there are any.
    pub fn find(spec: &DatasetSpec) -> Result<Option<Self>> {
        if let Some(path) = std::env::var_os("CIFAR_CHECKSUMS") {
            return Self::read(path.as_ref()).map(Some);
        }
        let lines = spec.checksums.iter().map(|(name, digest)| format!("{digest}  {name}\n"));
        Ok((!spec.checksums.is_empty()).then(|| Self(lines.collect())))
    }

    pub fn read(path: &Path) -> Result<Self> {
        files::read_text(path).map(Self)
    }

    pub fn compute(members: &Members) -> Self {
        Self(members.files.iter().map(|(name, bytes)| format!("{}  {name}\n", hex(&Sha256::digest(bytes)))).collect())
    }

    pub fn verify(&self, members: &Members) -> Result<()> {
        if let Some(missing) = members.spec.members().find(|name| !members.files.contains_key(name)) {
            bail!("{missing} is missing");
        }
        let find_digest = |name| self.0.lines().find(|line| line.trim_end().ends_with(name))?.split_whitespace().next();
        let expected: Vec<_> =
            members.spec.members().map(|name| (name, find_digest(name).unwrap_or_default())).collect();
        match members.find_mismatch(&expected) {
            Some(name) => bail!("{name} has the wrong SHA-256"),
            None => Ok(()),
        }
    }
}

/// Whether the file at `path` has the SHA-256 of the published archive.
pub fn is_official_archive(spec: &DatasetSpec, path: &Path) -> Result<bool> {
    let Some(expected) = spec.archive_checksum else { return Ok(false) };
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hex(&Sha256::digest(bytes)) == expected)
}
