//! Resolves a [`Config`] into a [`RunPlan`], which has no `"auto"` left, from the size of the data.

use super::*;

/// The settings that a run uses and stores.
pub type RunPlan = Config<Resolved>;

/// The tuned recipe, which the rules below reproduce for CIFAR-10 and scale for other data sets.
const TUNED_EPOCHS: f64 = 11.0;
const TUNED_HARD_FRACTION: f64 = 0.6;
const TUNED_HARD_SAMPLING_EPOCHS: f64 = 10.5;
const TUNED_BATCH_SIZE: usize = 1000;
const TUNED_MUON_LR: f64 = 0.19;
const TUNED_BIAS_LR: f64 = 0.053;
const TUNED_HEAD_LR: f64 = 0.67;
/// Rates on the mean loss at `TUNED_BATCH_SIZE` for the other networks, whose heads do not divide the logits.
/// The head's is divided by its feature count, to which its curvature is proportional.
const MEAN_LOSS_BIAS_LR: f64 = 0.4;
const MEAN_LOSS_HEAD_LR: f64 = 8.0;

const MIN_BATCH_SIZE: usize = 32;
const MIN_STEPS_PER_EPOCH: usize = 16;
/// Hard-example sampling is automatic only from this many training images.
const MIN_HARD_SAMPLING_IMAGES: usize = 40_000;
const MAX_EPOCHS: f64 = 50.0;
const SYNTHETIC_EPOCHS: f64 = 3.0;

/// The properties of the split data that `"auto"` settings depend on.
#[derive(Clone, Copy)]
pub struct DataProfile {
    pub train_count: usize,
    /// The value of `data.validation` that reproduces the splits.
    pub validation_count: usize,
    /// Whether the source is `shapes`.
    pub is_synthetic: bool,
    /// Whether the labels are CIFAR-10's own. Hard-example sampling would concentrate on wrong labels.
    pub has_clean_labels: bool,
}

impl DataProfile {
    /// CIFAR-10 with the default splits.
    pub const TUNED: Self =
        Self { train_count: 49_000, validation_count: 1000, is_synthetic: false, has_clean_labels: true };

    fn choose_hard_fraction(self) -> f64 {
        if self.has_clean_labels && self.train_count >= MIN_HARD_SAMPLING_IMAGES { TUNED_HARD_FRACTION } else { 1.0 }
    }

    fn choose_epochs(self, hard_fraction: f64) -> f64 {
        if self.is_synthetic {
            return SYNTHETIC_EPOCHS;
        }
        // Small data sets get more epochs, though fewer images in total.
        let scale = (Self::TUNED.train_count as f64 / self.train_count as f64).sqrt();
        let epochs = if hard_fraction < 1.0 { TUNED_HARD_SAMPLING_EPOCHS } else { TUNED_EPOCHS };
        ((epochs * scale * 2.0).round() / 2.0).clamp(epochs, MAX_EPOCHS)
    }
}

impl Config {
    /// Replaces each `"auto"`, and never a given value.
    pub fn resolve(&self, profile: DataProfile) -> RunPlan {
        let Self { seed, data, model, train, optimizer, schedule, augment } = self.clone();
        let architecture = self.architecture();
        let batch_size = train.batch_size.given().unwrap_or_else(|| choose_batch_size(profile.train_count, data.size));
        // The logits of a mixed image do not show how hard the image is.
        let auto_hard_fraction = if augment.mixes_images() { 1.0 } else { profile.choose_hard_fraction() };
        let hard_fraction = train.hard_fraction.given().unwrap_or(auto_hard_fraction);
        RunPlan {
            seed,
            data: DataConfig {
                source: data.source,
                labels: data.labels,
                size: data.size,
                resize: data.resize,
                filter: data.filter,
                crop_fraction: data.crop_fraction,
                stored_size: data.stored_size,
                validation: profile.validation_count,
                split_seed: data.split_seed,
                fraction: data.fraction,
                indices: data.indices,
            },
            train: TrainConfig {
                epochs: train.epochs.given().unwrap_or_else(|| profile.choose_epochs(hard_fraction)),
                batch_size,
                scales: train.scales,
                hard_fraction,
                hard_start: train.hard_start,
                label_smoothing: train.label_smoothing,
                class_balance: train.class_balance,
                norm_momentum: train.norm_momentum,
                fit_head: train.fit_head,
                freeze: train.freeze,
                freeze_statistics: train.freeze_statistics,
                gpu_precision: train.gpu_precision,
                tta_threshold: train.tta_threshold,
                save_every: train.save_every,
            },
            optimizer: optimizer.resolve(&architecture, batch_size.min(profile.train_count)),
            model: ModelConfig {
                architecture: model.architecture,
                stem: Stem::of(&architecture),
                widths: architecture.widths,
                depth: model.depth,
                residual: model.residual,
                activation: architecture.activation,
                whitening: model.whitening,
                init: model.init,
                layers: model.layers,
            },
            schedule,
            augment,
        }
    }
}

impl OptimizerConfig {
    fn resolve(self, architecture: &Architecture, batch_size: usize) -> OptimizerConfig<Resolved> {
        // Smaller batches have noisier gradients, and get lower rates.
        let rate_scale = (batch_size as f64 / TUNED_BATCH_SIZE as f64).sqrt();
        let [bias_lr, head_lr] = if architecture.name == AIRBENCH {
            [TUNED_BIAS_LR, TUNED_HEAD_LR]
        } else {
            let graph = architecture.build_graph(1);
            let feature_count = graph.param(graph.head.weight).shape[0] as f64;
            [MEAN_LOSS_BIAS_LR, MEAN_LOSS_HEAD_LR / feature_count]
                .map(|rate| (rate * rate_scale / batch_size as f64 * 1e8).ceil() / 1e8)
        };
        OptimizerConfig {
            kind: self.kind,
            muon_lr: self.muon_lr.given().unwrap_or((TUNED_MUON_LR * rate_scale * 1000.0).round() / 1000.0),
            muon_momentum: self.muon_momentum,
            newton_schulz_steps: self.newton_schulz_steps,
            filter_lr: self.filter_lr,
            bias_lr: self.bias_lr.given().unwrap_or(bias_lr),
            head_lr: self.head_lr.given().unwrap_or(head_lr),
            momentum: self.momentum,
            weight_decay: self.weight_decay,
            stem_bias_share: self.stem_bias_share,
            nesterov: self.nesterov,
            lr: self.lr,
            l2_penalty: self.l2_penalty,
            adamw_lr: self.adamw_lr,
            adamw_betas: self.adamw_betas,
            adamw_epsilon: self.adamw_epsilon,
            adamw_weight_decay: self.adamw_weight_decay,
            head_lr_ratio: self.head_lr_ratio,
        }
    }
}

impl OptimizerConfig<Resolved> {
    /// The key in `[optimizer]` that sets the peak learning rate of the convolution weights, and its value.
    pub fn get_conv_rate(&self) -> (&'static str, f64) {
        let rate = match self.kind {
            OptimizerKind::Muon => self.muon_lr,
            OptimizerKind::Sgd => self.filter_lr,
            OptimizerKind::ClassicSgd => self.lr,
            OptimizerKind::Adamw => self.adamw_lr,
        };
        (self.kind.get_conv_rate_key(), rate)
    }
}

impl RunPlan {
    /// The size of a full batch, when there are `image_count` training images.
    pub fn get_batch_size(&self, image_count: usize) -> usize {
        self.train.batch_size.min(image_count)
    }

    /// Includes a short last batch.
    pub fn count_steps_per_epoch(&self, image_count: usize) -> usize {
        image_count.div_ceil(self.train.batch_size)
    }

    /// The input's spatial size at `scale` times `data.size`, and at least the network's minimum.
    pub fn scale_spatial_size(&self, scale: f64) -> usize {
        let size = (self.data.size as f64 * scale).round() as usize;
        // The full size is validated, and finding the minimum builds the graph.
        if size == self.data.size { size } else { size.max(self.architecture().compute_min_size()) }
    }
}

/// The automatic `train.batch_size`.
pub fn choose_batch_size(image_count: usize, spatial_size: usize) -> usize {
    // Larger images get smaller batches, so that memory use stays constant.
    let max_batch_size =
        (TUNED_BATCH_SIZE * TUNED_SIZE.pow(2) / spatial_size.pow(2)).clamp(MIN_BATCH_SIZE, TUNED_BATCH_SIZE);
    balance_batch_size((image_count / MIN_STEPS_PER_EPOCH).clamp(MIN_BATCH_SIZE, max_batch_size), image_count)
}

/// The smallest batch size that gives as many steps per epoch as `batch_size` does.
pub fn balance_batch_size(batch_size: usize, image_count: usize) -> usize {
    image_count.div_ceil(image_count.div_ceil(batch_size))
}

/// The default preset with `changes`, as keys and values, resolved for CIFAR-10.
#[cfg(test)]
pub fn create_plan(changes: &[(&str, &str)]) -> RunPlan {
    let settings = changes.iter().fold(Settings::default(), |settings, (key, value)| settings.set(key, value).unwrap());
    settings.to_config().unwrap().resolve(DataProfile::TUNED)
}
