//! Test-time augmentation (TTA): the weighted mean of an image's logits over shifted and mirrored views.

use super::batches::start_view_logits;
use super::{Classifier, ImageSource, Logits, softmax};
use crate::dataset::augment::AugmentParams;
use anyhow::Result;

/// Each view's diagonal shift and its weight. With mirroring, each is also mirrored.
const SHIFTS: [(i32, f32); 3] = [(0, 2.0), (-1, 1.0), (1, 1.0)];
/// For planning, the fraction of images whose confidence is below a threshold other than 1.
const ESTIMATED_UNCERTAIN_FRACTION: f64 = 0.35;

/// Each view of `image` with its weight. The unchanged image comes first.
fn list_views(image: usize, mirror: bool) -> impl Iterator<Item = (AugmentParams, f32)> {
    let create_view = move |mirror, (shift, weight)| {
        (AugmentParams { shift: [shift; 2], mirror, ..AugmentParams::identity(image) }, weight)
    };
    let mirror_options = [false, true].into_iter().take(1 + usize::from(mirror));
    mirror_options.flat_map(move |mirror| SHIFTS.map(|shift| create_view(mirror, shift)))
}

/// The views that TTA is expected to classify for `image_count` images.
pub fn estimate_tta_views(image_count: usize, mirror: bool, threshold: f64) -> usize {
    let uncertain_fraction = if threshold < 1.0 { ESTIMATED_UNCERTAIN_FRACTION } else { 1.0 };
    let uncertain_count = (image_count as f64 * uncertain_fraction).ceil() as usize;
    image_count + uncertain_count * (list_views(0, mirror).count() - 1)
}

impl Classifier {
    /// `logits` are of the unchanged images at `indices`. Replaces each row whose calibrated confidence is at most
    /// the model's threshold by the mean over all views.
    pub(super) fn apply_tta(&self, source: ImageSource, indices: &[usize], mut logits: Logits) -> Result<Logits> {
        let (card, class_count) = (&self.card, logits.classes);
        let is_confident = |row: &[f32]| {
            softmax(row, card.temperature(false)).into_iter().any(|probability| probability > card.tta_threshold())
        };
        let uncertain_rows: Vec<_> =
            logits.values.chunks_mut(class_count).zip(indices).filter(|(row, _)| !is_confident(row)).collect();
        let list_extra_views = |image| list_views(image, card.mirror).skip(1).map(|(view, _)| view);
        let views: Vec<_> = uncertain_rows.iter().flat_map(|(_, image)| list_extra_views(**image)).collect();
        let extra_logits =
            start_view_logits(&self.engine, &self.network, source, card.get_framing(), &views)?.wait()?;

        let weights: Vec<_> = list_views(0, card.mirror).map(|(_, weight)| weight).collect();
        let total_weight: f32 = weights.iter().sum();
        let extra_rows = extra_logits.values.chunks((weights.len() - 1) * class_count);
        for ((row, _), extra) in uncertain_rows.into_iter().zip(extra_rows) {
            for (class, logit) in row.iter_mut().enumerate() {
                let view_logits = std::iter::once(*logit).chain(extra.chunks(class_count).map(|view| view[class]));
                let sum: f32 = weights.iter().zip(view_logits).map(|(weight, logit)| weight * logit).sum();
                *logit = sum / total_weight;
            }
        }
        Ok(logits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Engine;
    use crate::config::Settings;
    use crate::dataset::{Images, Normalisation};
    use crate::model::conformance::compute_relative_error;
    use crate::model::initialise_weights;
    use crate::monitor::NullMonitor;
    use crate::run::{Calibration, ModelCard, ModelFile};

    const SIZE: usize = 8;
    const CLASS_COUNT: usize = 4;

    fn create_classifier(mirror: bool, calibration: Option<Calibration>) -> Classifier {
        let architecture = Settings::default().set("model.widths", "[12]").unwrap().to_config().unwrap().architecture();
        let weights = initialise_weights(&architecture, CLASS_COUNT, 0);
        let card = ModelCard {
            architecture,
            classes: vec![String::new(); CLASS_COUNT],
            size: SIZE,
            preprocessing: crate::dataset::Preprocessing::new(SIZE),
            normalisation: Normalisation { mean: [0.5; 3], std: [0.25; 3] },
            mirror,
            calibration,
            data: Default::default(),
        };
        Classifier::new(Engine::cpu().unwrap(), ModelFile { card, weights })
    }

    fn generate_images(image_count: usize) -> Images {
        let mut rng = fastrand::Rng::with_seed(0);
        Images { size: SIZE, pixels: (0..image_count * 3 * SIZE * SIZE).map(|_| rng.u8(..)).collect() }
    }

    #[test]
    fn only_images_up_to_the_threshold_get_more_views_whatever_their_neighbours() {
        let (images, indices, temperature) = (generate_images(20), Vec::from_iter(0..20), 0.5);
        let classify = |tta_threshold, indices: &[usize]| {
            let calibration = Calibration { temperature, temperature_tta: 1.0, tta_threshold };
            create_classifier(true, Some(calibration)).classify(&images, indices, true, &NullMonitor).unwrap()
        };
        let full = classify(1.0, &indices);
        let confidences: Vec<_> =
            full.single.rows().map(|row| softmax(row, temperature).into_iter().fold(0.0, f64::max)).collect();
        let mut sorted = confidences.clone();
        sorted.sort_by(f64::total_cmp);
        let threshold = (sorted[9] + sorted[10]) / 2.0;
        let selective = classify(threshold, &indices);
        for (index, actual) in selective.best().rows().enumerate() {
            let [single, mean] = [&full.single, full.best()].map(|logits| logits.rows().nth(index).unwrap());
            assert_ne!(single, mean);
            assert_eq!(actual, if confidences[index] > threshold { single } else { mean });
            assert_eq!(actual, classify(threshold, &[index]).best().values);
        }
    }

    #[test]
    fn tta_is_the_weighted_mean_over_shifted_and_mirrored_copies() {
        let images = generate_images(2);
        // The source row, or column, of each row or column of a copy.
        let shifts =
            [(0.5, [0, 1, 2, 3, 4, 5, 6, 7]), (0.25, [1, 0, 1, 2, 3, 4, 5, 6]), (0.25, [1, 2, 3, 4, 5, 6, 7, 6])];
        for mirror in [false, true] {
            let classifier = create_classifier(mirror, None);
            let classify = |images: &Images, tta| classifier.classify(images, &[0, 1], tta, &NullMonitor).unwrap();

            let mut expected = vec![0.0; 2 * CLASS_COUNT];
            for (weight, rows) in shifts {
                let mut columns = rows;
                for _ in 0..=u8::from(mirror) {
                    let copy_plane = |plane: &[u8]| rows.map(|y| columns.map(|x| plane[y * SIZE + x])).concat();
                    let copies =
                        Images { size: SIZE, pixels: images.pixels.chunks(SIZE * SIZE).flat_map(copy_plane).collect() };
                    for (sum, logit) in expected.iter_mut().zip(classify(&copies, false).single.values) {
                        *sum += weight * logit / if mirror { 2.0 } else { 1.0 };
                    }
                    columns.reverse();
                }
            }
            let views = classify(&images, true);
            assert!(compute_relative_error(&views.best().values, &expected, 0.0) < 1e-6);
            assert_eq!(views.single.values, classify(&images, false).single.values);
        }
    }
}
