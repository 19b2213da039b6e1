//! Finds and reads the members of a data set in CIFAR's layout, in its binary or Python edition.

use super::containers::open_archive;
use super::readers::pickle;
use super::spec::{DATASET_SPECS, DatasetSpec};
use super::tree::Directory;
use super::walk::Candidate;
use anyhow::{Context, Result, bail};
use bytes::Bytes;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::path::Path;

/// The files of the binary edition, by name.
pub struct Members {
    pub spec: &'static DatasetSpec,
    pub files: BTreeMap<&'static str, Bytes>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Edition {
    Binary,
    Python,
}

impl Edition {
    /// This edition's name for the binary edition's `member`.
    fn get_file_name(self, spec: &DatasetSpec, member: &'static str) -> &'static str {
        match self {
            Self::Binary => member,
            Self::Python if member == spec.class_names => spec.python.class_names,
            Self::Python => member.trim_end_matches(".bin"),
        }
    }
}

pub fn read_archive(path: &Path) -> Result<Members> {
    let tree = open_archive(path, &Candidate::from_path(path).read_all()?)?
        .with_context(|| format!("{} is not a complete .tar.gz archive; fetch it again", path.display()))?;
    find_members(&tree)?.with_context(|| format!("{} holds no CIFAR batches, such as data_batch_1.bin", path.display()))
}

/// Reads the members that are present.
pub fn read_directory(spec: &'static DatasetSpec, edition: Edition, directory: &Path) -> Result<Members> {
    read_members(spec, edition, |name| {
        Some(Candidate::from_path(&directory.join(name))).filter(|file| file.path.exists())
    })
}

fn read_members(
    spec: &'static DatasetSpec,
    edition: Edition,
    find_file: impl Fn(&str) -> Option<Candidate>,
) -> Result<Members> {
    let find = |member| Some((member, find_file(edition.get_file_name(spec, member))?));
    let read = |(member, file): (&'static str, Candidate)| {
        let bytes = file.read_all()?;
        let converted = match edition {
            Edition::Binary => return Ok((member, bytes)),
            Edition::Python if member == spec.class_names => pickle::convert_class_names(&bytes, spec),
            Edition::Python => pickle::convert_batch(&bytes, spec),
        };
        Ok((member, converted.with_context(|| format!("cannot read {}", file.path.display()))?.into()))
    };
    let files: Vec<_> = spec.members().filter_map(find).collect();
    Ok(Members { spec, files: files.into_par_iter().map(read).collect::<Result<_>>()? })
}

/// The batches at any depth of `tree`, if it has any.
pub fn find_members(tree: &Directory) -> Result<Option<Members>> {
    let mut found = Vec::new();
    for directory in tree.list_directories().into_iter().filter(|directory| directory.count_own_images() < 2) {
        for spec in DATASET_SPECS {
            let has_batch = |edition: &Edition| {
                let mut batches = spec.members().filter(|&member| member != spec.class_names);
                batches.any(|member| {
                    directory
                        .get_file(edition.get_file_name(spec, member))
                        .is_some_and(|file| *edition == Edition::Binary || pickle::has_pickle_header(file))
                })
            };
            let edition = [Edition::Binary, Edition::Python].into_iter().find(has_batch);
            found.extend(edition.map(|edition| (directory, spec, edition)));
        }
    }
    match found[..] {
        [] => Ok(None),
        [(directory, spec, edition)] => read_members(spec, edition, |name| directory.get_file(name).cloned()).map(Some),
        [(first, ..), (second, ..), ..] => bail!(
            "{} holds more than one data set, in {} and {}; name the directory of one, unpacked",
            tree.path.display(),
            first.path.display(),
            second.path.display()
        ),
    }
}

impl Members {
    /// The first expected member that is missing or has another SHA-256.
    pub fn find_mismatch<'a>(&self, expected: &[(&'a str, &str)]) -> Option<&'a str> {
        use sha2::{Digest, Sha256};
        let differs = |(name, hash): &&(&str, &str)| {
            self.files.get(name).is_none_or(|bytes| super::hex(&Sha256::digest(bytes)) != *hash)
        };
        expected.par_iter().find_first(differs).map(|(name, _)| *name)
    }
}
