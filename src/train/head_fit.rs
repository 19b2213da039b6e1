//! Fits a new head to the backbone's features before fine-tuning, so that the first steps need not, and their
//! gradients do not distort the features (Kumar et al., 2022).

use super::setup::Setup;
use crate::backend::Engine;
use crate::config::RunPlan;
use crate::infer::{Classifier, softmax};
use crate::monitor::{Monitor, ProgressUnit};
use crate::optim::compute_class_weights;
use crate::run::ModelFile;
use anyhow::Result;
use ndarray::{Array1, Array2, Axis};

/// Larger sets are sampled, with an equal limit for each class. Their fine-tuning has steps enough to refine the head.
const MAX_IMAGES: usize = 4096;
const MIN_IMAGES_PER_CLASS: usize = 8;
/// Full-batch steps of Adam, with a rate that falls linearly to 0. The features have unit mean square.
const ITERATION_COUNT: usize = 150;
const PEAK_RATE: f32 = 0.01;
const BETAS: [f32; 2] = [0.9, 0.99];
/// On the summed loss.
const L2_PENALTY: f32 = 20.0;

/// Replaces the head of `model` by a logistic regression on the plain views of the training images.
pub fn fit_head(
    model: &mut ModelFile,
    plan: &RunPlan,
    setup: &Setup,
    engine: &Engine,
    monitor: &dyn Monitor,
) -> Result<()> {
    let (dataset, class_count) = (&setup.dataset, model.card.classes.len());
    let mut classes = vec![Vec::new(); class_count];
    setup.splits.train.iter().for_each(|&image| classes[dataset.labels[image]].push(image));
    let class_weights =
        compute_class_weights(&dataset.collect_labels(&setup.splits.train), class_count, plan.train.class_balance);
    let is_sampled = setup.splits.train.len() > MAX_IMAGES;
    let limit = if is_sampled { (MAX_IMAGES / class_count).max(MIN_IMAGES_PER_CLASS) } else { MAX_IMAGES };
    let (mut images, mut image_weights) = (Vec::new(), Vec::new());
    for (members, class_weight) in classes.iter().zip(class_weights) {
        let count = members.len().min(limit);
        images.extend((0..count).map(|index| members[index * members.len() / count]));
        image_weights.resize(images.len(), class_weight * members.len() as f32 / count as f32);
    }

    let extractor = Classifier::new(engine.clone(), model.clone()).to_feature_extractor()?;
    monitor.begin_task("fitting the head", ProgressUnit::Images, 0, images.len() as u64);
    let features = extractor.classify(&dataset.images, &images, false, monitor)?.single;
    let problem = LogisticRegression {
        features: Array2::from_shape_vec([images.len(), features.classes], features.values)?,
        labels: dataset.collect_labels(&images),
        image_weights,
        class_count,
        label_smoothing: plan.train.label_smoothing as f32,
    };
    let graph = model.card.architecture.build_graph(class_count);
    let (weight, bias) = problem.solve(graph.head.bias.is_some());
    monitor.end_task();
    let mut replace = |id, values: Vec<f32>| {
        model.weights.entry(graph.param(id).name.clone()).and_modify(|array| array.values = values);
    };
    replace(graph.head.weight, weight.iter().map(|value| value * graph.head.divisor).collect());
    graph.head.bias.into_iter().for_each(|id| replace(id, bias.to_vec()));
    Ok(())
}

pub struct LogisticRegression {
    /// `[images, features]`.
    pub features: Array2<f32>,
    pub labels: Vec<usize>,
    pub image_weights: Vec<f32>,
    pub class_count: usize,
    pub label_smoothing: f32,
}

impl LogisticRegression {
    /// Returns the weight, `[features, classes]`, and the bias, which is 0 without `has_bias`.
    pub fn solve(self, has_bias: bool) -> (Array2<f32>, Array1<f32>) {
        let (image_count, feature_count) = self.features.dim();
        let mean = self.features.sum_axis(Axis(0)) * (f32::from(has_bias) / image_count as f32);
        let centred = &self.features - &mean;
        let rms = (centred.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / centred.len() as f64).sqrt();
        let rms = (rms as f32).max(1e-6);
        // The last column multiplies the bias. It is large, so that Adam's steps reach a class's log prior.
        let bias_factor = f32::from(has_bias) * (feature_count as f32).sqrt();
        let inputs = Array2::from_shape_fn([image_count, feature_count + 1], |(row, column)| {
            centred.get([row, column]).map_or(bias_factor, |value| value / rms)
        });
        let weight_scale = image_count as f32 / self.image_weights.iter().sum::<f32>();

        let mut params = Array2::<f32>::zeros([feature_count + 1, self.class_count]);
        let mut moments = vec![[0.0f32; 2]; params.len()];
        for iteration in 0..ITERATION_COUNT {
            let mut grad_logits = inputs.dot(&params);
            for (index, mut row) in grad_logits.rows_mut().into_iter().enumerate() {
                let probabilities = softmax(&row.to_vec(), 1.0);
                for (class, (gradient, probability)) in row.iter_mut().zip(probabilities).enumerate() {
                    let target = f32::from(class == self.labels[index]) * (1.0 - self.label_smoothing)
                        + self.label_smoothing / self.class_count as f32;
                    *gradient = (probability as f32 - target) * self.image_weights[index] * weight_scale;
                }
            }
            let gradients = inputs.t().dot(&grad_logits) + &params * L2_PENALTY;
            let rate = PEAK_RATE * (1.0 - iteration as f32 / ITERATION_COUNT as f32);
            let corrections = BETAS.map(|beta| 1.0 - beta.powi(iteration as i32 + 1));
            for ((param, gradient), [first, second]) in params.iter_mut().zip(&gradients).zip(&mut moments) {
                *first += (1.0 - BETAS[0]) * (gradient - *first);
                *second += (1.0 - BETAS[1]) * (gradient * gradient - *second);
                *param -= rate * (*first / corrections[0]) / ((*second / corrections[1]).sqrt() + 1e-6);
            }
        }
        let (weight, bias) = params.view().split_at(Axis(0), feature_count);
        let weight = &weight / rms;
        let bias = &bias.row(0) * bias_factor - mean.dot(&weight);
        (weight, bias)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fit_recovers_weighted_label_frequencies_from_offset_features() {
        // Two distinct images, whose labels are 1 in a fifth and in a half of their copies. Class 1 has weight 2.
        let (image_count, feature_count) = (2000, 64);
        let labels: Vec<_> = (0..image_count).map(|index| usize::from(index / 2 % [5, 2][index % 2] == 0)).collect();
        let features = Array2::from_shape_fn([image_count, feature_count], |(row, column)| {
            30.0 + 7.0 * f32::from(row % 2 == column % 2)
        });
        let image_weights = labels.iter().map(|&label| 1.0 + label as f32).collect();
        let problem = LogisticRegression {
            features: features.clone(),
            labels,
            image_weights,
            class_count: 2,
            label_smoothing: 0.0,
        };
        let (weight, bias) = problem.solve(true);
        let logits = features.dot(&weight) + bias;
        for (row, expected) in [(0, 2.0 / 6.0), (1, 2.0 / 3.0)] {
            let actual = softmax(&logits.row(row).to_vec(), 1.0)[1];
            assert!((actual - expected).abs() < 0.01, "{row}: {actual}");
        }
    }
}
