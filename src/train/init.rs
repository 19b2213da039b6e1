//! `model.init`: what a run takes from the model that it fine-tunes.

use super::setup::Setup;
use crate::config::{Config, Mirror, RunPlan, Settings};
use crate::dataset::{Dataset, Signature};
use crate::monitor::Monitor;
use crate::pretrained::{find_default_weights, open_initial_model};
use crate::run::{ModelCard, ModelFile};
use anyhow::Result;

/// A set with at most this many training images, whose typical shorter side is at least this, gains from pretraining.
const MAX_SMALL_SET_IMAGES: usize = 10_000;
const MIN_PHOTOGRAPH_SIZE: u32 = 128;

/// Opens the model to fine-tune, if any, and takes its architecture. It also gives the input size, the preprocessing
/// and disabled mirroring, unless the user or a preset chose them.
pub fn apply_init_model(config: &mut Config, settings: &Settings, monitor: &dyn Monitor) -> Result<Option<ModelFile>> {
    if config.model.init.is_empty() {
        return Ok(None);
    }
    if !settings.is_user_set("model.init") && settings.is_user_set("model.architecture") {
        config.model.init = find_default_weights(&config.model.architecture).ok_or_else(|| {
            settings.create_error("model.architecture", "has no pretrained weights; choose resnet18 or resnet34")
        })?;
    }
    let init = open_initial_model(&config.model.init, monitor)?;
    let ModelCard { ref architecture, size, preprocessing, mirror, .. } = init.card;
    let requested = config.to_flat_map();
    config.set_architecture(architecture);
    let is_conflict =
        |(key, value): &(String, _)| settings.is_user_set(key) && !config.is_unused(key) && requested[key] != *value;
    if let Some((key, value)) = config.to_flat_map().into_iter().find(is_conflict) {
        return Err(settings
            .create_error(&key, &format!("conflicts with the model to fine-tune, which has {value}; leave it out")));
    }

    let data = &mut config.data;
    if !settings.is_chosen("data.size") {
        data.size = size;
    }
    if !settings.is_chosen("data.filter") {
        data.filter = preprocessing.filter;
    }
    if !settings.is_chosen("data.resize") {
        data.resize = preprocessing.resize;
    }
    if !settings.is_chosen("data.crop_fraction") {
        data.crop_fraction = preprocessing.crop_size as f64 / preprocessing.stored_size as f64;
    }
    if !mirror && !settings.is_user_set("augment.mirror") {
        config.augment.mirror = Mirror::Off;
    }
    config.validate().map_err(|(key, rule)| settings.create_error(key, &rule))?;
    // A preset names the layers of its own network.
    if !settings.is_user_set("train.freeze") && config.build_training_graph(1).is_err() {
        config.train.freeze.clear();
    }
    Ok(Some(init))
}

/// Whether the training `images` are few and large, so that pretrained weights help.
pub fn is_small_photograph_set(dataset: &Dataset, images: &[usize]) -> bool {
    let is_large = |signature: &&Signature| signature.get_shorter_side() >= MIN_PHOTOGRAPH_SIZE;
    images.len() <= MAX_SMALL_SET_IMAGES
        && 2 * dataset.collect_signatures(images).iter().filter(is_large).count() > images.len()
}

/// Suggests the `finetune` preset for a small set of large images that is trained from scratch.
pub fn suggest_fine_tuning(plan: &RunPlan, Setup { dataset, splits, .. }: &Setup, monitor: &dyn Monitor) {
    if plan.model.init.is_empty() && is_small_photograph_set(dataset, &splits.train) {
        monitor.log_note("on so few photographs, pretrained weights usually score higher: add --config finetune.");
    }
}
