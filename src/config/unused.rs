//! Settings that have no effect, given the others.

use super::{Config, Decay, ModelConfig, OptimizerKind, Settings, TUNED_WIDTHS, choose_widths};
use crate::models::{AIRBENCH, CUSTOM, LAYERS_KEY, MAX_SIZE};
use crate::monitor::Monitor;
use anyhow::Result;

/// The settings that describe one architecture only, each with that architecture.
const ARCHITECTURE_KEYS: [(&str, &str); 5] = [
    ("model.widths", AIRBENCH),
    ("model.depth", AIRBENCH),
    ("model.residual", AIRBENCH),
    ("model.whitening", AIRBENCH),
    (LAYERS_KEY, CUSTOM),
];

impl Config {
    /// Whether `model.architecture` makes `key` irrelevant.
    pub fn is_unused(&self, key: &str) -> bool {
        ARCHITECTURE_KEYS.iter().any(|&(known, reader)| known == key && reader != self.model.architecture)
    }

    /// Rejects a description of another architecture in `settings`, since the user would get a different network.
    /// What a preset changed gets its default, so that the stored `config.toml` passes this check.
    pub fn reset_unused(mut self, settings: &Settings) -> Result<Self> {
        let default = Self::default();
        let (values, default_values) = (self.to_flat_map(), default.to_flat_map());
        // A stored config.toml lists what "auto" resolved to, and may be repeated at another `data.size`.
        let is_automatic = |widths: Vec<usize>| (1..=MAX_SIZE).any(|size| choose_widths(TUNED_WIDTHS, size) == widths);
        let is_default = |key: &str| {
            values[key] == default_values[key]
                || key == "model.widths" && self.model.widths.given().is_some_and(is_automatic)
        };
        let is_rejected =
            |&(key, _): &(&str, &str)| self.is_unused(key) && settings.is_user_set(key) && !is_default(key);
        if let Some((key, reader)) = ARCHITECTURE_KEYS.into_iter().find(is_rejected) {
            let problem = format!(
                "has no effect on {}. Remove it, or set model.architecture = \"{reader}\"",
                self.model.architecture
            );
            return Err(settings.create_error(key, &problem));
        }
        // Only now is the network known, since `model.init` may bring it.
        self.build_training_graph(1).map_err(|(key, rule)| settings.create_error(key, &rule))?;
        if self.model.architecture != AIRBENCH {
            let ModelConfig { widths, depth, residual, whitening, .. } = default.model;
            self.model = ModelConfig { widths, depth, residual, whitening, ..self.model };
        }
        Ok(self)
    }

    /// Warns of each setting that the user chose, but that another setting disables.
    pub fn report_ineffective(&self, settings: &Settings, monitor: &dyn Monitor) {
        let values = self.to_flat_map();
        for key in values.keys().filter(|key| settings.is_deliberate(key)) {
            if let Some(cause) = self.find_disabling_key(key) {
                let problem = format!("has no effect, because {cause} = {}.", values[cause]);
                monitor.log_warning(&settings.describe_problem(key, &problem));
            }
        }
    }

    /// The setting whose value makes `key` irrelevant.
    fn find_disabling_key(&self, key: &str) -> Option<&'static str> {
        use OptimizerKind::{Adamw, ClassicSgd, Muon, Sgd};
        let Self { data, model, train, optimizer, schedule, augment, .. } = self;
        let require_kind = |kinds: &[OptimizerKind]| ("optimizer.kind", kinds.contains(&optimizer.kind));
        let (cause, is_effective) = match key {
            "optimizer.muon_lr" | "optimizer.muon_momentum" | "optimizer.newton_schulz_steps" => require_kind(&[Muon]),
            "optimizer.filter_lr" => require_kind(&[Sgd]),
            "optimizer.bias_lr" | "optimizer.head_lr" | "optimizer.weight_decay" => require_kind(&[Muon, Sgd]),
            "optimizer.lr" | "optimizer.l2_penalty" => require_kind(&[ClassicSgd]),
            "optimizer.head_lr_ratio" => require_kind(&[ClassicSgd, Adamw]),
            "optimizer.nesterov" if optimizer.momentum == 0.0 => ("optimizer.momentum", false),
            "optimizer.momentum" | "optimizer.nesterov" => require_kind(&[Muon, Sgd, ClassicSgd]),
            _ if key.starts_with("optimizer.adamw_") => require_kind(&[Adamw]),
            "optimizer.stem_bias_share" => ("model.architecture", model.architecture == AIRBENCH),
            "model.stem" => ("model.architecture", ["resnet18", "resnet34"].contains(&&*model.architecture)),
            "train.fit_head" => ("model.init", !model.init.is_empty()),
            "model.whitening" => ("model.init", model.init.is_empty()),
            "schedule.milestones" | "schedule.gamma" => ("schedule.decay", schedule.decay == Decay::Step),
            "schedule.floor" => ("schedule.decay", schedule.decay != Decay::Constant),
            "augment.padding" => ("augment.shift", augment.shift > 0),
            "train.norm_momentum" => ("train.freeze_statistics", !train.freeze_statistics),
            "train.hard_start" => ("train.hard_fraction", train.hard_fraction.given() != Some(1.0)),
            "train.tta_threshold" => ("data.validation", data.validation.given() != Some(0)),
            _ => return None,
        };
        (!is_effective).then_some(cause)
    }
}
