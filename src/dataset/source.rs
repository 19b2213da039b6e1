//! What `--data` names.

use super::archive::{Edition, Members, read_archive, read_directory};
use super::cache::{Cache, CachedDataset};
use super::checksums::is_official_archive;
use super::readers::{self, Contents};
use super::spec::{DATASET_SPECS, DatasetSpec};
use super::split::SplitVersion;
use super::{Dataset, MemoryImages, Preprocessing, batches, shapes};
use crate::config::DataConfig;
use crate::error::usage;
use crate::monitor::Monitor;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

const SHAPES: &str = "shapes";
/// The `data.source` of a run on a program's own images.
pub const MEMORY_SOURCE: &str = "<memory>";
/// With a ResNet-18 in training at 224 pixels, the process stays under 4 GB.
const MAX_STORED_BYTES: usize = 2_500_000_000;
const MIN_LOWERED_SIZE: usize = 64;

#[derive(Clone, Copy)]
pub struct LoadOptions<'a> {
    pub preprocessing: Preprocessing,
    pub stored_size_rule: StoredSizeRule,
    /// Whether 16-bit and floating-point images decide [`Dataset::value_range`], as they do for a new model.
    pub fits_value_range: bool,
    /// A table or array that gives or replaces the labels.
    pub labels: Option<&'a Path>,
    /// The classes of the model to be scored, if any.
    pub model_classes: &'a [String],
    pub version: SplitVersion,
    /// What [`Source::Memory`] loads.
    pub images: Option<&'a MemoryImages>,
}

/// When a loader may lower [`Preprocessing::stored_size`]. The result is the size of [`Dataset::images`].
#[derive(Clone, Copy, PartialEq)]
pub enum StoredSizeRule {
    Fixed,
    /// To keep the images within `MAX_STORED_BYTES`.
    FitMemory,
    /// Also to the size of the source's records.
    FitMemoryAndRecords,
}

impl<'a> LoadOptions<'a> {
    /// For a model with the settings `config`, which starts from one with `init_preprocessing`, or from scratch.
    pub fn for_new_model(config: &'a DataConfig, init_preprocessing: Option<Preprocessing>) -> Self {
        let stored_size_rule = match init_preprocessing {
            _ if config.stored_size > 0 => StoredSizeRule::Fixed,
            Some(_) => StoredSizeRule::FitMemoryAndRecords,
            None => StoredSizeRule::FitMemory,
        };
        let value_range = init_preprocessing.and_then(|preprocessing| preprocessing.value_range);
        let preprocessing = Preprocessing { value_range, ..Preprocessing::from_config(config) };
        Self { stored_size_rule, labels: config.get_labels_path(), ..Self::new(preprocessing) }
    }

    /// Applies `stored_size_rule` to `image_count` images, which are all of `record_size` if that is given.
    pub(super) fn fit_preprocessing(
        &self,
        image_count: usize,
        record_size: Option<usize>,
        monitor: &dyn Monitor,
    ) -> Preprocessing {
        let mut size = self.preprocessing.stored_size;
        if self.stored_size_rule == StoredSizeRule::FitMemoryAndRecords {
            size = record_size.map_or(size, |record_size| record_size.min(size));
        }
        let max_size = (MAX_STORED_BYTES / 3 / image_count.max(1)).isqrt().max(MIN_LOWERED_SIZE);
        if self.stored_size_rule != StoredSizeRule::Fixed && size > max_size {
            monitor.log_note(&format!(
                "to save memory, the images are kept at {max_size} pixels and enlarged for the network. For {size}, pass --set data.stored_size={size}."
            ));
            size = max_size;
        }
        self.preprocessing.with_stored_size(size)
    }

    /// For a new model.
    pub fn new(preprocessing: Preprocessing) -> Self {
        Self {
            preprocessing,
            stored_size_rule: StoredSizeRule::Fixed,
            fits_value_range: true,
            labels: None,
            model_classes: &[],
            version: SplitVersion::default(),
            images: None,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Source {
    Published(&'static DatasetSpec),
    Shapes,
    Memory,
    Path(PathBuf),
}

impl Source {
    pub fn parse(text: &str) -> Self {
        match DATASET_SPECS.into_iter().find(|spec| spec.key == text) {
            Some(spec) => Self::Published(spec),
            None if text == SHAPES => Self::Shapes,
            None if text == MEMORY_SOURCE => Self::Memory,
            None => Self::Path(text.into()),
        }
    }

    /// The name of a source that needs no path.
    pub fn built_in_name(&self) -> Option<&'static str> {
        match self {
            Self::Published(spec) => Some(spec.key),
            Self::Shapes => Some(SHAPES),
            Self::Memory => Some(MEMORY_SOURCE),
            Self::Path(_) => None,
        }
    }

    /// Whether the data exists without a download.
    pub fn is_present(&self) -> bool {
        match self {
            Self::Published(spec) => Cache::new(spec).is_ok_and(|cache| cache.is_present()),
            Self::Shapes | Self::Memory => true,
            Self::Path(path) => path.exists(),
        }
    }

    /// Downloads, verifies and unpacks a published data set. Returns the path that holds it.
    pub fn download(&self, urls: &[String], monitor: &dyn Monitor) -> Result<Option<PathBuf>> {
        let Self::Published(spec) = self else { return Ok(None) };
        let CachedDataset { path, is_verified, .. } = Cache::new(spec)?.load_members(urls, monitor)?;
        ensure!(
            is_verified,
            "{} is not the official file of {}: it has the wrong SHA-256. Move it away to download that",
            path.display(),
            spec.title
        );
        Ok(Some(path))
    }

    /// Loads every image.
    pub fn load(&self, options: &LoadOptions, monitor: &dyn Monitor) -> Result<Dataset> {
        let preprocessing = options.preprocessing;
        let load_batches = |members: Members, path: &Path, is_verified| {
            let name = if is_verified { members.spec.title.into() } else { path.display().to_string() };
            batches::load(members, name, is_verified, options, monitor)
        };
        let mut labels_path = options.labels;
        let mut dataset = match self {
            Self::Published(spec) => {
                let CachedDataset { members, path, is_verified } = Cache::new(spec)?.load_members(&[], monitor)?;
                if !is_verified {
                    monitor.log_warning(&format!(
                        "{} is not the official file of {}; using it as your own data.",
                        path.display(),
                        spec.title
                    ));
                }
                load_batches(members, &path, is_verified)?
            }
            Self::Shapes => shapes::generate(preprocessing.stored_size)?,
            Self::Memory => {
                let create_error =
                    || usage!("this run was trained on images in a program's memory; name other data with --data");
                options.images.ok_or_else(create_error)?.to_catalog().load(MEMORY_SOURCE.into(), options, monitor)?
            }
            Self::Path(path) => match read_path(path, options, monitor)? {
                Contents::Batches(members) => {
                    let is_verified = verify_batches(&members, path, monitor)?;
                    load_batches(members, path, is_verified)?
                }
                Contents::Catalog(catalog) => {
                    labels_path = labels_path.filter(|_| !catalog.has_applied_labels);
                    catalog.load(path.display().to_string(), options, monitor)?
                }
            },
        };
        if let Some(path) = labels_path {
            dataset.replace_labels(path, monitor)?;
        }
        Ok(dataset)
    }
}

fn read_path(path: &Path, options: &LoadOptions, monitor: &dyn Monitor) -> Result<Contents> {
    if !path.exists() {
        return Err(usage!(
            "there is no data at {}. Give cifar10, cifar100, shapes, or the path of an archive or directory",
            path.display()
        ));
    }
    // Where a download leaves batches, they are found without listing whatever else the directory holds.
    for spec in DATASET_SPECS {
        for directory in [path.into(), path.join(spec.directory)] {
            if spec.members().any(|name| name != spec.class_names && directory.join(name).is_file()) {
                return read_directory(spec, Edition::Binary, &directory).map(Contents::Batches);
            }
        }
        if path.join(spec.archive).is_file() {
            return read_archive(&path.join(spec.archive)).map(Contents::Batches);
        }
    }
    readers::read(path, options, monitor)
}

/// Whether `members`, which were read from `path`, are the published data set.
fn verify_batches(members: &Members, path: &Path, monitor: &dyn Monitor) -> Result<bool> {
    let DatasetSpec { title, checksums, .. } = members.spec;
    match members.find_mismatch(checksums) {
        None if !checksums.is_empty() || path.is_file() && is_official_archive(members.spec, path)? => {
            return Ok(true);
        }
        None => monitor.log_note(&format!(
            "{} has the layout of {title}, but is not its official archive; using it as your own data.",
            path.display()
        )),
        Some(name) => monitor.log_note(&format!(
            "these are not the official {title} files ({name} differs or is missing); using them as they are."
        )),
    }
    Ok(false)
}
