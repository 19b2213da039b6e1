//! Logits, and probabilities from them.

/// A row for each image.
#[derive(Clone, Debug)]
pub struct Logits {
    pub classes: usize,
    pub values: Vec<f32>,
}

impl Logits {
    pub fn rows(&self) -> std::slice::Chunks<'_, f32> {
        self.values.chunks(self.classes)
    }
}

pub fn softmax(logits: &[f32], temperature: f64) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let weights: Vec<_> = logits.iter().map(|logit| (f64::from(logit - largest) / temperature).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

/// Each class with its probability, likeliest first.
pub fn rank_classes(logits: &[f32], temperature: f64) -> Vec<(usize, f64)> {
    let mut classes: Vec<_> = softmax(logits, temperature).into_iter().enumerate().collect();
    classes.sort_by(|a, b| logits[b.0].total_cmp(&logits[a.0]));
    classes
}
