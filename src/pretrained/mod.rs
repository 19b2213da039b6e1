//! Opens what `model.init` names: one of cifar's models, a timm or torchvision ResNet, or a Hugging Face repository.

mod hub;
mod state_dict;

pub use hub::{PREFIX as HUB_PREFIX, find_default_weights};

use crate::config::Settings;
use crate::monitor::Monitor;
use crate::run::{ModelFile, is_foreign_tensor_file};
use anyhow::{Context, Result};
use state_dict::TimmPreprocessing;
use std::path::Path;

/// The preset that is tuned for ImageNet weights.
const PRESET: &str = "finetune";

/// Whether `init` names weights that cifar did not train.
pub fn is_pretrained(init: &str) -> bool {
    init.starts_with(HUB_PREFIX) || is_foreign_tensor_file(init.as_ref())
}

/// With pretrained weights, what `settings` leave open comes from the `finetune` preset instead of `default`, whose
/// optimiser would destroy them.
pub fn apply_default_recipe(settings: Settings) -> Result<Settings> {
    if is_pretrained(settings.get_text("model.init")) { settings.with_base_preset(PRESET) } else { Ok(settings) }
}

pub fn open_initial_model(init: &str, monitor: &dyn Monitor) -> Result<ModelFile> {
    let (path, preprocessing) = match init.strip_prefix(HUB_PREFIX) {
        Some(name) => hub::fetch_model(name, monitor)?,
        None if is_pretrained(init) => (init.into(), read_timm_config(&Path::new(init).with_file_name(hub::CONFIG))?),
        None => return ModelFile::open(init.as_ref()),
    };
    let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    state_dict::import_resnet(&bytes, preprocessing).with_context(|| format!("cannot fine-tune {}", path.display()))
}

/// torchvision's preprocessing, unless the file at `path` exists and is timm's `config.json`.
fn read_timm_config(path: &Path) -> Result<TimmPreprocessing> {
    if !path.exists() {
        return Ok(TimmPreprocessing::TORCHVISION);
    }
    TimmPreprocessing::parse(&crate::files::read_text(path)?).with_context(|| format!("cannot use {}", path.display()))
}
