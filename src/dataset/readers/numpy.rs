//! NumPy arrays of images and labels: the members of an `.npz`, or `.npy` files.

use super::indexed_labels::read_indexed_labels;
use super::names::{find_split, has_any_word};
use super::npy::{Array, ImageArray};
use crate::dataset::catalog::{Catalog, ClassOrder, ImageData, Sample};
use crate::dataset::split::Split;
use crate::dataset::walk::Candidate;
use crate::error::usage;
use anyhow::{Context, Result, anyhow};
use rayon::prelude::*;
use std::path::Path;
use std::sync::Arc;

const LABEL_WORDS: [&str; 11] =
    ["y", "label", "labels", "target", "targets", "ytrain", "ytest", "yval", "trainy", "testy", "valy"];
const CLASS_NAME_WORDS: [&str; 4] = ["classes", "class", "label", "target"];
const MAX_DESCRIBED_ARRAYS: usize = 12;

fn get_name(array: &Array) -> std::borrow::Cow<'_, str> {
    array.path.file_stem().unwrap_or_default().to_string_lossy()
}

/// `classes`, `class_names`, `label_names` or `target_names`.
fn holds_class_names(array: &Array) -> bool {
    let name = get_name(array);
    array.is_text() && has_any_word(&name, &CLASS_NAME_WORDS) && has_any_word(&name, &["classes", "names"])
}

/// `files` are the arrays below `root`. `labels_path` labels an array of images that has no labels beside it.
pub fn read(root: &Path, files: &[&Candidate], labels_path: Option<&Path>) -> Result<Catalog> {
    let arrays: Vec<_> = files.par_iter().map(|file| Array::read(file)).collect::<Result<_>>()?;
    let descriptions: Vec<_> = arrays
        .iter()
        .take(MAX_DESCRIBED_ARRAYS)
        .map(|array| format!("\n  {} {:?}", get_name(array), array.shape))
        .collect();
    let create_error = |problem: &str| {
        anyhow!(
            "{} {problem}. Call the arrays x_train, y_train, x_test and y_test, or name one .npy with --data and its labels with --labels. It holds:{}",
            root.display(),
            descriptions.concat()
        )
    };
    let class_names = arrays.iter().find(|array| holds_class_names(array)).map(Array::to_strings).transpose()?;
    let (image_arrays, other_arrays): (Vec<_>, Vec<_>) = arrays
        .into_iter()
        .filter(|array| !holds_class_names(array))
        .partition(|array| array.get_image_shape().is_some());
    if image_arrays.is_empty() {
        return Err(create_error("has no array of images, whose shape is N×H×W, N×H×W×C or N×C×H×W"));
    }

    let get_split = |array: &Array| find_split(&array.path, root).unwrap_or(Split::Train);
    let (mut catalog, mut splits) = (Catalog::new(ClassOrder::Numeric), Vec::new());
    let is_single = image_arrays.len() == 1;
    for array in image_arrays {
        let (split, image_count) = (get_split(&array), array.len());
        if splits.contains(&split) {
            return Err(create_error(&format!("has more than one array of {} images", split.full_name())));
        }
        splits.push(split);
        let mut candidates: Vec<_> =
            other_arrays.iter().filter(|other| is_single || get_split(other) == split).collect();
        let is_named = |array: &&Array| has_any_word(&get_name(array), &LABEL_WORDS);
        match candidates.iter().any(is_named) {
            true => candidates.retain(is_named),
            false => candidates.retain(|other| other.len() == image_count),
        }
        let labels = match (&candidates[..], labels_path) {
            (_, Some(path)) if is_single || split == Split::Train && candidates.len() != 1 => {
                let labels = read_indexed_labels(path, image_count)?;
                let missing_index = labels.iter().position(Option::is_none);
                if let Some(index) = missing_index.filter(|_| candidates.len() != 1) {
                    return Err(anyhow!(
                        "{} has no label for image {index} of {}",
                        path.display(),
                        array.path.display()
                    ));
                }
                catalog.has_applied_labels = missing_index.is_none();
                match missing_index {
                    None => labels,
                    Some(_) => read_labels(candidates[0], &array)?,
                }
            }
            ([labels], _) => read_labels(labels, &array)?,
            ([], _) if is_single => {
                return Err(usage!("{} has images but no labels. Give those with --labels", root.display()));
            }
            ([], _) => vec![None; image_count],
            _ => return Err(create_error(&format!("has more than one array of {} labels", split.full_name()))),
        };
        let shape = array.get_image_shape().context("the array was selected by its shape")?;
        let array = Arc::new(ImageArray::new(array, shape)?);
        let create_sample = |(index, label)| Sample { split, label, image: ImageData::Record(array.clone(), index) };
        catalog.samples.extend(labels.into_iter().enumerate().map(create_sample));
    }
    if let Some(class_names) = class_names {
        catalog.name_classes(class_names).with_context(|| format!("cannot read {}", root.display()))?;
    }
    Ok(catalog)
}

fn read_labels(labels: &Array, images: &Array) -> Result<Vec<Option<Arc<str>>>> {
    anyhow::ensure!(
        labels.len() == images.len(),
        "{} has {} labels, but {} has {} images",
        labels.path.display(),
        labels.len(),
        images.path.display(),
        images.len()
    );
    Ok(labels.to_labels()?.into_iter().map(Some).collect())
}
