//! The files of a source as one tree, whether they are on disk or in an archive.

use super::walk::{Candidate, Thumbnails, WalkEntry, walk};
use crate::monitor::format_count;
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

const MAX_DESCRIBED_ENTRIES: usize = 6;

pub struct Directory {
    pub path: PathBuf,
    pub entries: BTreeMap<OsString, Entry>,
    /// The files at any depth that have an image's extension.
    pub image_count: usize,
}

pub enum Entry {
    File(Candidate),
    Directory(Directory),
}

impl Directory {
    pub fn new(path: PathBuf) -> Self {
        Self { path, entries: BTreeMap::new(), image_count: 0 }
    }

    pub fn read(root: &Path, thumbnails: Thumbnails) -> Result<Self> {
        root.read_dir().with_context(|| format!("cannot list {}", root.display()))?;
        let mut tree = Self::new(root.into());
        for entry in walk(walkdir::WalkDir::new(root).min_depth(1), thumbnails) {
            let (path, file) = match entry {
                WalkEntry::File(file) => (file.path.clone(), Some(file)),
                WalkEntry::Directory(path) => (path, None),
            };
            tree.insert(&Vec::from_iter(path.strip_prefix(root)?), file.map(Entry::File));
        }
        Ok(tree)
    }

    /// Creates the directories along `names`. If `entry` is given, the last name is its own.
    pub fn insert(&mut self, names: &[&OsStr], entry: Option<Entry>) {
        let Some((&name, rest)) = names.split_first() else { return };
        self.image_count += match &entry {
            Some(Entry::File(file)) => usize::from(file.must_be_image),
            Some(Entry::Directory(directory)) => directory.image_count,
            None => 0,
        };
        match entry {
            Some(entry) if rest.is_empty() => drop(self.entries.insert(name.into(), entry)),
            entry => {
                if !matches!(self.entries.get(name), Some(Entry::Directory(_))) {
                    self.entries.insert(name.into(), Entry::Directory(Self::new(self.path.join(name))));
                }
                if let Some(Entry::Directory(child)) = self.entries.get_mut(name) {
                    child.insert(rest, entry);
                }
            }
        }
    }

    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        self.path.file_name().unwrap_or_default().to_string_lossy()
    }

    pub fn subdirectories(&self) -> impl Iterator<Item = &Self> {
        self.entries.values().filter_map(|entry| match entry {
            Entry::Directory(directory) => Some(directory),
            Entry::File(_) => None,
        })
    }

    pub fn get_file(&self, name: &str) -> Option<&Candidate> {
        match self.entries.get(OsStr::new(name))? {
            Entry::File(file) => Some(file),
            Entry::Directory(_) => None,
        }
    }

    /// The images in this directory itself.
    pub fn count_own_images(&self) -> usize {
        self.image_count - self.subdirectories().map(|directory| directory.image_count).sum::<usize>()
    }

    /// This directory and all below it, depth first.
    pub fn list_directories(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.subdirectories().flat_map(Self::list_directories)).collect()
    }

    /// The files at any depth that `is_selected` accepts, depth first and by name.
    pub fn find_files(&self, is_selected: &dyn Fn(&Candidate) -> bool) -> Vec<&Candidate> {
        let mut files = Vec::new();
        for entry in self.entries.values() {
            match entry {
                Entry::File(file) => files.extend(is_selected(file).then_some(file)),
                Entry::Directory(directory) => files.extend(directory.find_files(is_selected)),
            }
        }
        files
    }

    /// An indented outline of `depth` levels, for errors.
    pub fn describe(&self, depth: usize) -> String {
        let mut text = String::new();
        let mut entries =
            self.entries.iter().filter(|(_, entry)| !matches!(entry, Entry::File(file) if file.must_be_image));
        for (name, entry) in entries.by_ref().take(MAX_DESCRIBED_ENTRIES) {
            text += &format!("\n  {}", name.to_string_lossy().escape_debug());
            if let Entry::Directory(directory) = entry {
                text += &format!("/ ({} images)", format_count(directory.image_count));
                text += &if depth > 1 { directory.describe(depth - 1).replace('\n', "\n  ") } else { String::new() };
            }
        }
        match entries.count() {
            0 => text,
            count => format!("{text}\n  and {} more", format_count(count)),
        }
    }
}
