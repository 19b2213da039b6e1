//! The optimiser: an update rule for each parameter from its role, and the training step that applies them.

mod learner;
#[cfg(test)]
pub mod tests;

pub use learner::{Learner, PendingState, StepOutput, create_zeros_like};

use crate::backend::update::{AdamwParams, MuonParams, SgdParams, UpdateRule};
use crate::config::{OptimizerConfig, OptimizerKind, Resolved};
use crate::graph::{Graph, ParamRole};

/// What the schedule decides for one step.
#[derive(Clone, Copy)]
pub struct Rates {
    /// Fraction of the peak learning rates.
    pub scale: f64,
    /// The same for [`ParamRole::StemBias`].
    pub stem_scale: f64,
    /// Fraction of a full batch. A short last batch is noisier, and its step is that much smaller.
    pub batch_fraction: f64,
    /// The new weights' coefficient in the average; 0 before averaging begins.
    pub average: f64,
}

/// Returns a rule for each of `graph.params`, for the gradient of the loss summed over `image_count` images.
/// `step_index` counts the earlier steps.
pub fn build_update_rules(
    config: &OptimizerConfig<Resolved>,
    graph: &Graph,
    rates: Rates,
    image_count: usize,
    step_index: usize,
) -> Vec<UpdateRule> {
    let make_sgd = |learning_rate: f64, weight_decay: f64| {
        let (learning_rate, weight_decay) = (learning_rate as f32, weight_decay as f32);
        UpdateRule::Sgd(SgdParams {
            learning_rate,
            momentum: config.momentum as f32,
            weight_decay,
            nesterov: config.nesterov,
        })
    };
    // The decay is divided by the peak rate, so that tuning one leaves the other's effect unchanged.
    let make_summed_sgd = |peak_rate: f64, scale: f64, decay_per_image: f64| match peak_rate {
        0.0 => UpdateRule::Frozen,
        _ => make_sgd(peak_rate * scale, decay_per_image * image_count as f64 / peak_rate),
    };
    let (_, conv_rate) = config.get_conv_rate();
    let full_batch_size = image_count as f64 / rates.batch_fraction;
    // For the optimisers that have PyTorch's single rate.
    let get_scheduled_rate = |role: ParamRole| match role {
        ParamRole::StemBias => conv_rate * rates.stem_scale,
        ParamRole::Head => conv_rate * config.head_lr_ratio * rates.scale,
        _ => conv_rate * rates.scale,
    };
    let build_rule = |role: ParamRole| match (config.kind, role) {
        (_, ParamRole::Frozen) => UpdateRule::Frozen,
        (_, ParamRole::StemBias) if rates.stem_scale == 0.0 => UpdateRule::Frozen,
        (OptimizerKind::ClassicSgd, _) => {
            make_sgd(get_scheduled_rate(role) / full_batch_size, config.l2_penalty * full_batch_size)
        }
        (OptimizerKind::Adamw, _) => {
            let rate = get_scheduled_rate(role);
            let [first_correction, second_correction] =
                config.adamw_betas.map(|beta| 1.0 - beta.powf(step_index as f64 + 1.0));
            UpdateRule::Adamw(AdamwParams {
                gradient_scale: full_batch_size.recip() as f32,
                moment_rates: config.adamw_betas.map(|beta| (1.0 - beta) as f32),
                step_size: (rate * second_correction.sqrt() / first_correction) as f32,
                epsilon: (config.adamw_epsilon * second_correction.sqrt()) as f32,
                decay_rate: (rate * config.adamw_weight_decay) as f32,
            })
        }
        (OptimizerKind::Muon, ParamRole::ConvWeight) => UpdateRule::Muon(MuonParams {
            // Muon's step ignores the gradient's magnitude, so a short batch lowers the rate instead.
            learning_rate: (conv_rate * (rates.scale * rates.batch_fraction)) as f32,
            momentum: config.muon_momentum as f32,
            newton_schulz_steps: config.newton_schulz_steps,
        }),
        (_, ParamRole::ConvWeight) => make_summed_sgd(conv_rate, rates.scale, config.weight_decay),
        (_, ParamRole::StemBias) => make_summed_sgd(config.bias_lr, rates.stem_scale, config.weight_decay),
        (_, ParamRole::Bias) => make_summed_sgd(config.bias_lr, rates.scale, config.weight_decay),
        (_, ParamRole::Scale) => make_summed_sgd(config.bias_lr, rates.scale, 0.0),
        (_, ParamRole::Head) => make_summed_sgd(config.head_lr, rates.scale, config.weight_decay),
    };
    graph.params.iter().map(|param| build_rule(param.role)).collect()
}

/// Each class's size among `labels` to the power of `-exponent`, scaled so that the mean over `labels` is 1.
pub fn compute_class_weights(labels: &[usize], class_count: usize, exponent: f64) -> Vec<f32> {
    let mut counts = vec![0.0f64; class_count];
    labels.iter().for_each(|&label| counts[label] += 1.0);
    let weights: Vec<_> = counts.iter().map(|count| count.max(1.0).powf(-exponent)).collect();
    let total: f64 = weights.iter().zip(&counts).map(|(weight, count)| weight * count).sum();
    weights.into_iter().map(|weight| (weight * labels.len() as f64 / total) as f32).collect()
}
