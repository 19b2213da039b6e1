//! Labels by index, for sources whose images have no file names.

use super::names::parse_integer;
use super::npy::Array;
use super::table::{Columns, Table};
use crate::dataset::walk::{Candidate, has_extension};
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;
use std::sync::Arc;

/// The label of each of `image_count` images, from an `.npy` of them all, or from a table, which may omit some.
pub fn read_indexed_labels(path: &Path, image_count: usize) -> Result<Vec<Option<Arc<str>>>> {
    let (file, name) = (Candidate::from_path(path), path.display());
    if has_extension(path, &["npy"]) {
        let array = Array::read(&file)?;
        ensure!(array.len() == image_count, "{name} has {} labels, but there are {image_count} images", array.len());
        return Ok(array.to_labels()?.into_iter().map(Some).collect());
    }
    let table = Table::read(&file)?;
    let Columns::Labelled(rows) = table.find_columns(|cell| parse_integer(cell).is_some())? else {
        bail!("{name} needs a column `index`, which counts images from 0, and a column `label`");
    };
    let mut labels = vec![None; image_count];
    for row in rows {
        let Some(label) = row.label else { continue };
        let entry = parse_integer(row.id).and_then(|index| labels.get_mut(usize::try_from(index).ok()?));
        let entry = entry.with_context(|| {
            format!("{name}, line {}: `{:.40}` is not an index from 0 to {}", row.line, row.id, image_count.max(1) - 1)
        })?;
        ensure!(
            *entry.get_or_insert(label.clone()) == label,
            "{name}, line {}: index {} has two labels",
            row.line,
            row.id
        );
    }
    Ok(labels)
}
