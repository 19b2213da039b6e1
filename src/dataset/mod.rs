//! Labelled images: sources, splits and augmentation parameters.

mod archive;
pub mod augment;
mod batches;
mod cache;
mod catalog;
mod checksums;
mod classes;
mod colour;
mod containers;
pub mod decode;
mod depth;
mod download;
mod http;
mod identity;
mod images;
mod indices;
mod jpeg;
mod leaks;
mod memory;
mod mirroring;
pub mod mix;
mod near_duplicates;
mod preprocessing;
mod problems;
mod readers;
pub mod resize;
mod shapes;
mod signature;
mod sniff;
mod source;
mod spec;
pub mod split;
mod tree;
pub mod walk;

pub use download::download;
pub use http::create_agent;
pub use identity::{ImageId, ImageIdSet};
pub use images::{Images, Normalisation};
pub use memory::MemoryImages;
pub use preprocessing::Preprocessing;
pub use problems::ProblemLog;
pub use readers::is_source_file;
pub use shapes::SYNTHETIC_NAME;
pub use signature::Signature;
pub use source::{LoadOptions, MEMORY_SOURCE, Source, StoredSizeRule};
pub use spec::{CIFAR10, is_published_file_name};

use rayon::prelude::*;
use sha2::{Digest, Sha256};
use split::Split;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

/// A data set as its source divides it: training images, then any validation and test images.
pub struct Dataset {
    /// A published data set's title, or a path.
    pub name: String,
    pub classes: Vec<String>,
    pub images: Images,
    pub labels: Vec<usize>,
    pub validation: Range<usize>,
    pub test: Range<usize>,
    /// Identifies the content, independently of its path.
    pub fingerprint: String,
    /// Files that could not be read, and were excluded.
    pub unreadable_count: usize,
    /// A built-in or verified data set is used as it is, so that its scores compare with others'.
    pub is_published: bool,
    /// What 16-bit and floating-point images were scaled by, if it was fitted to them.
    pub value_range: Option<depth::ValueRange>,
    /// False if the source has only integer labels, which then are the names in `classes`.
    has_class_names: bool,
    /// Each image's file; empty for batches and arrays.
    files: Vec<walk::Candidate>,
    /// The ID of each image's file or record; empty if `images` holds the source's pixels unchanged.
    source_ids: Vec<ImageId>,
    /// Empty for a published data set, as is `representatives`.
    signatures: Vec<Signature>,
    representatives: Vec<usize>,
}

/// The sizes of the splits that a source provides.
struct HeldOutCounts {
    validation: usize,
    test: usize,
}

impl Dataset {
    /// `images` holds the training images, then the validation and test images that `held_out` counts.
    fn new(
        name: String,
        classes: Vec<String>,
        images: Images,
        labels: Vec<usize>,
        held_out: HeldOutCounts,
        source_ids: Vec<ImageId>,
    ) -> Self {
        let test = labels.len() - held_out.test..labels.len();
        let mut dataset = Self {
            name,
            classes,
            images,
            labels,
            validation: test.start - held_out.validation..test.start,
            test,
            fingerprint: String::new(),
            unreadable_count: 0,
            is_published: true,
            value_range: None,
            has_class_names: true,
            files: Vec::new(),
            source_ids,
            signatures: Vec::new(),
            representatives: Vec::new(),
        };
        dataset.fingerprint = match &dataset.source_ids[..] {
            [] => dataset.hash_pixels(),
            ids => dataset.fingerprint_content(ids.iter().map(|id| id.0.to_le_bytes())),
        };
        dataset
    }

    /// Marks the data set as the user's own, and groups its near-duplicates.
    fn group_copies(&mut self, signatures: Vec<Signature>) {
        self.representatives = near_duplicates::find_representatives(&signatures, &self.collect_source_ids());
        (self.signatures, self.is_published) = (signatures, false);
    }

    /// Groups the near-duplicates of a published data set, which loading does not.
    pub fn group_published_copies(&mut self) {
        if self.is_published {
            self.representatives =
                near_duplicates::find_representatives(&self.compute_signatures(), &self.collect_source_ids());
        }
    }

    /// From the stored pixels.
    fn compute_signatures(&self) -> Vec<Signature> {
        let compute =
            |planes: &[u8]| Signature::new(&resize::interleave(planes, self.images.size), planes.len(), |image| image);
        self.images.pixels.par_chunks(self.images.image_len()).map(compute).collect()
    }

    fn collect_source_ids(&self) -> Vec<ImageId> {
        (0..self.labels.len()).into_par_iter().map(|image| self.get_source_id(image)).collect()
    }

    /// Identifies the data set by its decoded, resized pixels.
    pub fn fingerprint_pixels(&self) -> String {
        if self.source_ids.is_empty() { self.fingerprint.clone() } else { self.hash_pixels() }
    }

    fn hash_pixels(&self) -> String {
        self.fingerprint_content(self.images.pixels.par_chunks(1 << 22).map(Sha256::digest).collect::<Vec<_>>())
    }

    fn fingerprint_content(&self, digests: impl IntoIterator<Item: AsRef<[u8]>>) -> String {
        let numbers = self.labels.iter().copied().chain([self.validation.len(), self.test.len()]);
        let mut hash = Sha256::new();
        hash.update(self.classes.join("\n"));
        hash.update(numbers.flat_map(|number| (number as u32).to_le_bytes()).collect::<Vec<_>>());
        digests.into_iter().for_each(|digest| hash.update(digest));
        hex(&hash.finalize())
    }

    fn get_source_id(&self, image: usize) -> ImageId {
        self.source_ids.get(image).copied().unwrap_or_else(|| ImageId::from_content(self.images.get(image)))
    }

    /// The source ID survives a change of decoder; the ID of the pixels, a change of file format or metadata.
    fn list_ids(&self, image: usize) -> impl Iterator<Item = ImageId> {
        self.source_ids.get(image).copied().into_iter().chain([ImageId::from_content(self.images.get(image))])
    }

    /// The one image that stands for all near-duplicates of `image`.
    pub fn get_representative(&self, image: usize) -> usize {
        self.representatives.get(image).copied().unwrap_or(image)
    }

    /// The count of `images`, with near-duplicates counted once.
    pub fn count_distinct(&self, images: &[usize]) -> usize {
        images.iter().map(|&image| self.get_representative(image)).collect::<BTreeSet<_>>().len()
    }

    /// The data set as it was before the files that `is_added` selects were added, without near-duplicate groups.
    pub fn remove_files(&self, is_added: impl Fn(&Path) -> bool) -> Self {
        let kept: Vec<_> = (0..self.files.len()).filter(|&image| !is_added(&self.files[image].path)).collect();
        let kept_labels = Vec::from_iter(BTreeSet::from_iter(self.collect_labels(&kept)));
        let pixels = kept.iter().map(|&image| self.images.get(image)).collect::<Vec<_>>().concat();
        let count_kept = |range: &Range<usize>| kept.iter().filter(|image| range.contains(image)).count();
        let dataset = Self::new(
            self.name.clone(),
            kept_labels.iter().map(|&label| self.classes[label].clone()).collect(),
            Images { size: self.images.size, pixels },
            kept.iter().map(|&image| kept_labels.partition_point(|&label| label < self.labels[image])).collect(),
            HeldOutCounts { validation: count_kept(&self.validation), test: count_kept(&self.test) },
            kept.iter().map(|&image| self.source_ids[image]).collect(),
        );
        Self { is_published: false, ..dataset }
    }

    pub fn collect_ids(&self, images: &[usize]) -> ImageIdSet {
        images.par_iter().flat_map_iter(|&image| self.list_ids(image)).collect::<Vec<_>>().into_iter().collect()
    }

    /// Empty for a published data set.
    pub fn collect_signatures(&self, images: &[usize]) -> Vec<Signature> {
        images.iter().filter_map(|&image| self.signatures.get(image).copied()).collect()
    }

    /// The IDs of the images that are near-duplicates of any of `originals`, which need not be in this data set.
    pub fn find_copies(&self, originals: &[Signature]) -> ImageIdSet {
        if originals.is_empty() || self.signatures.is_empty() {
            return ImageIdSet::default();
        }
        let mut ids = self.collect_source_ids();
        ids.extend(originals.iter().map(|signature| ImageId::from_content(bytemuck::bytes_of(signature))));
        let groups = near_duplicates::find_representatives(&[&self.signatures, originals].concat(), &ids);
        let (own_groups, original_groups) = groups.split_at(self.signatures.len());
        let original_groups = BTreeSet::from_iter(original_groups);
        self.collect_ids(&Vec::from_iter(
            (0..own_groups.len()).filter(|&image| original_groups.contains(&own_groups[image])),
        ))
    }

    /// For each image, whether it is in `ids`.
    pub fn mark_members(&self, ids: &ImageIdSet) -> Vec<bool> {
        if ids.is_empty() {
            return vec![false; self.labels.len()];
        }
        (0..self.labels.len()).into_par_iter().map(|image| self.list_ids(image).any(|id| ids.contains(id))).collect()
    }

    /// Extends a mask over the images to their near-duplicates.
    pub fn mark_copies(&self, mask: &[bool]) -> Vec<bool> {
        let mut group_mask = vec![false; mask.len()];
        (0..mask.len()).for_each(|image| group_mask[self.get_representative(image)] |= mask[image]);
        (0..mask.len()).map(|image| group_mask[self.get_representative(image)]).collect()
    }

    pub fn train_indices(&self) -> Range<usize> {
        0..self.validation.start
    }

    /// The part of the source that has `image`.
    pub fn get_split(&self, image: usize) -> Split {
        let parts = [(Split::Test, &self.test), (Split::Val, &self.validation)];
        parts.into_iter().find(|(_, part)| part.contains(&image)).map_or(Split::Train, |(split, _)| split)
    }

    /// A thumbnail of the image's file, if it has one that can still be read.
    pub fn load_preview(&self, image: usize) -> Option<image::RgbImage> {
        let preprocessing = Preprocessing { value_range: self.value_range, ..Preprocessing::new(1) };
        self.files
            .get(image)?
            .decode(decode::DecodeOptions::new(preprocessing, decode::ExtraOutput::Preview))?
            .ok()?
            .preview
    }

    /// An image's index within its part of the source.
    pub fn original_index(&self, image: usize) -> usize {
        image
            - [&self.test, &self.validation].into_iter().find(|part| part.contains(&image)).map_or(0, |part| part.start)
    }

    /// `None` for batches and arrays.
    pub fn get_path(&self, image: usize) -> Option<&Path> {
        self.files.get(image).map(|file| file.path.as_path())
    }

    /// The path or record number of `image`, for messages.
    pub fn describe_image(&self, image: usize) -> String {
        let format_record = || format!("{} record {}", self.get_split(image).full_name(), self.original_index(image));
        self.get_path(image).map_or_else(format_record, |file| file.display().to_string())
    }

    pub fn collect_labels(&self, images: &[usize]) -> Vec<usize> {
        images.iter().map(|&image| self.labels[image]).collect()
    }
}

/// A digest in lower-case hexadecimal.
pub fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}
