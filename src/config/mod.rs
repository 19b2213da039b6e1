//! Typed, validated settings. `configs/default.toml` explains each one.
//!
//! They flow one way: [`Settings`] (layered TOML values), then [`Config`] (typed, with `"auto"`), then [`RunPlan`].

mod auto;
mod constants;
mod keys;
mod layers;
mod plan;
mod presets;
mod stage;
mod unused;
mod validate;

pub use crate::graph::{Activation, NORM_EPSILON};
pub use crate::models::{Architecture, TUNED_SIZE, TUNED_WIDTHS, choose_widths};
pub use auto::Auto;
pub use constants::*;
pub use layers::Settings;
#[cfg(test)]
pub use plan::create_plan;
pub use plan::{DataProfile, RunPlan, balance_batch_size, choose_batch_size};
pub use presets::{PRESETS, format_preset};
pub use stage::{Requested, Resolved, Stage};

use crate::graph::Graph;
use crate::models::{AIRBENCH, Layer, Violation};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// `resnet18` and `resnet34` take larger images than this through ImageNet's stem.
const MAX_CIFAR_STEM_SIZE: usize = 64;

/// The settings that may name files, as [`Config::paths_mut`] orders them.
pub const PATH_KEYS: [&str; 4] = ["data.source", "data.labels", "data.indices", "model.init"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "", deny_unknown_fields)]
pub struct Config<S: Stage = Requested> {
    pub seed: u64,
    pub data: DataConfig<S>,
    pub model: ModelConfig<S>,
    pub train: TrainConfig<S>,
    pub optimizer: OptimizerConfig<S>,
    pub schedule: ScheduleConfig,
    pub augment: AugmentConfig,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "", deny_unknown_fields)]
pub struct DataConfig<S: Stage = Requested> {
    pub source: String,
    pub labels: String,
    pub size: usize,
    pub resize: ResizeMode,
    pub filter: Filter,
    pub crop_fraction: f64,
    pub stored_size: usize,
    pub validation: S::Value<usize>,
    pub split_seed: u64,
    pub fraction: f64,
    pub indices: String,
}

impl DataConfig {
    pub fn get_labels_path(&self) -> Option<&std::path::Path> {
        Some(&self.labels).filter(|path| !path.is_empty()).map(AsRef::as_ref)
    }
}

/// How an image of any aspect ratio becomes a square.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ResizeMode {
    Squash,
    /// Resizes the shorter side, and crops the centre.
    Crop,
}

/// The resampling filter, with Pillow's kernels and anti-aliasing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "", deny_unknown_fields)]
pub struct ModelConfig<S: Stage = Requested> {
    pub architecture: String,
    pub widths: S::Value<Vec<usize>>,
    pub depth: usize,
    pub residual: bool,
    pub activation: S::Value<Activation>,
    pub stem: S::Value<Stem>,
    pub whitening: bool,
    pub init: String,
    pub layers: Vec<Layer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "", deny_unknown_fields)]
pub struct TrainConfig<S: Stage = Requested> {
    pub epochs: S::Value<f64>,
    pub batch_size: S::Value<usize>,
    pub scales: Vec<f64>,
    pub hard_fraction: S::Value<f64>,
    pub hard_start: f64,
    pub label_smoothing: f64,
    pub class_balance: f64,
    pub norm_momentum: f64,
    pub fit_head: bool,
    pub freeze: String,
    pub freeze_statistics: bool,
    pub gpu_precision: Precision,
    pub tta_threshold: f64,
    pub save_every: usize,
}

/// The first layers of `resnet18` and `resnet34`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stem {
    Cifar,
    Imagenet,
}

impl Stem {
    fn of(architecture: &Architecture) -> Self {
        if architecture.imagenet_stem { Self::Imagenet } else { Self::Cifar }
    }
}

/// The operand type of a GPU's GEMMs. They always accumulate in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    F16,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(bound = "", deny_unknown_fields)]
pub struct OptimizerConfig<S: Stage = Requested> {
    pub kind: OptimizerKind,
    pub muon_lr: S::Value<f64>,
    pub muon_momentum: f64,
    pub newton_schulz_steps: usize,
    pub filter_lr: f64,
    pub bias_lr: S::Value<f64>,
    pub head_lr: S::Value<f64>,
    pub momentum: f64,
    pub weight_decay: f64,
    pub stem_bias_share: f64,
    pub nesterov: bool,
    pub lr: f64,
    pub l2_penalty: f64,
    pub adamw_lr: f64,
    pub adamw_betas: [f64; 2],
    pub adamw_epsilon: f64,
    pub adamw_weight_decay: f64,
    pub head_lr_ratio: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OptimizerKind {
    Muon,
    Sgd,
    ClassicSgd,
    Adamw,
}

impl OptimizerKind {
    /// The key in `[optimizer]` that sets the peak learning rate of the convolution weights.
    pub fn get_conv_rate_key(self) -> &'static str {
        match self {
            Self::Muon => "muon_lr",
            Self::Sgd => "filter_lr",
            Self::ClassicSgd => "lr",
            Self::Adamw => "adamw_lr",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScheduleConfig {
    pub decay: Decay,
    pub milestones: Vec<f64>,
    pub gamma: f64,
    pub warmup: f64,
    pub floor: f64,
    pub average: f64,
    /// Checkpoints of version 0.1 do not list it.
    #[serde(default)]
    pub revisions: Vec<[f64; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    Linear,
    Cosine,
    Constant,
    Step,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AugmentConfig {
    pub shift: usize,
    pub padding: Padding,
    pub crop_area: f64,
    pub mirror: Mirror,
    pub brightness: f64,
    pub contrast: f64,
    pub cutout: usize,
    pub mixup: f64,
    pub cutmix: f64,
}

impl AugmentConfig {
    pub fn mixes_images(&self) -> bool {
        self.mixup > 0.0 || self.cutmix > 0.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mirror {
    Alternate,
    Random,
    Off,
}

/// What a shift exposes beyond the image's edge.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Padding {
    Reflect,
    Zero,
}

impl Default for Config {
    fn default() -> Self {
        Settings::default().to_config().expect("the default preset is valid")
    }
}

impl Config {
    pub fn set_architecture(&mut self, architecture: &Architecture) {
        let Architecture { name, widths, depth, residual, activation, layers, .. } = architecture.clone();
        let (widths, activation) = (Auto::of(widths), Auto::of(activation));
        self.model =
            ModelConfig { architecture: name, widths, depth, residual, activation, layers, ..self.model.clone() };
        self.model.stem = Auto::of(Stem::of(architecture));
    }
}

impl<S: Stage> Config<S> {
    pub fn architecture(&self) -> Architecture {
        let ModelConfig { architecture: ref name, ref widths, depth, residual, ref activation, .. } = self.model;
        let widths = S::get_value(widths).unwrap_or_else(|| choose_widths(TUNED_WIDTHS, self.data.size));
        let activation =
            S::get_value(activation).unwrap_or(if name == AIRBENCH { Activation::Silu } else { Activation::Relu });
        let stem = S::get_value(&self.model.stem);
        let imagenet_stem =
            name != AIRBENCH && stem.map_or(self.data.size > MAX_CIFAR_STEM_SIZE, |stem| stem == Stem::Imagenet);
        Architecture {
            name: name.clone(),
            widths,
            depth,
            residual,
            activation,
            imagenet_stem,
            layers: self.model.layers.clone(),
        }
    }

    /// The network with `train.freeze` and `train.freeze_statistics` applied. The architecture must be valid.
    pub fn build_training_graph(&self, class_count: usize) -> Result<Graph, Violation> {
        let mut graph = self.architecture().build_graph(class_count);
        if !graph.freeze_through(&self.train.freeze) {
            let (name, layers) = (&self.model.architecture, graph.list_freezable_layers().join(", "));
            return Err(("train.freeze", format!("names no layer of {name}. Set it to \"\", or to one of {layers}")));
        }
        if self.train.freeze_statistics {
            graph.freeze_statistics();
        }
        Ok(graph)
    }

    pub fn paths_mut(&mut self) -> [&mut String; PATH_KEYS.len()] {
        [&mut self.data.source, &mut self.data.labels, &mut self.data.indices, &mut self.model.init]
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("settings come from TOML")
    }

    /// Every setting by its dotted key.
    pub fn to_flat_map(&self) -> BTreeMap<String, toml::Value> {
        keys::flatten_table(toml::Table::try_from(self).expect("settings come from TOML"))
    }
}
