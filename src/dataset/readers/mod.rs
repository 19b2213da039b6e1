//! Recognises the form that a data set has, and reads it. Each reader but that of batches gives a [`Catalog`].

mod file_index;
mod image_files;
pub mod indexed_labels;
mod layout;
pub mod names;
pub mod npy;
mod numpy;
mod parquet;
pub mod pickle;
mod table;
#[cfg(test)]
mod tests;

use super::LoadOptions;
use super::archive::{Members, find_members};
use super::catalog::Catalog;
use super::containers::{expand_archives, has_archive_extension, open_archive};
use super::spec::reject_matlab_edition;
use super::split::SplitVersion;
use super::tree::{Directory, Entry};
use super::walk::{Candidate, Thumbnails, has_extension};
use crate::monitor::Monitor;
use anyhow::{Result, bail};
use std::path::Path;

/// Fewer images than this, beside Parquet files, arrays or archives, are their illustrations.
const MAX_ILLUSTRATION_COUNT: usize = 20;

pub enum Contents {
    Batches(Members),
    Catalog(Catalog),
}

/// Whether a source directory that holds the file at `path` could read labels or images from it.
pub fn is_source_file(path: &Path) -> bool {
    let is_output = names::has_any_word(
        &path.file_stem().unwrap_or_default().to_string_lossy(),
        &["embeddings", "features", "emb"],
    );
    image_files::is_table(path) && image_files::is_label_table_name(path)
        || has_archive_extension(path)
        || has_extension(path, &["npy", "npz", "parquet"]) && !is_output
}

pub fn read(path: &Path, options: &LoadOptions, monitor: &dyn Monitor) -> Result<Contents> {
    if path.is_dir() {
        let thumbnails = if options.version == SplitVersion::V1 { Thumbnails::Include } else { Thumbnails::Skip };
        return read_tree(Directory::read(path, thumbnails)?, options, monitor);
    }
    let file = Candidate::from_path(path);
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref());
    if image_files::is_table(path) && options.labels.is_none() {
        let options = LoadOptions { labels: Some(path), ..*options };
        return image_files::read(&Directory::read(directory, Thumbnails::Skip)?, &options, monitor)
            .map(Contents::Catalog);
    }
    let bytes = file.read_all()?;
    if bytes.starts_with(npy::MAGIC) || has_extension(path, &["npy"]) {
        return numpy::read(path, &[&file], options.labels).map(Contents::Catalog);
    }
    if bytes.starts_with(parquet::MAGIC) || has_extension(path, &["parquet"]) {
        return parquet::read(path, &[&file]).map(Contents::Catalog);
    }
    // A batch's first bytes are a label and a pixel, which may equal an archive's magic.
    let mut tree = Directory::new(directory.into());
    tree.insert(&Vec::from_iter(path.file_name()), Some(Entry::File(file)));
    if let Some(members) = find_members(&tree)? {
        return Ok(Contents::Batches(members));
    }
    match open_archive(path, &bytes)? {
        Some(tree) => read_tree(tree, options, monitor),
        None if has_archive_extension(path) || has_extension(path, &["npz"]) => {
            bail!("{} is not a zip or tar archive, as its name says; fetch it again", path.display())
        }
        None => bail!(
            "{} is not a supported kind of data set. Name a directory of images, a .zip, .tar.gz, .npz, .npy or .parquet file, or CIFAR's batches; unpack any other archive",
            path.display()
        ),
    }
}

fn read_tree(mut tree: Directory, options: &LoadOptions, monitor: &dyn Monitor) -> Result<Contents> {
    // Archives within the tree are opened only if it has nothing else, and only one level deep.
    for expands_archives in [false, true] {
        let image_directory_count =
            tree.list_directories().iter().filter(|directory| directory.count_own_images() > 0).count();
        if tree.image_count >= MAX_ILLUSTRATION_COUNT || image_directory_count > 1 {
            break;
        }
        if expands_archives {
            expand_archives(&mut tree, has_archive_extension)?;
        }
        if let Some(members) = find_members(&tree)? {
            return Ok(Contents::Batches(members));
        }
        let parquet_files = tree.find_files(&|file| has_extension(&file.path, &["parquet"]));
        if !parquet_files.is_empty() {
            return parquet::read(&tree.path, &parquet_files).map(Contents::Catalog);
        }
        expand_archives(&mut tree, |path| has_extension(path, &["npz"]))?;
        let arrays = tree.find_files(&|file| has_extension(&file.path, &["npy"]));
        if !arrays.is_empty() {
            return numpy::read(&tree.path, &arrays, options.labels).map(Contents::Catalog);
        }
    }
    if tree.image_count == 0 {
        tree.find_files(&|_| true).iter().try_for_each(|file| reject_matlab_edition(&file.path, &tree.path))?;
    }
    image_files::read(&tree, options, monitor).map(Contents::Catalog)
}
