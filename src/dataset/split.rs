//! Chooses the images to train, validate and test on.
//!
//! A published data set is split by a seeded, stratified shuffle. Any other is split by a hash of each image's
//! content, so that an image keeps its split when others are added or removed, and its copies share it.

use super::indices::read_indices;
use super::leaks::Leaks;
use super::{Dataset, hex};
use crate::config::{Auto, DataConfig};
use crate::error::usage;
use crate::monitor::{Monitor, format_count};
use crate::random::{Random, RandomStream};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const TEST_PERCENT: usize = 15;
const MAX_TEST_IMAGES: usize = 10_000;
/// Of the images outside the test split.
const VALIDATION_PERCENT: usize = 10;
const MAX_VALIDATION_IMAGES: usize = 1000;
const HASHES_PER_PERCENT: u64 = u64::MAX / 100;

/// The stored format whose rules load and split a run's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SplitVersion {
    /// Shuffles every data set, and always has a test split.
    V1,
    #[default]
    V2,
}

/// A part of a data set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Split {
    /// The images that are trained on
    Train,
    /// Held out for the curves, calibration and comparisons
    Val,
    /// Held out for the final score
    Test,
}

impl Split {
    /// The unabbreviated name, for messages.
    pub(crate) fn full_name(self) -> &'static str {
        match self {
            Self::Train => "training",
            Self::Val => "validation",
            Self::Test => "test",
        }
    }
}

/// Indices into a data set's images, in ascending order.
#[derive(Clone, Default)]
pub struct Splits {
    pub train: Vec<usize>,
    pub validation: Vec<usize>,
    pub test: Vec<usize>,
    /// The `data.validation` that gives these splits. `validation` is shorter if seen images were removed.
    pub reserved_validation_count: usize,
}

impl Splits {
    /// The split behind the final score: the test split, or without one the validation split.
    pub fn scored_split(&self) -> Split {
        if self.test.is_empty() && !self.validation.is_empty() { Split::Val } else { Split::Test }
    }

    pub fn get(&self, split: Split) -> &[usize] {
        match split {
            Split::Train => &self.train,
            Split::Val => &self.validation,
            Split::Test => &self.test,
        }
    }

    /// Identifies the data and the part of it that is trained on.
    pub fn fingerprint_training(&self, dataset: &Dataset) -> String {
        let indices: Vec<_> = self.train.iter().flat_map(|&image| (image as u32).to_le_bytes()).collect();
        hex(&Sha256::new().chain_update(&dataset.fingerprint).chain_update(indices).finalize())
    }

    /// Excludes, and names, the images whose pixels equal those of an image in a later split.
    pub fn drop_identical_images(&mut self, dataset: &Dataset, monitor: &dyn Monitor) {
        let leaks = Leaks::find(&[&self.train, &self.validation, &self.test], |image| dataset.images.get(image));
        leaks.warn("identical to", |image| dataset.describe_image(image), monitor);
        for split in [&mut self.train, &mut self.validation] {
            split.retain(|&image| !leaks.contains(image));
        }
    }

    /// Excludes identical images, and the training images that are near-duplicates of held-out ones.
    pub fn drop_leaks(&mut self, dataset: &Dataset, monitor: &dyn Monitor) {
        if dataset.is_published {
            return;
        }
        self.drop_identical_images(dataset, monitor);
        let held_out = [&self.validation[..], &self.test].concat();
        let leaks = Leaks::find(&[&self.train, &held_out], |image| dataset.get_representative(image));
        leaks.warn("a resized or re-encoded copy of", |image| dataset.describe_image(image), monitor);
        self.train.retain(|&image| !leaks.contains(image));
    }
}

pub struct Splitter<'a> {
    pub dataset: &'a Dataset,
    pub version: SplitVersion,
    pub seed: u64,
    /// Marks the images that were already trained on, which are never held out. It may be empty.
    pub is_seen: &'a [bool],
}

impl Splitter<'_> {
    /// Holds out what the source does not provide, and takes the training subset.
    pub fn split(&self, config: &DataConfig) -> Result<Splits> {
        let mut splits = self.hold_out(config.validation)?;
        if !config.indices.is_empty() {
            let listed = read_indices(&config.indices, self.dataset.train_indices().len())?;
            splits.train.retain(|image| listed.contains(image));
        }
        if config.fraction < 1.0 {
            let image_count = (splits.train.len() as f64 * config.fraction).round() as usize;
            splits.train = self.order_stratified(&splits.train);
            splits.train.truncate(image_count);
            splits.train.sort_unstable();
        }
        Ok(splits)
    }

    /// The splits before any subset of the training images is taken.
    pub fn hold_out(&self, validation_count: Auto<usize>) -> Result<Splits> {
        let dataset = self.dataset;
        let [mut train, mut provided_validation, mut test] =
            [dataset.train_indices(), dataset.validation.clone(), dataset.test.clone()].map(Vec::from_iter);
        ensure!(!train.is_empty(), "{} has no training images", dataset.name);
        let mut remaining_percent = 100;
        if test.is_empty() && (provided_validation.is_empty() || self.version == SplitVersion::V1) {
            let order = self.order_candidates(&train, Split::Test);
            let image_count = match self.uses_shuffle() {
                true => (train.len() * TEST_PERCENT).div_ceil(100),
                false => self.count_below(&order, Split::Test, TEST_PERCENT as u64 * HASHES_PER_PERCENT).max(1),
            };
            test = self.take_unseen(&mut train, &order, image_count.min(MAX_TEST_IMAGES));
            remaining_percent -= TEST_PERCENT;
        }

        let is_provided = !provided_validation.is_empty();
        let pool = if is_provided { &mut provided_validation } else { &mut train };
        let order = self.order_candidates(pool, Split::Val);
        let proportional_count = pool.len() * VALIDATION_PERCENT / 100;
        let hash_limit = HASHES_PER_PERCENT / 100 * (remaining_percent * VALIDATION_PERCENT) as u64;
        let automatic_count = match (is_provided, self.uses_shuffle()) {
            (true, _) => pool.len(),
            (false, true) => proportional_count.min(MAX_VALIDATION_IMAGES),
            (false, false) => {
                self.count_below(&order, Split::Val, hash_limit).clamp(proportional_count.min(1), MAX_VALIDATION_IMAGES)
            }
        };
        let max_count = if is_provided { pool.len() } else { pool.len().saturating_sub(2) };
        let image_count = validation_count.given().unwrap_or(automatic_count.min(max_count));
        if image_count > max_count {
            return Err(usage!(
                "data.validation = {image_count} is too many: {} allows at most {}. Lower it, or set it to \"auto\"",
                dataset.name,
                format_count(max_count)
            ));
        }
        let mut validation = self.take_unseen(pool, &order, image_count);
        if test.is_empty() && validation.is_empty() {
            // With `data.validation = 0` nothing is fitted to the provided validation images.
            test = provided_validation;
        }
        for split in [&mut validation, &mut test] {
            split.retain(|&image| !self.is_seen(image));
        }
        Ok(Splits { train, validation, test, reserved_validation_count: image_count })
    }

    /// Identifies the validation images and their labels, independently of `data.size`.
    pub fn fingerprint_validation(&self, images: &[usize]) -> String {
        let dataset = self.dataset;
        if self.uses_shuffle() {
            return fingerprint_shuffled_validation(&dataset.name, &dataset.fingerprint, images.len(), self.seed);
        }
        let mut entries: Vec<_> = images
            .iter()
            .map(|&image| (dataset.get_source_id(image).0, &dataset.classes[dataset.labels[image]]))
            .collect();
        entries.sort_unstable();
        let digest = entries.iter().fold(Sha256::new(), |digest, (id, class)| {
            digest.chain_update(id.to_le_bytes()).chain_update(class).chain_update("\n")
        });
        hex(&digest.finalize())
    }

    fn uses_shuffle(&self) -> bool {
        self.dataset.is_published || self.version == SplitVersion::V1
    }

    fn is_seen(&self, image: usize) -> bool {
        self.is_seen.get(image) == Some(&true)
    }

    /// Uniform, and equal for all copies of an image. The validation split's range follows the test split's.
    fn compute_hash(&self, image: usize, split: Split) -> u64 {
        let id = self.dataset.get_source_id(self.dataset.get_representative(image));
        let offset = if split == Split::Val { TEST_PERCENT as u64 * HASHES_PER_PERCENT } else { 0 };
        Random::new(RandomStream::Split, &[self.seed, id.0]).next_u64().wrapping_sub(offset)
    }

    fn count_below(&self, order: &[usize], split: Split, hash_limit: u64) -> usize {
        order.partition_point(|&image| self.compute_hash(image, split) < hash_limit)
    }

    /// The images of `pool` that `split` may take, in order of priority.
    fn order_candidates(&self, pool: &[usize], split: Split) -> Vec<usize> {
        let dataset = self.dataset;
        if self.uses_shuffle() {
            return self.order_stratified(pool);
        }
        let mut order = pool.to_vec();
        order.sort_by_cached_key(|&image| self.compute_hash(image, split));
        // Each class keeps its last image, with that image's copies, for training.
        let mut last_images = vec![None; dataset.classes.len()];
        for &image in order.iter().filter(|image| dataset.train_indices().contains(image)) {
            last_images[dataset.labels[image]] = Some(dataset.get_representative(image));
        }
        let reserved: std::collections::BTreeSet<_> = last_images.into_iter().flatten().collect();
        order.retain(|&image| !reserved.contains(&dataset.get_representative(image)));
        order
    }

    /// A permutation of `pool` whose every prefix has each class in proportion to its size.
    fn order_stratified(&self, pool: &[usize]) -> Vec<usize> {
        let labels = &self.dataset.labels;
        let mut order = pool.to_vec();
        Random::new(RandomStream::Split, &[self.seed]).shuffle(&mut order);
        let mut class_sizes = vec![0; self.dataset.classes.len()];
        order.iter().for_each(|&image| class_sizes[labels[image]] += 1);
        let mut class_ranks = vec![0; class_sizes.len()];
        let compute_sort_key = |image: usize| {
            let (label, class_size) = (labels[image], class_sizes[labels[image]]);
            class_ranks[label] += 1;
            let rank: usize = class_ranks[label];
            // A class's last image sorts last.
            let quantile = if rank == class_size { 1.0 } else { (rank as f64 - 0.5) / class_size as f64 };
            // Published splits break ties by label; otherwise the stable sort keeps the seeded order.
            (quantile, if self.uses_shuffle() { label } else { 0 }, image)
        };
        let mut keys: Vec<_> = order.into_iter().map(compute_sort_key).collect();
        keys.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        keys.into_iter().map(|(.., image)| image).collect()
    }

    /// Moves the first `image_count` unseen images of `order` out of `pool`, with any copies of the last one.
    fn take_unseen(&self, pool: &mut Vec<usize>, order: &[usize], image_count: usize) -> Vec<usize> {
        // Version 1 does not replace seen images, so that its splits keep their other members.
        let replaces_seen = self.dataset.is_published || self.version == SplitVersion::V2;
        let candidates: Vec<_> =
            order.iter().copied().filter(|&image| !(replaces_seen && self.is_seen(image))).collect();
        let are_copies = |&a: &usize, &b: &usize| {
            !self.uses_shuffle() && self.dataset.get_representative(a) == self.dataset.get_representative(b)
        };
        let mut taken = Vec::new();
        for copies in candidates.chunk_by(are_copies) {
            if taken.len() >= image_count {
                break;
            }
            taken.extend(copies);
        }
        taken.sort_unstable();
        pool.retain(|image| taken.binary_search(image).is_err());
        taken
    }
}

/// Identifies a shuffled validation split by the inputs that determine it.
pub fn fingerprint_shuffled_validation(name: &str, data_fingerprint: &str, image_count: usize, seed: u64) -> String {
    // These names are verified in every format, and unlike a fingerprint of pixels they do not depend on `data.size`.
    let is_verified = [super::SYNTHETIC_NAME, super::spec::CIFAR10.title].contains(&name);
    hex(&Sha256::digest(format!("{} {image_count} {seed}", if is_verified { name } else { data_fingerprint })))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn published_validation_is_stratified_disjoint_and_follows_its_seed() {
        let dataset = &crate::dataset::shapes::generate(4).unwrap();
        let hold_out =
            |seed| Splitter { dataset, version: SplitVersion::V2, seed, is_seen: &[] }.hold_out(Auto::of(100)).unwrap();
        let splits = hold_out(0);
        for class in 0..5 {
            assert_eq!(dataset.collect_labels(&splits.validation).iter().filter(|&&label| label == class).count(), 20);
        }
        let all: BTreeSet<_> = [&splits.train, &splits.validation, &splits.test].into_iter().flatten().collect();
        assert_eq!((all.len(), splits.train.len(), splits.test.len()), (2500, 1900, 500));
        assert_eq!(splits.validation, hold_out(0).validation);
        assert_ne!(splits.validation, hold_out(1).validation);
    }
}
