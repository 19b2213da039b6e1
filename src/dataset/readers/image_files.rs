//! Image files, labelled by their class directories or by label tables.

use super::file_index::{FileIndex, retain_best};
use super::layout::{Layout, list_populated};
use super::names::{SplitName, find_split, fold_name, has_any_word};
use super::table::{Columns, Table};
use crate::dataset::LoadOptions;
use crate::dataset::catalog::{Catalog, ClassOrder, ImageData, Sample};
use crate::dataset::split::{Split, SplitVersion};
use crate::dataset::tree::{Directory, Entry};
use crate::dataset::walk::{Candidate, has_extension};
use crate::monitor::{Monitor, format_count};
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

const TABLE_WORDS: [&str; 7] = ["label", "labels", "metadata", "annotations", "classes", "truth", "groundtruth"];
const OUTPUT_WORDS: [&str; 7] = ["submission", "sample", "pred", "preds", "prediction", "predictions", "audit"];
/// A table agrees with the directories if this fraction of its rows have their directory's most frequent label.
const MIN_AGREEMENT: f64 = 0.9;

#[derive(Clone)]
struct ImageFile<'a> {
    file: &'a Candidate,
    split: Option<Split>,
    label: Option<Arc<str>>,
    /// The directory to name if the image gets no label.
    group: &'a Path,
}

/// What a table says about the image at `index`.
struct Assignment {
    index: usize,
    label: Arc<str>,
    split: Option<Split>,
}

pub fn is_table(path: &Path) -> bool {
    has_extension(path, &["csv", "tsv"])
}

pub fn read(root: &Directory, options: &LoadOptions, monitor: &dyn Monitor) -> Result<Catalog> {
    let is_format_1 = options.version == SplitVersion::V1 && options.labels.is_none();
    let layout = match is_format_1 {
        true => Layout::find_format_1(root)?,
        false => match Layout::find(root, options.model_classes) {
            Err(_) if options.labels.is_some() => Layout::without_splits(root),
            layout => layout?,
        },
    };
    let mut catalog = Catalog::new(ClassOrder::Alphabetical);
    let mut images = Vec::new();
    list_images(root, &layout, None, &mut images, &mut catalog)?;

    let mut uses_table = false;
    if let Some(path) = options.labels {
        ensure!(!has_extension(path, &["npy"]), "image files need a CSV table of their names, not {}", path.display());
        let assignments = match_tables(root, &images, &[&Candidate::from_path(path)], true, monitor)?;
        let classes: HashSet<_> = images.iter().filter_map(|image| image.label.as_deref().map(fold_name)).collect();
        // A table in the directories' own terms corrects them, and need not list every image.
        uses_table = !assignments.iter().all(|assignment| classes.contains(&fold_name(&assignment.label)));
        apply_assignments(&mut images, assignments, uses_table);
    } else if !is_format_1 {
        let tables = root.find_files(&|file| is_table(&file.path) && is_label_table_name(&file.path));
        uses_table = apply_found_tables(root, &layout, &tables, &mut images, monitor)?;
    }
    if uses_table {
        (catalog.class_order, catalog.class_directories) = (ClassOrder::Numeric, Vec::new());
    }
    if images.iter().all(|image| image.label.is_none()) {
        bail!(
            "found no labelled images in {0}: they have no class directories, and no label table. Put each class in a directory of its own, as in {0}/cat/1.jpg, or name a table with --labels. It holds {1} images{2}",
            root.path.display(),
            format_count(root.image_count),
            root.describe(2)
        );
    }
    warn_of_unlabelled_images(&images, &layout, uses_table, monitor);
    catalog.samples.extend(images.into_iter().filter_map(|ImageFile { file, split, label, .. }| {
        Some(Sample { split: split.unwrap_or(Split::Train), label: Some(label?), image: ImageData::File(file.clone()) })
    }));
    Ok(Catalog { has_applied_labels: true, ..catalog })
}

pub fn is_label_table_name(path: &Path) -> bool {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    (has_any_word(&name, &TABLE_WORDS) || SplitName::parse(&name).is_some()) && !has_any_word(&name, &OUTPUT_WORDS)
}

/// Appends the files below `directory`, which is not within a class directory, to `images`.
fn list_images<'a>(
    directory: &'a Directory,
    layout: &Layout,
    excluded_directory: Option<&'a Path>,
    images: &mut Vec<ImageFile<'a>>,
    catalog: &mut Catalog,
) -> Result<()> {
    let part = layout.parts.iter().find(|(_, part)| std::ptr::eq(**part, directory)).map(|(&split, _)| split);
    let is_excluded = layout.excluded.iter().any(|&other| std::ptr::eq(other, directory));
    let excluded_directory = excluded_directory.or(is_excluded.then_some(&directory.path));
    let (split, group) = (part.filter(|_| layout.has_splits), excluded_directory.unwrap_or(&directory.path));
    for (name, entry) in &directory.entries {
        match (entry, part) {
            (Entry::File(file), _) if !file.must_be_image => {}
            (Entry::File(file), _) => images.push(ImageFile { file, split, label: None, group }),
            (Entry::Directory(child), None) => list_images(child, layout, excluded_directory, images, catalog)?,
            (Entry::Directory(child), Some(part)) => {
                let describe =
                    || format!("the name of the class directory {} is not Unicode; rename it", child.path.display());
                let class: Arc<str> = name.to_str().with_context(describe)?.into();
                let create = |file| ImageFile { file, split, label: Some(class.clone()), group };
                images.extend(child.find_files(&|_| true).into_iter().map(create));
                catalog.class_directories.push((part, class, child.path.clone()));
            }
        }
    }
    Ok(())
}

/// Uses `tables` for the images that directories do not label. Returns whether they label the training images.
fn apply_found_tables(
    root: &Directory,
    layout: &Layout,
    tables: &[&Candidate],
    images: &mut [ImageFile],
    monitor: &dyn Monitor,
) -> Result<bool> {
    if tables.is_empty() {
        return Ok(false);
    }
    if layout.parts.values().next().is_none_or(|part| list_populated(part).len() < 2) {
        let assignments = match_tables(root, images, tables, false, monitor)?;
        let uses_table = !assignments.is_empty();
        apply_assignments(images, assignments, uses_table);
        return Ok(uses_table);
    }
    for &table in tables {
        // Beside class directories, a table that cannot be read as labels is about something else.
        let Ok(mut assignments) = match_tables(root, images, &[table], false, &crate::monitor::NullMonitor) else {
            continue;
        };
        let mut counts = HashMap::<_, HashMap<_, usize>>::new();
        for Assignment { index, label, .. } in &assignments {
            if let Some(class) = &images[*index].label {
                *counts.entry(class).or_default().entry(label).or_default() += 1;
            }
        }
        let agreeing_count: usize = counts.values().filter_map(|counts| counts.values().max()).sum();
        let row_count: usize = counts.values().flat_map(HashMap::values).sum();
        ensure!(
            agreeing_count as f64 >= MIN_AGREEMENT * row_count as f64,
            "the directories of {} and the table {1} give the images different classes. Pass `--labels {1}` to use the table, or move it away. It holds:{2}",
            root.path.display(),
            table.path.display(),
            root.describe(2)
        );
        assignments
            .retain(|assignment| images[assignment.index].label.is_none() && images[assignment.index].split.is_some());
        if !assignments.is_empty() {
            monitor.log_status(&format!("Labels of images outside class directories: {}.", table.path.display()));
            apply_assignments(images, assignments, false);
        }
    }
    Ok(false)
}

fn apply_assignments(images: &mut [ImageFile], assignments: Vec<Assignment>, replaces_all: bool) {
    if replaces_all {
        images.iter_mut().for_each(|image| image.label = None);
    }
    for Assignment { index, label, split } in assignments {
        images[index] = ImageFile { label: Some(label), split: split.or(images[index].split), ..images[index] };
    }
}

/// Matches the rows of `files` to `images`. A table that the user named (`is_explicit`) must have labels for them.
fn match_tables(
    root: &Directory,
    images: &[ImageFile],
    files: &[&Candidate],
    is_explicit: bool,
    monitor: &dyn Monitor,
) -> Result<Vec<Assignment>> {
    let file_index = FileIndex::new(images.iter().map(|image| image.file.path.as_path()).collect());
    let (mut assignments, mut origins) = (Vec::<Assignment>::new(), HashMap::new());
    for file in files {
        let (table, path) = (Table::read(file)?, file.path.display());
        let named_split =
            find_split(&file.path, if is_explicit { file.path.parent().unwrap_or(&root.path) } else { &root.path });
        let rows = match table.find_columns(|cell| file_index.has_name(cell)) {
            Ok(Columns::Labelled(rows)) => rows,
            Ok(Columns::Unlabelled) if is_explicit => bail!("{path} names images, but has no column of labels"),
            Ok(Columns::Unrelated) if is_explicit => bail!(
                "no column of {path} names an image in {}. A label table has a file name and a label in each row",
                root.path.display()
            ),
            Ok(_) => continue,
            Err(error) if !is_explicit && named_split == Some(Split::Test) => {
                monitor.log_warning(&format!("{error:#}. Until then, it is skipped."));
                continue;
            }
            Err(error) => return Err(error),
        };
        monitor.log_status(&format!("Labels: {path}."));
        let own_directory = named_split.filter(|&split| images.iter().any(|image| image.split == Some(split)));
        let mut unmatched_rows = Vec::new();
        for row in &rows {
            let Some(label) = row.label.clone() else { continue };
            let mut indices =
                file_index.find(row.id, |index| own_directory.is_none_or(|split| images[index].split == Some(split)));
            let preferred_split = row.split.or(named_split).unwrap_or(Split::Train);
            retain_best(&mut indices, |index| images[index].split == Some(preferred_split));
            let index = match indices[..] {
                [] => {
                    unmatched_rows.push(row);
                    continue;
                }
                [index] => index,
                [first, second, ..] => bail!(
                    "{path}, line {}: `{}` could be {} or {}. Give each image's path",
                    row.line,
                    row.id,
                    images[first].file.path.display(),
                    images[second].file.path.display()
                ),
            };
            let split = row.split.or(named_split.filter(|_| !is_explicit));
            let &mut (position, first_path, first_line) =
                origins.entry(index).or_insert((assignments.len(), &file.path, row.line));
            match assignments.get_mut(position) {
                None => assignments.push(Assignment { index, label, split }),
                Some(first) => {
                    ensure!(
                        first.label == label && first.split.zip(split).is_none_or(|(a, b)| a == b),
                        "{path}, line {}: `{}` has another label or split in {}, line {first_line}. An image has one of each",
                        row.line,
                        row.id,
                        first_path.display()
                    );
                    first.split = first.split.or(split);
                }
            }
        }
        if let Some(first) = unmatched_rows.first() {
            monitor.log_warning(&format!(
                "{} rows of {path} name no image, and are excluded. The first is `{:.80}`, in line {}.",
                format_count(unmatched_rows.len()),
                first.id,
                first.line
            ));
        }
    }
    Ok(assignments)
}

fn warn_of_unlabelled_images(images: &[ImageFile], layout: &Layout, uses_table: bool, monitor: &dyn Monitor) {
    let mut groups = BTreeMap::<_, [usize; 2]>::new();
    for image in images.iter().filter(|image| image.file.must_be_image) {
        groups.entry(image.group.as_os_str()).or_default()[usize::from(image.label.is_some())] += 1;
    }
    for (group, [unlabelled_count, labelled_count]) in groups.into_iter().filter(|(_, counts)| counts[0] > 0) {
        let (path, image_count) = (group.display(), format_count(unlabelled_count));
        let is_group = |directory: &&Directory| directory.path == group;
        monitor.log_warning(&if labelled_count == 0 && layout.parts.values().any(is_group) {
            format!("the split {path} has no labels, so its {image_count} images are skipped.")
        } else if uses_table {
            format!("{image_count} images in {path} have no label in the table, and are excluded.")
        } else if layout.excluded.iter().any(is_group) {
            format!("{path} is not a train, val or test directory, and is excluded.")
        } else {
            format!("{image_count} images in {path} are in no class directory, and are excluded.")
        });
    }
}
