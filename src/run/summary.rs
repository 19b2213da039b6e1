//! `summary.json`, whose presence marks a run as finished.

use crate::dataset::split::Split;
use serde::{Deserialize, Serialize};

/// The outcome of a training run. Accuracies are fractions.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The stored format's version.
    pub format: u32,
    /// The version of cifar.
    pub version: String,
    /// The run directory.
    pub run: String,
    /// `ndarray` or `wgpu`.
    pub backend: String,
    /// The CPU kernel family, or the GPU's shader language and precision.
    pub kernels: String,
    /// The CPU and thread count, or the GPU.
    pub hardware: String,
    /// The data set's name.
    pub data: String,
    /// Identifies the data set's content.
    pub data_fingerprint: String,
    /// Identifies the images that were trained on.
    pub train_fingerprint: Option<String>,
    /// Identifies the validation images, at any `data.size`.
    pub val_fingerprint: Option<String>,
    /// Identifies the weights that were fine-tuned.
    pub init_fingerprint: Option<String>,
    /// The run's seed.
    pub seed: u64,
    /// Time in the training loop, over all resumptions.
    pub train_seconds: f64,
    /// Images trained on.
    pub train_images: usize,
    /// Images held out for validation.
    pub val_images: usize,
    /// Images held out for the test split.
    pub test_images: usize,
    /// Image files that could not be read.
    pub unreadable_files: usize,
    /// On the validation split, from a single view.
    pub val_accuracy: Option<f64>,
    /// On the validation split, with test-time augmentation.
    pub val_accuracy_tta: Option<f64>,
    /// The split behind the figures below: the test split, or without one the validation split.
    pub scored_split: Split,
    /// Whether a run of stored format 1 may have trained this model on images of that split.
    pub may_include_training_images: bool,
    /// From a single view.
    pub accuracy: f64,
    /// With test-time augmentation, as are the figures below.
    pub accuracy_tta: f64,
    /// Wilson's 95% interval.
    pub accuracy_tta_interval: [f64; 2],
    /// The mean recall of the classes. `None` for a run of format 1.
    pub balanced_accuracy: Option<f64>,
    /// Whether the split's classes are uneven in size.
    pub imbalanced: bool,
    /// Expected calibration error.
    pub ece: f64,
    /// Whether confidences were calibrated on a validation split.
    pub calibrated: bool,
    /// Why the model is useless, if it learned nothing.
    pub failure: Option<String>,
    /// A setting that was found to hurt, and how to change it.
    pub advice: Option<String>,
}

impl Summary {
    pub(crate) const FORMAT: u32 = super::tensor_file::FORMAT;
}

/// Wilson's 95% interval for an `accuracy` that was measured on `image_count` images.
pub fn compute_wilson_interval(accuracy: f64, image_count: usize) -> [f64; 2] {
    let spread = 1.96f64.powi(2) / image_count as f64;
    let half_width = (spread * accuracy * (1.0 - accuracy) + spread * spread / 4.0).sqrt();
    [-half_width, half_width].map(|offset| ((accuracy + spread / 2.0 + offset) / (1.0 + spread)).clamp(0.0, 1.0))
}
