//! Cross-entropy loss. The CPU composes it of Burn's operations. On a GPU those would be dozens of launches, so it has a shader.

use super::Engine;
use super::update::LossScaler;
use burn::tensor::{Tensor, activation::log_softmax};

/// Each field holds one value.
pub struct LossOutput {
    /// Summed over the batch.
    pub loss: Tensor<1>,
    pub correct_count: Tensor<1>,
}

/// One image's loss is the weighted sum of its cross-entropies with two labels: its own, and that of an image that
/// was mixed into it. A prediction is correct if it is the label of greater weight.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub labels: [usize; 2],
    pub weights: [f32; 2],
}

impl From<usize> for Target {
    fn from(label: usize) -> Self {
        Self { labels: [label; 2], weights: [1.0, 0.0] }
    }
}

impl Engine {
    /// `logits` is `[batch, classes]`, under autodiff. The target spreads `label_smoothing` evenly over all classes.
    /// With a `loss_scaler`, gradients are multiplied by its scale, and the loss itself is not.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub fn cross_entropy(
        &self,
        logits: Tensor<2>,
        targets: &[impl Copy + Into<Target>],
        label_smoothing: f64,
        loss_scaler: Option<&LossScaler>,
    ) -> LossOutput {
        let targets = targets.iter().map(|&target| target.into());
        match self {
            Self::Cpu(_) => {
                let shape @ [batch_size, class_count] = logits.dims();
                let mut dense_targets = vec![0.0; batch_size * class_count];
                for (row, Target { labels, weights }) in dense_targets.chunks_mut(class_count).zip(targets) {
                    row.fill((weights[0] + weights[1]) * (label_smoothing / class_count as f64) as f32);
                    for (label, weight) in labels.into_iter().zip(weights) {
                        row[label] += weight * (1.0 - label_smoothing as f32);
                    }
                }
                let targets = self.create_tensor(dense_targets, shape);
                let is_correct = logits.clone().without_autodiff().argmax(1).equal(targets.clone().argmax(1));
                LossOutput {
                    loss: -(log_softmax(logits, 1) * targets.autodiff()).sum(),
                    correct_count: is_correct.float().sum(),
                }
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => super::gpu::loss::cross_entropy(gpu, logits, targets, label_smoothing, loss_scaler),
        }
    }
}
