//! Stratified folds of the training images, in which copies of an image stay together.

use crate::dataset::Dataset;
use crate::error::usage;
use crate::infer::Logits;
use crate::random::{Random, RandomStream};
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};

pub struct Folds {
    fold_count: usize,
    training_images: Vec<usize>,
    audited_images: Vec<usize>,
    /// For each image, the fold that holds out it or its copy. `None` if it has no copy among the training images.
    assignments: Vec<Option<usize>>,
}

impl Folds {
    /// Validation and test images are never trained on, unless the source has no others.
    pub fn new(dataset: &Dataset, audited_images: &[usize], fold_count: usize, seed: u64) -> Result<Self> {
        let all_images = 0..dataset.labels.len();
        let training_images = Vec::from_iter(
            Some(dataset.train_indices()).filter(|range| !range.is_empty()).unwrap_or(all_images.clone()),
        );
        let classes = BTreeSet::from_iter(dataset.collect_labels(&training_images));
        ensure!(classes.len() >= 2, "{} has a single class, and an audit needs at least two", dataset.name);
        let mut groups =
            Vec::from_iter(BTreeSet::from_iter(training_images.iter().map(|&image| dataset.get_representative(image))));
        if groups.len() < 2 * fold_count {
            let group_count = groups.len();
            return Err(usage!(
                "{} has {group_count} distinct training images, too few for {fold_count} folds. Lower --folds",
                dataset.name
            ));
        }
        Random::new(RandomStream::Split, &[seed]).shuffle(&mut groups);
        groups.sort_by_key(|&image| dataset.labels[image]);
        let group_folds: BTreeMap<_, _> = groups.into_iter().zip((0..fold_count).cycle()).collect();
        let assignments =
            all_images.map(|image| group_folds.get(&dataset.get_representative(image)).copied()).collect();
        Ok(Self { fold_count, training_images, audited_images: audited_images.into(), assignments })
    }

    pub fn len(&self) -> usize {
        self.fold_count
    }

    pub fn list_training_images(&self, fold: usize) -> Vec<usize> {
        self.training_images.iter().copied().filter(|&image| self.assignments[image] != Some(fold)).collect()
    }

    /// For each audited image, the mean logits of the folds that were trained on neither it nor a copy.
    /// `fit_and_predict` takes a fold's index, its training images, and the images to give logits for.
    pub fn predict(
        &self,
        class_count: usize,
        mut fit_and_predict: impl FnMut(usize, Vec<usize>, &[usize]) -> Result<Logits>,
    ) -> Result<Logits> {
        let mut values = vec![0.0; self.audited_images.len() * class_count];
        for fold in 0..self.fold_count {
            let rows = self.audited_images.iter().zip(values.chunks_mut(class_count));
            let (images, rows): (Vec<usize>, Vec<_>) =
                rows.filter(|(image, _)| self.assignments[**image].is_none_or(|other| other == fold)).unzip();
            let logits = fit_and_predict(fold, self.list_training_images(fold), &images)?;
            for ((&image, sums), logits) in images.iter().zip(rows).zip(logits.rows()) {
                let weight = if self.assignments[image].is_some() { 1.0 } else { 1.0 / self.fold_count as f32 };
                sums.iter_mut().zip(logits).for_each(|(sum, logit)| *sum += weight * logit);
            }
        }
        Ok(Logits { classes: class_count, values })
    }
}
