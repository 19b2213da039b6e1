//! Finds the image file that a label table names: by path, by file name, or by a name without its extension.

use super::names::{fold_name, parse_integer};
use crate::dataset::walk::has_image_extension;
use std::collections::{HashMap, HashSet};
use std::path::Path;

pub struct FileIndex<'a> {
    paths: Vec<&'a Path>,
    by_stem: HashMap<String, Vec<usize>>,
    directory_names: HashSet<String>,
}

/// A spreadsheet turns the stem `007` into `7` or `7.0`.
fn create_key(file_name: &str) -> String {
    let stem = file_name.rsplit_once('.').filter(|_| has_image_extension(file_name.as_ref())).map(|(stem, _)| stem);
    let stem = stem.unwrap_or(file_name);
    parse_integer(stem).map_or_else(|| fold_name(stem), |number| number.to_string())
}

fn get_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Keeps the `indices` with the highest score.
pub fn retain_best<Score: Ord>(indices: &mut Vec<usize>, compute_score: impl Fn(usize) -> Score) {
    if indices.len() > 1 {
        let best = indices.iter().map(|&index| compute_score(index)).max();
        indices.retain(|&index| Some(compute_score(index)) == best);
    }
}

impl<'a> FileIndex<'a> {
    pub fn new(paths: Vec<&'a Path>) -> Self {
        let mut by_stem = HashMap::<_, Vec<_>>::with_capacity(paths.len());
        paths
            .iter()
            .enumerate()
            .for_each(|(index, path)| by_stem.entry(create_key(&get_name(path))).or_default().push(index));
        let mut parents: Vec<_> = paths.iter().filter_map(|path| path.parent()).collect();
        parents.dedup_by_key(|parent| parent.as_os_str());
        Self {
            directory_names: parents.into_iter().map(|parent| fold_name(&get_name(parent))).collect(),
            paths,
            by_stem,
        }
    }

    /// Whether any file has the name that `id` ends with.
    pub fn has_name(&self, id: &str) -> bool {
        id.rsplit(['/', '\\']).next().is_some_and(|name| self.by_stem.contains_key(&create_key(name)))
    }

    /// The indices of the files that match `id` best, of those that `is_eligible` accepts.
    pub fn find(&self, id: &str, is_eligible: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut components = id.rsplit(['/', '\\']);
        let name = components.next().unwrap_or_default();
        let directories: Vec<_> = components.map(fold_name).collect();
        let count_shared_directories = |index: usize| {
            let names = self.paths[index].iter().rev().skip(1).map(|name| fold_name(&name.to_string_lossy()));
            directories.iter().zip(names).take_while(|(expected, name)| *expected == name).count()
        };
        // A directory that does not exist here is from the machine that wrote the table.
        let names_directory = directories.first().is_some_and(|name| self.directory_names.contains(name));
        let is_match =
            |&index: &usize| if names_directory { count_shared_directories(index) > 0 } else { is_eligible(index) };
        let mut indices =
            Vec::from_iter(self.by_stem.get(&create_key(name)).into_iter().flatten().copied().filter(is_match));
        retain_best(&mut indices, |index| {
            let path = self.paths[index];
            (count_shared_directories(index), get_name(path) == name, path.file_stem().is_some_and(|stem| stem == name))
        });
        indices
    }
}
