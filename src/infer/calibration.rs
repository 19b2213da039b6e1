//! Temperature scaling (Guo et al., 2017).

use super::logits::{Logits, softmax};

/// The temperature with the lowest cross-entropy on held-out images.
pub fn fit_temperature(logits: &Logits, labels: &[usize]) -> f64 {
    // Targets are smoothed as in Platt scaling. Otherwise a small set
    // without errors would drive the temperature to zero, and every confidence to 100%.
    let smoothing = 1.0 / (labels.len() + 2) as f64;
    let is_overconfident = |temperature: f64| {
        let compute_derivative = |(row, &label): (&[f32], &usize)| {
            let expected: f64 = softmax(row, temperature)
                .iter()
                .zip(row)
                .map(|(probability, &logit)| probability * f64::from(logit))
                .sum();
            let others = f64::from(row.iter().sum::<f32>() - row[label]) / (row.len() - 1) as f64;
            expected - (1.0 - smoothing) * f64::from(row[label]) - smoothing * others
        };
        logits.rows().zip(labels).map(compute_derivative).sum::<f64>() > 0.0
    };
    // The loss is convex in the inverse temperature, so bisection finds the one zero of its derivative.
    let (mut low, mut high) = (0.02f64, 50.0);
    for _ in 0..20 {
        let middle = (low * high).sqrt();
        *(if is_overconfident(middle) { &mut low } else { &mut high }) = middle;
    }
    (low * high).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit_confidence(correct_count: usize, image_count: usize) -> f64 {
        let logits = Logits { classes: 2, values: [1.0, 0.0].repeat(image_count) };
        let labels: Vec<_> = (0..image_count).map(|image| usize::from(image >= correct_count)).collect();
        softmax(&[1.0, 0.0], fit_temperature(&logits, &labels))[0]
    }

    #[test]
    fn calibrated_confidence_matches_accuracy() {
        assert!((fit_confidence(900, 1000) - 0.9).abs() < 0.002);
        assert!((fit_confidence(600, 1000) - 0.6).abs() < 0.002);
    }

    #[test]
    fn a_small_set_without_errors_gives_bounded_confidence() {
        assert!((fit_confidence(8, 8) - 0.9).abs() < 0.002);
    }
}
