//! Diagnoses a finished model: whether it beats chance, and whether a setting lowered its accuracy.

use super::setup::Setup;
use crate::infer::metrics::{Confusion, Metrics};
use crate::monitor::format_percent;

/// Fewer held-out images than this, in all or outside the largest class, cannot show a failure.
const MIN_IMAGES: usize = 10;
const MIN_MINORITY_IMAGES: usize = 3;
/// Bounds the margin for small sets, where a useful model is easily within noise of chance.
const MAX_MARGIN: f64 = 0.08;
const MAX_PAIRS_PROBED: usize = 5;

/// Describes how the predictions in `confusion` are no better than guessing, if they are.
///
/// Accuracy alone would fail a good model on imbalanced classes, and balanced accuracy alone one that misses a long
/// tail of rare classes, so both must be within three standard errors of chance.
pub fn detect_failure(confusion: &Confusion, classes: &[String]) -> Option<String> {
    let class_sizes: Vec<_> = confusion.label_counts.iter().copied().filter(|&count| count > 0).collect();
    let image_count = confusion.image_count();
    if image_count < MIN_IMAGES || image_count - class_sizes.iter().max()? < MIN_MINORITY_IMAGES {
        return None;
    }
    if let Some(class) = confusion.prediction_counts.iter().position(|&count| count == image_count) {
        return Some(format!("it predicts \"{}\" for every held-out image", classes[class]));
    }
    let is_near_chance = |score: f64, chance: f64, effective_image_count: f64| {
        score <= chance + (3.0 * (chance * (1.0 - chance) / effective_image_count).sqrt()).min(MAX_MARGIN)
    };
    let (class_count, balanced_accuracy) = (class_sizes.len() as f64, confusion.balanced_accuracy());
    let effective_image_count = class_count.powi(2) / class_sizes.iter().map(|&size| 1.0 / size as f64).sum::<f64>();
    let has_failed = is_near_chance(confusion.accuracy(), confusion.chance_accuracy(), image_count as f64)
        && is_near_chance(balanced_accuracy, 1.0 / class_count, effective_image_count);
    has_failed.then(|| {
        let [score, chance] = [balanced_accuracy, 1.0 / class_count].map(format_percent);
        format!("its balanced accuracy on held-out images is {score}, where chance gives {chance}")
    })
}

/// Names two classes that a model trained with flips confuses on `validation` because they are mirror images.
pub fn detect_harmful_mirroring(Setup { dataset, splits, .. }: &Setup, validation: &Metrics) -> Option<String> {
    let images = [&splits.validation[..], &splits.train].concat();
    let mut pairs = validation.confusion.list_errors().into_iter().take(MAX_PAIRS_PROBED);
    let pair = pairs.find(|pair| dataset.are_mirror_images([pair.label, pair.predicted_class], &images))?;
    let [first, second] = [pair.label, pair.predicted_class].map(|class| &dataset.classes[class]);
    Some(format!(
        "flipping hurts: the classes {first} and {second} are mirror images, and the model confuses them on the validation split. Train again with --set augment.mirror=off"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each cell is a label, a predicted class and an image count.
    fn has_failed(cells: impl IntoIterator<Item = (usize, usize, usize)>) -> bool {
        let pairs = cells.into_iter().flat_map(|(label, predicted, count)| vec![(label, predicted); count]);
        detect_failure(&Confusion::new(60, pairs), &vec![String::new(); 60]).is_some()
    }

    #[test]
    fn imbalance_neither_fails_a_good_model_nor_passes_a_useless_one() {
        assert!(!has_failed([(0, 0, 970), (1, 1, 30)]));
        assert!(!has_failed([(0, 0, 17)]) && !has_failed([(0, 0, 40), (1, 0, 1)]));
        assert!(!has_failed((2..52).map(|rare_class| (rare_class, 0, 1)).chain([(0, 0, 500), (1, 1, 500)])));
        assert!(has_failed([(0, 0, 970), (1, 0, 30)]));
        assert!(has_failed([(0, 0, 941), (0, 1, 29), (1, 0, 29), (1, 1, 1)]));
    }
}
