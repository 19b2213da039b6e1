//! What a run has measured so far.

use serde::{Deserialize, Serialize};

/// A row of `metrics.csv`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EpochRow {
    pub epoch: usize,
    pub step: usize,
    /// Since the start of training, over all resumptions.
    pub seconds: f64,
    /// The convolution weights' learning rate in the epoch's last step.
    pub lr: f64,
    pub train_loss: f64,
    pub train_accuracy: f64,
    pub val_loss: Option<f64>,
    pub val_accuracy: Option<f64>,
    pub images_per_second: f64,
}

/// One optimiser step. The loss and accuracy are means over its images.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepRow {
    pub loss: f32,
    pub accuracy: f32,
    pub lr: f32,
    pub seconds: f32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct History {
    /// When the run began, in seconds since 1970.
    pub started: f64,
    pub steps: Vec<StepRow>,
    pub epochs: Vec<EpochRow>,
}

impl History {
    /// Training time so far.
    pub fn seconds(&self) -> f64 {
        let steps = self.steps.last().map_or(0.0, |step| step.seconds.into());
        self.epochs.last().map_or(0.0, |epoch| epoch.seconds).max(steps)
    }
}
