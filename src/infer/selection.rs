//! Which images of a data set to score a model on, with labels matched by class name.

use crate::config::Auto;
use crate::dataset::Dataset;
use crate::dataset::split::{Split, SplitVersion, Splits, Splitter};
use crate::error::usage;
use crate::monitor::{Monitor, format_count};
use crate::run::{ModelCard, TrainedImages};
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, HashMap};

pub struct Selection {
    pub split: Split,
    pub images: Vec<usize>,
    /// Indices into the model's classes, not the data set's.
    pub labels: Vec<usize>,
}

impl Selection {
    /// No image in `trained`, and no near-duplicate of one, is selected for the validation or test split.
    /// Without a `requested_split`, takes the first of the test, validation and training splits that has images.
    pub fn new(
        dataset: &Dataset,
        card: &ModelCard,
        trained: &TrainedImages,
        requested_split: Option<Split>,
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let is_trained = dataset.mark_members(&trained.ids);
        let is_seen = dataset.mark_copies(&is_trained);
        let splits = match reproduce_splits(dataset, card, &is_seen)? {
            Some(mut splits) => {
                if !dataset.is_published {
                    splits.drop_identical_images(dataset, &crate::monitor::NullMonitor);
                }
                splits.train.retain(|&image| is_trained[image]);
                splits
            }
            None => split_other_data(dataset, &is_seen, requested_split, monitor),
        };
        let split = requested_split.unwrap_or(splits.scored_split());
        let split = if requested_split.is_none() && splits.get(split).is_empty() { Split::Train } else { split };
        if splits.get(split).is_empty() {
            return Err(usage!(
                "{} has no {} split that this model was not trained on; choose another --split",
                dataset.name,
                split.full_name()
            ));
        }
        if split == Split::Train && requested_split.is_none() {
            monitor.log_warning("the model was trained on all held-out images, so this score is of training images.");
        }
        Self::match_classes(dataset, card, split, splits.get(split), monitor)
    }

    fn match_classes(
        dataset: &Dataset,
        card: &ModelCard,
        split: Split,
        images: &[usize],
        monitor: &dyn Monitor,
    ) -> Result<Self> {
        let model_labels: HashMap<_, _> = card.classes.iter().zip(0..).collect();
        let mut selection = Self { split, images: Vec::new(), labels: Vec::new() };
        let mut unknown_counts = BTreeMap::new();
        for &image in images {
            let class = &dataset.classes[dataset.labels[image]];
            match model_labels.get(class) {
                Some(&label) => {
                    selection.images.push(image);
                    selection.labels.push(label);
                }
                None => *unknown_counts.entry(class).or_insert(0) += 1,
            }
        }
        for (class, image_count) in unknown_counts {
            let image_count = format_count(image_count);
            monitor.log_warning(&format!(
                "the class {class} is unknown to the model, so its {image_count} images are excluded."
            ));
        }
        ensure!(
            !selection.images.is_empty(),
            "no class of {} is known to the model, which knows {}. Name the directories after these",
            dataset.name,
            card.classes.join(", ")
        );
        Ok(selection)
    }
}

/// The run's own splits, if `dataset` is its data, possibly with images added or removed.
fn reproduce_splits(dataset: &Dataset, card: &ModelCard, is_seen: &[bool]) -> Result<Option<Splits>> {
    let splitter = Splitter { dataset, version: card.data.split_version, seed: card.data.split_seed, is_seen };
    if dataset.fingerprint == card.data.fingerprint {
        return splitter.hold_out(Auto::of(card.data.validation)).map(Some);
    }
    if splitter.version == SplitVersion::V1 || dataset.is_published {
        return Ok(None);
    }
    let hold_out = |splitter: &Splitter| {
        let all_provided = Some(dataset.validation.len()).filter(|&image_count| image_count > 0);
        splitter.hold_out(Auto::of(all_provided.unwrap_or(card.data.validation))).ok()
    };
    // The same rule gives the same splits: the training split is mostly seen, and the scored split mostly unseen.
    let is_mostly_seen = |images: &[usize]| 2 * images.iter().filter(|&&image| is_seen[image]).count() > images.len();
    let is_own_data = hold_out(&Splitter { is_seen: &[], ..splitter })
        .is_some_and(|splits| is_mostly_seen(&splits.train) && !is_mostly_seen(splits.get(splits.scored_split())));
    Ok(hold_out(&splitter).filter(|_| is_own_data))
}

/// Takes the source's own division. An undivided source is all test images.
fn split_other_data(
    dataset: &Dataset,
    is_seen: &[bool],
    requested_split: Option<Split>,
    monitor: &dyn Monitor,
) -> Splits {
    let parts = [
        ("test split", dataset.test.clone()),
        ("validation split", dataset.validation.clone()),
        ("images, all of them", dataset.train_indices()),
    ];
    let (description, scored) = parts.into_iter().find(|(_, part)| !part.is_empty()).unwrap_or_default();
    let keep_unseen = |images: std::ops::Range<usize>| Vec::from_iter(images.filter(|&image| !is_seen[image]));
    let (validation, mut test) = (keep_unseen(dataset.validation.clone()), keep_unseen(scored.clone()));
    if requested_split.is_none_or(|split| split == Split::Test) {
        monitor.log_note(&match scored.len() - test.len() {
            0 => format!("this is not the data set that the model was trained on; scoring its {description}."),
            seen_count => format!(
                "the model was trained on {} of these images, which are not counted as held out.",
                format_count(seen_count)
            ),
        });
    }
    if scored == dataset.validation && requested_split.is_none() {
        test.clear();
    }
    Splits { train: dataset.train_indices().collect(), reserved_validation_count: validation.len(), validation, test }
}
