//! `predict --copy-to`: copies each image into a directory named after its class, and never replaces a file.

use crate::files::{AtomicFile, create_directory, resolve_links};
use anyhow::{Context, Result};
use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Leaves room for a suffix within the 255 bytes that file systems allow a name.
const MAX_NAME_BYTES: usize = 200;

pub struct ClassCopier {
    /// By class, without symbolic links.
    directories: HashMap<String, PathBuf>,
}

/// A name for `class` that is one path component on every system.
fn sanitise_name(class: &str) -> String {
    let is_reserved = |character: char| character.is_control() || r#"/\:*?"<>|"#.contains(character);
    let mut name = class[..class.floor_char_boundary(MAX_NAME_BYTES)].replace(is_reserved, "_");
    let stem = name.split('.').next().unwrap_or_default().trim_end_matches(|digit: char| digit.is_ascii_digit());
    if stem.is_empty() && !name.starts_with(|digit: char| digit.is_ascii_digit())
        || cfg!(windows) && ["con", "prn", "aux", "nul", "com", "lpt"].contains(&stem.to_lowercase().as_str())
    {
        name.insert(0, '_');
    }
    if name.ends_with(['.', ' ']) {
        name.push('_');
    }
    name
}

impl ClassCopier {
    pub fn create(root: &Path, classes: &[String]) -> Result<Self> {
        create_directory(root)?;
        // Where case does not distinguish names, the classes `A` and `a` would share a directory.
        let (root, mut used_names) = (resolve_links(root), HashSet::new());
        let choose_directory = |class: &String| {
            let base = sanitise_name(class);
            let mut names = std::iter::once(base.clone()).chain((2..).map(|number: usize| format!("{base}-{number}")));
            (class.clone(), root.join(names.find(|name| used_names.insert(name.to_lowercase())).unwrap_or_default()))
        };
        Ok(Self { directories: classes.iter().map(choose_directory).collect() })
    }

    /// The class directories below `input`, which hold copies, as a walk of `input` names them.
    pub fn list_nested_directories(&self, input: &Path) -> Vec<PathBuf> {
        let root = resolve_links(input);
        let nested = self.directories.values().filter(|directory| **directory != root);
        nested.filter_map(|directory| Some(input.join(directory.strip_prefix(&root).ok()?))).collect()
    }

    /// A name that another image has gets a number. An image that is already there is not copied again.
    pub fn copy_image(&self, path: &Path, class: &str) -> Result<()> {
        let (directory, bytes) = (&self.directories[class], std::fs::read(path));
        let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
        create_directory(directory)?;
        for number in 1usize.. {
            let mut name = OsString::from(path.file_stem().unwrap_or_default());
            name.push(if number == 1 { String::new() } else { format!("-{number}") });
            name.extend(path.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
            let target = directory.join(name);
            let is_stored = match target.symlink_metadata() {
                Ok(existing) => {
                    existing.len() == bytes.len() as u64 && std::fs::read(&target).is_ok_and(|other| other == bytes)
                }
                Err(_) => AtomicFile::write_new(&target, &bytes)?,
            };
            if is_stored {
                break;
            }
        }
        Ok(())
    }
}
