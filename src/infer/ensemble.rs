//! Combines several models by the mean of their calibrated probabilities.

use super::{Logits, ViewLogits, softmax};
use crate::run::ModelCard;

/// One model's results on the images of an ensemble.
pub struct MemberLogits<'a> {
    pub card: &'a ModelCard,
    pub views: &'a ViewLogits,
    /// For each image of the ensemble, its row in `views`.
    pub row_indices: Vec<usize>,
}

/// The logarithms of the mean probabilities, which are logits at a temperature of 1. `members` share their classes.
pub fn combine_members(members: &[MemberLogits]) -> ViewLogits {
    let combine = |tta: bool| {
        let classes = members[0].views.single.classes;
        let mut sums = vec![0.0; members[0].row_indices.len() * classes];
        for MemberLogits { card, views, row_indices } in members {
            let rows: Vec<_> = if tta { views.best() } else { &views.single }.rows().collect();
            let probabilities = row_indices.iter().flat_map(|&index| softmax(rows[index], card.temperature(tta)));
            sums.iter_mut().zip(probabilities).for_each(|(sum, probability)| *sum += probability);
        }
        let to_logit = |sum: f64| (sum / members.len() as f64).max(f64::MIN_POSITIVE).ln() as f32;
        Logits { classes, values: sums.into_iter().map(to_logit).collect() }
    };
    ViewLogits { single: combine(false), tta: members[0].views.tta.is_some().then(|| combine(true)) }
}
