//! Predicted classes and their confidences.

use crate::monitor::format_percent;

/// A prediction with less confidence than this is marked as unsure.
pub const UNSURE_THRESHOLD: f64 = 0.7;

/// A class and its predicted probability.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Prediction<'a> {
    /// The class's name.
    pub label: &'a str,
    /// From 0 to 1. For a calibrated model, the expected accuracy of such predictions on in-distribution data.
    pub confidence: f64,
}

impl Prediction<'_> {
    pub(crate) fn is_unsure(&self) -> bool {
        self.confidence < UNSURE_THRESHOLD
    }
}

/// A percentage, capped at 99.9%.
pub fn format_confidence(confidence: f64) -> String {
    format_percent(confidence.min(0.999))
}
