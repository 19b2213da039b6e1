//! Turns out-of-fold logits and groups of copies into ranked findings.

use crate::dataset::Dataset;
use crate::infer::{Logits, softmax};
use serde::Serialize;
use std::collections::BTreeMap;

/// Of two copies with different labels, at least one is wrong.
const CONFLICT_SCORE: f64 = 0.5;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Issue {
    Label,
    Duplicate,
}

/// An image has at most one.
pub struct Finding {
    pub image: usize,
    pub issue: Issue,
    /// The out-of-fold prediction, if it is not the image's label.
    pub suggested_label: Option<usize>,
    /// The probability of the likeliest other class, given that it or the label is right. It is at least
    /// `CONFLICT_SCORE` for a copy with a conflicting label, and 0 for a copy with nothing else wrong.
    pub score: f64,
    /// A copy of the image, with another label if there is one.
    pub copy: Option<usize>,
}

/// `logits` has a row for each of `images`.
pub fn list_findings(dataset: &Dataset, images: &[usize], logits: &Logits, temperature: f64) -> Vec<Finding> {
    // For each group of copies: the first image with each label.
    let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
    for image in 0..dataset.labels.len() {
        groups.entry(dataset.get_representative(image)).or_default().entry(dataset.labels[image]).or_insert(image);
    }
    let create_finding = |(&image, logits): (&usize, &[f32])| {
        let label = dataset.labels[image];
        let other_classes = (0..logits.len()).filter(|&class| class != label);
        let best_other = other_classes.max_by(|&a, &b| logits[a].total_cmp(&logits[b]))?;
        let suggested_label = (logits[best_other] > logits[label]).then_some(best_other);
        let score = softmax(&[logits[best_other], logits[label]], temperature)[0];

        let representative = dataset.get_representative(image);
        let conflicting_copy =
            groups[&representative].iter().find(|(other, _)| **other != label).map(|(_, &copy)| copy);
        // The likeliest original is not reported, so that removing every finding leaves one image of its group.
        let original = Some(representative).filter(|&original| original != image);
        let (issue, score, copy) = match (conflicting_copy, suggested_label, original) {
            (Some(copy), ..) => (Issue::Duplicate, score.max(CONFLICT_SCORE), Some(copy)),
            (None, Some(_), copy) => (Issue::Label, score, copy),
            (None, None, Some(copy)) => (Issue::Duplicate, 0.0, Some(copy)),
            (None, None, None) => return None,
        };
        Some(Finding { image, issue, suggested_label, score, copy })
    };
    let mut findings: Vec<_> = images.iter().zip(logits.rows()).filter_map(create_finding).collect();
    findings.sort_by(|a, b| b.score.total_cmp(&a.score));
    findings
}
