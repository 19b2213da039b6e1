//! Finds the directories that hold class directories: the root, or one for each split.

use super::names::{SplitName, has_any_word, is_generic};
use crate::dataset::split::Split;
use crate::dataset::tree::Directory;
use anyhow::{Result, anyhow, bail};
use std::collections::BTreeMap;

/// The words of a directory that lies beside `train`, and has no labels.
const UNLABELLED_WORDS: [&str; 5] = ["unlabeled", "unlabelled", "pred", "predict", "prediction"];
/// Among more directories than this, one such as `bullet_train` is a class.
const MAX_SPLIT_DIRECTORIES: usize = 4;

pub struct Layout<'a> {
    /// Each split's directory. A source without split directories is all `Split::Train`.
    pub parts: BTreeMap<Split, &'a Directory>,
    pub has_splits: bool,
    /// Directories beside the split directories.
    pub excluded: Vec<&'a Directory>,
}

/// The subdirectories that hold images. If no file has an image's extension, that is unknown, and all count.
pub fn list_populated(directory: &Directory) -> Vec<&Directory> {
    directory.subdirectories().filter(|child| child.image_count > 0 || directory.image_count == 0).collect()
}

fn create_unclear_error(root: &Directory, problem: &str) -> anyhow::Error {
    anyhow!(
        "the layout of {} is unclear: {problem}. Name the directory that holds the classes, or the train, val and test directories. It holds:{}",
        root.path.display(),
        root.describe(3)
    )
}

impl<'a> Layout<'a> {
    pub fn without_splits(root: &'a Directory) -> Self {
        Self { parts: [(Split::Train, root)].into(), has_splits: false, excluded: Vec::new() }
    }

    /// A directory that is named after one of `model_classes` is never taken for a wrapper.
    pub fn find(root: &'a Directory, model_classes: &[String]) -> Result<Self> {
        let inner = unwrap(root, model_classes);
        let mut layout = Self { parts: BTreeMap::new(), has_splits: true, excluded: Vec::new() };
        for (split, directory) in find_split_directories(inner, root)? {
            if let Some(other) = layout.parts.insert(split, unwrap(directory, model_classes)) {
                let (first, second) = (other.path.display(), directory.path.display());
                return Err(create_unclear_error(root, &format!("both {first} and {second} could be the same split")));
            }
        }
        if layout.parts.is_empty() {
            let split = SplitName::parse_unqualified(&inner.name()).filter(|_| inner.path != root.path);
            (layout.parts, layout.has_splits) = ([(split.unwrap_or(Split::Train), inner)].into(), split.is_some());
        } else {
            let is_part = |child: &Directory| layout.parts.values().any(|part| part.path.starts_with(&child.path));
            layout.excluded = inner.subdirectories().filter(|child| !is_part(child)).collect();
        }
        for &part in layout.parts.values() {
            let holds_splits = |directory: &&Directory| {
                let splits = find_split_directories(directory, root).unwrap_or_default();
                splits.iter().any(|(_, directory)| has_classes(directory))
            };
            if let Some(directory) = part.subdirectories().find(holds_splits) {
                let problem = format!("{} would be a class, but it has splits of its own", directory.path.display());
                return Err(create_unclear_error(root, &problem));
            }
            if layout.has_splits && !find_split_directories(part, root)?.is_empty() {
                return Err(create_unclear_error(root, &format!("{} has splits of its own", part.path.display())));
            }
        }
        Ok(layout)
    }

    /// The layout as stored format 1 found it: only exact split names, and no wrappers.
    pub fn find_format_1(root: &'a Directory) -> Result<Self> {
        let (mut layout, mut has_splits) =
            (Self { parts: BTreeMap::new(), has_splits: true, excluded: Vec::new() }, false);
        for directory in root.subdirectories() {
            let split = match directory.name().to_lowercase().as_str() {
                "train" => Split::Train,
                "val" | "valid" | "validation" => Split::Val,
                "test" => Split::Test,
                _ => {
                    layout.excluded.push(directory);
                    continue;
                }
            };
            has_splits |= directory.subdirectories().count() > usize::from(directory.count_own_images() > 0);
            if let Some(other) = layout.parts.insert(split, directory) {
                bail!(
                    "both {} and {} could be the same split; keep one",
                    other.path.display(),
                    directory.path.display()
                );
            }
        }
        Ok(if has_splits { layout } else { Self::without_splits(root) })
    }
}

/// Descends through directories that only wrap another.
fn unwrap<'a>(mut directory: &'a Directory, model_classes: &[String]) -> &'a Directory {
    while let [child] = list_populated(directory)[..] {
        let name = child.name();
        let is_wrapped = !list_populated(child).is_empty()
            || is_generic(&name)
            || name == directory.name() && SplitName::parse(&name).is_some();
        if !is_wrapped || directory.count_own_images() > child.image_count || model_classes.contains(&name.into()) {
            break;
        }
        directory = child;
    }
    directory
}

fn has_classes(directory: &Directory) -> bool {
    list_populated(unwrap(directory, &[])).len() >= 2
}

/// Empty if the subdirectories of `directory` are classes, of which one may well be `train` or `test_tube`.
fn find_split_directories<'a>(directory: &'a Directory, root: &Directory) -> Result<Vec<(Split, &'a Directory)>> {
    let children = list_populated(directory);
    let named: Vec<_> = children.iter().filter_map(|&child| Some((SplitName::parse(&child.name())?, child))).collect();
    let has_counterpart = |name: &SplitName| {
        named.iter().any(|(other, _)| other.split != name.split && other.qualifiers == name.qualifiers)
    };
    let has_unlabelled = || children.iter().any(|child| has_any_word(&child.name(), &UNLABELLED_WORDS));
    let is_certain = |(name, child): &&(SplitName, &Directory)| {
        let is_plausible = children.len() <= MAX_SPLIT_DIRECTORIES || name.qualifiers.is_empty();
        is_plausible && has_counterpart(name) || name.qualifiers.is_empty() && (has_classes(child) || has_unlabelled())
    };
    let mut splits: Vec<_> = named.iter().filter(is_certain).map(|(name, child)| (name.split, *child)).collect();
    let certain_splits: Vec<_> = splits.iter().map(|(split, _)| *split).collect();
    for (name, child) in named.iter().filter(|(name, _)| !certain_splits.contains(&name.split)) {
        if !certain_splits.is_empty() && (name.qualifiers.is_empty() || has_classes(child)) {
            splits.push((name.split, child));
        } else if has_classes(child) && (children.len() <= MAX_SPLIT_DIRECTORIES || has_counterpart(name)) {
            return Err(create_unclear_error(root, &format!("{} could be a split or a class", child.path.display())));
        }
    }
    Ok(splits)
}
