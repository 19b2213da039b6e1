//! Scores for logits against labels.

mod confusion;

pub use confusion::{ClassScore, Confusion};

use super::logits::{Logits, softmax};

const CONFIDENCE_BIN_COUNT: usize = 15;

#[derive(Clone, Debug)]
pub struct Metrics {
    pub image_count: usize,
    /// The sample size behind [`interval`](Self::interval). Callers lower it for near-duplicates.
    pub distinct_image_count: usize,
    pub accuracy: f64,
    pub top5_accuracy: f64,
    /// Mean cross-entropy, without label smoothing.
    pub loss: f64,
    /// Expected calibration error.
    pub ece: f64,
    pub confusion: Confusion,
    /// The confidence bins that hold any image.
    pub bins: Vec<Bin>,
    /// One for each image.
    pub predictions: Vec<TopClass>,
}

#[derive(Clone, Copy, Debug)]
pub struct TopClass {
    pub class: usize,
    pub confidence: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Bin {
    pub image_count: usize,
    pub confidence: f64,
    pub accuracy: f64,
}

impl Metrics {
    /// There must be at least one image.
    pub fn new(logits: &Logits, labels: &[usize], temperature: f64) -> Self {
        let mut bins = vec![Bin::default(); CONFIDENCE_BIN_COUNT];
        let (mut predictions, mut loss, mut top5_count) = (Vec::new(), 0.0, 0);
        for (row, &label) in logits.rows().zip(labels) {
            let probabilities = softmax(row, temperature);
            let compare_ranks = |a: &usize, b: &usize| row[*b].total_cmp(&row[*a]).then(a.cmp(b));
            let predicted_class = (0..row.len()).min_by(compare_ranks).expect("a model has classes");
            let label_rank = (0..row.len()).filter(|class| compare_ranks(class, &label).is_lt()).count();
            let confidence = probabilities[predicted_class];
            predictions.push(TopClass { class: predicted_class, confidence });
            loss -= probabilities[label].max(f64::MIN_POSITIVE).ln();
            top5_count += usize::from(label_rank < 5);
            let bin = &mut bins[((confidence * CONFIDENCE_BIN_COUNT as f64) as usize).min(CONFIDENCE_BIN_COUNT - 1)];
            bin.image_count += 1;
            bin.confidence += confidence;
            bin.accuracy += f64::from(label_rank == 0);
        }
        let image_count = labels.len() as f64;
        let average_bin = |bin: &Bin| Bin {
            confidence: bin.confidence / bin.image_count as f64,
            accuracy: bin.accuracy / bin.image_count as f64,
            ..*bin
        };
        let pairs = labels.iter().zip(&predictions).map(|(&label, top)| (label, top.class));
        let confusion = Confusion::new(logits.classes, pairs);
        Self {
            image_count: labels.len(),
            distinct_image_count: labels.len(),
            accuracy: confusion.accuracy(),
            top5_accuracy: top5_count as f64 / image_count,
            loss: loss / image_count,
            ece: bins.iter().map(|bin| (bin.accuracy - bin.confidence).abs()).sum::<f64>() / image_count,
            bins: bins.iter().filter(|bin| bin.image_count > 0).map(average_bin).collect(),
            confusion,
            predictions,
        }
    }

    pub fn interval(&self) -> [f64; 2] {
        crate::run::compute_wilson_interval(self.accuracy, self.distinct_image_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_match_a_worked_example() {
        // Confidences of 0.9, 0.9, 0.9 and 0.75; the third prediction is wrong.
        let (nine, three) = (9f32.ln(), 3f32.ln());
        let logits = Logits { classes: 2, values: vec![nine, 0.0, nine, 0.0, nine, 0.0, 0.0, three] };
        let metrics = Metrics::new(&logits, &[0, 0, 1, 1], 1.0);
        assert_eq!((metrics.accuracy, metrics.confusion.chance_accuracy()), (0.75, 0.5));
        assert_eq!(Vec::from_iter(metrics.confusion.rows()), [[2, 0], [1, 1]]);
        assert!((metrics.ece - (0.7 + 0.25) / 4.0).abs() < 1e-6);
        assert!((metrics.loss + (0.9f64 * 0.9 * 0.1 * 0.75).ln() / 4.0).abs() < 1e-6);
        assert_eq!(metrics.interval().map(|bound| (bound * 1000.0).round()), [301.0, 954.0]);
        let names = ["a", "b"].map(String::from);
        let first = &metrics.confusion.compute_class_scores(&names)[0];
        assert_eq!((first.precision, first.recall, first.f1), (Some(2.0 / 3.0), Some(1.0), Some(0.8)));
        let imbalanced = Metrics::new(&logits, &[0, 1, 1, 1], 1.0).confusion;
        assert_eq!((imbalanced.accuracy(), imbalanced.balanced_accuracy()), (0.5, (1.0 + 1.0 / 3.0) / 2.0));
    }
}
