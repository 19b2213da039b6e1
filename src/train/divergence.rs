//! Explains a run whose loss or weights are no longer finite.

use crate::config::{Config, DataProfile, OptimizerConfig, Resolved};
use crate::run::RunDirectory;
use anyhow::anyhow;

/// Names the setting with the highest ratio to its default.
pub fn create_divergence_error(
    run: &RunDirectory,
    optimizer: &OptimizerConfig<Resolved>,
    step: usize,
) -> anyhow::Error {
    let list_rates = |optimizer: &OptimizerConfig<Resolved>| {
        [
            ("bias_lr", optimizer.bias_lr),
            ("head_lr", optimizer.head_lr),
            ("weight_decay", optimizer.weight_decay),
            optimizer.get_conv_rate(),
        ]
    };
    let default = OptimizerConfig { kind: optimizer.kind, ..Config::default().resolve(DataProfile::TUNED).optimizer };
    let pairs = list_rates(optimizer).into_iter().zip(list_rates(&default));
    let ratios = pairs.map(|((key, value), (_, default_value))| (key, value, value / default_value));
    let remedy = match ratios.filter(|&(_, _, ratio)| ratio > 1.0).max_by(|a, b| a.2.total_cmp(&b.2)) {
        Some((key, value, _)) => format!("The likely cause is optimizer.{key} = {value:?}; lower it and start a new run"),
        None => "No rate is above its default; start a new run with lower ones or, on a GPU, with train.gpu_precision = \"f32\"".into(),
    };
    anyhow!(
        "training diverged at step {step}: the loss or the weights are not finite. {remedy}. The last good checkpoint is kept in {}",
        run.path.display()
    )
}
