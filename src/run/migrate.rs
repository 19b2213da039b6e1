//! Every migration from an earlier stored format. Readers call it, so all other code sees only the current format.

use super::{Checkpoint, ModelCard, RunDirectory, SeedGroup, TrainedImages, compute_wilson_interval};
use crate::config::{Auto, Filter, Settings};
use crate::dataset::split::{SplitVersion, Splits, Splitter, fingerprint_shuffled_validation};
use crate::dataset::{Dataset, LoadOptions, Preprocessing, Source};
use crate::models::AIRBENCH;
use crate::monitor::{Monitor, NullMonitor};
use anyhow::{Context, Result};
use serde_json::{Value as Json, json};
use std::ops::RangeInclusive;
use std::path::Path;
use toml::{Table, Value};

const FORMAT_1_SETTINGS: &str = include_str!("format_1_settings.toml");
/// The keys that every `config.toml` of format 1 lists.
const FORMAT_1_KEYS: &str = "seed \
    data.source data.size data.validation data.split_seed data.fraction data.indices \
    model.widths model.depth model.residual model.activation model.whitening model.init \
    train.epochs train.batch_size train.scales train.label_smoothing train.norm_momentum train.gpu_precision \
    optimizer.kind optimizer.muon_lr optimizer.muon_momentum optimizer.newton_schulz_steps optimizer.filter_lr \
    optimizer.bias_lr optimizer.head_lr optimizer.momentum optimizer.weight_decay optimizer.stem_bias_share \
    schedule.decay schedule.warmup schedule.floor schedule.average \
    augment.shift augment.mirror augment.brightness augment.contrast augment.cutout";

/// The section, name and format 1 value of each setting that was added later.
fn list_added_settings() -> impl Iterator<Item = (String, String, Value)> {
    let sections: Table = FORMAT_1_SETTINGS.parse().expect("format_1_settings.toml is valid TOML");
    sections.into_iter().flat_map(|(section, values)| {
        let Value::Table(values) = values else { panic!("{section} in format_1_settings.toml is not in a section") };
        values.into_iter().map(move |(name, value)| (section.clone(), name, value))
    })
}

/// Whether `settings` resolve every key of format 1, as a run's `config.toml` does.
fn has_format_1_keys(settings: &Settings) -> bool {
    FORMAT_1_KEYS.split_whitespace().all(|key| settings.is_user_set(key))
}

/// If `settings` are a stored run's, gives each key that they omit its format 1 value instead of today's default.
pub fn upgrade_settings(settings: Settings) -> Result<Settings> {
    if !has_format_1_keys(&settings) {
        return Ok(settings);
    }
    settings.into_stored(list_added_settings().map(|(section, name, value)| (format!("{section}.{name}"), value)))
}

/// The first line of a `config.toml`. Format 1 had none.
pub(super) fn get_config_header(split_version: SplitVersion) -> &'static str {
    match split_version {
        SplitVersion::V1 => "# Stored format 2, with the splits of format 1.",
        SplitVersion::V2 => "# Stored format 2.",
    }
}

/// The splits that a run needs to repeat the settings file at `path`.
pub fn detect_split_version(path: &Path) -> Result<SplitVersion> {
    let text = crate::files::read_text(path)?;
    let has_header = |&version: &SplitVersion| text.lines().any(|line| line == get_config_header(version));
    if let Some(version) = [SplitVersion::V1, SplitVersion::V2].into_iter().find(has_header) {
        return Ok(version);
    }
    let settings = Settings::file(path)?;
    let mut added_keys = list_added_settings().map(|(section, name, _)| format!("{section}.{name}"));
    let has_later_key = added_keys.any(|key| key != "schedule.revisions" && settings.is_user_set(&key));
    Ok(if has_format_1_keys(&settings) && !has_later_key { SplitVersion::V1 } else { SplitVersion::V2 })
}

/// Upgrades the `content` of a model's header from `format`.
pub(super) fn upgrade_model_header(format: u32, card: &mut Json) -> Result<()> {
    if format == 1 {
        let architecture = card.get_mut("architecture").and_then(Json::as_object_mut);
        let architecture = architecture.context("the header does not describe the network")?;
        architecture.insert("name".into(), json!(AIRBENCH));
        architecture.insert("imagenet_stem".into(), json!(false));
        let data =
            card.get_mut("data").and_then(Json::as_object_mut).context("the header does not describe the data")?;
        data.insert("split_version".into(), json!(SplitVersion::V1));
        let size = card["size"].as_u64().context("the header has no input size")? as usize;
        card["preprocessing"] = json!(Preprocessing { filter: Filter::Bilinear, ..Preprocessing::new(size) });
        if let Some(calibration) = card.get_mut("calibration").and_then(Json::as_object_mut) {
            calibration.insert("tta_threshold".into(), json!(1.0));
        }
    }
    Ok(())
}

/// Upgrades the `content` of a checkpoint's header from `format`.
pub(super) fn upgrade_checkpoint_header(format: u32, header: &mut Json) -> Result<()> {
    if format != 1 {
        return Ok(());
    }
    let mut settings: Table = header["settings"].as_str().context("the header has no settings")?.parse()?;
    for (section, name, value) in list_added_settings() {
        let values = settings.entry(&section).or_insert(Table::new().into()).as_table_mut();
        values.with_context(|| format!("{section} in the header is not a table"))?.entry(name).or_insert(value);
    }
    header["settings"] = settings.to_string().into();
    upgrade_model_header(format, &mut header["card"])?;
    let init = settings.get("model").and_then(|model| model.get("init")?.as_str());
    let inherited_images = TrainedImages { is_incomplete: init != Some(""), ..TrainedImages::default() };
    header["card"]["data"]["trained_images"] = json!(inherited_images);
    Ok(())
}

/// Upgrades the content of `run`'s `summary.json`.
pub(super) fn upgrade_summary(run: &RunDirectory, summary: &mut Json) -> Result<()> {
    if summary["format"] != 1 {
        return Ok(());
    }
    let config = run.read_settings()?.to_config()?;
    let get_text = |key| summary[key].as_str().with_context(|| format!("it has no {key}"));
    let get_number = |key| summary[key].as_f64().with_context(|| format!("it has no {key}"));
    let (val_count, test_count) = (get_number("val_images")? as usize, get_number("test_images")? as usize);
    let val_fingerprint = fingerprint_shuffled_validation(
        get_text("data")?,
        get_text("data_fingerprint")?,
        val_count,
        config.data.split_seed,
    );
    summary["accuracy_tta_interval"] = json!(compute_wilson_interval(get_number("accuracy_tta")?, test_count));
    summary["val_fingerprint"] = json!((val_count > 0).then_some(val_fingerprint));
    if !config.data.indices.is_empty() {
        summary["train_fingerprint"] = json!(run.peek_checkpoint().map(|checkpoint| checkpoint.train_fingerprint));
    }
    summary["scored_split"] = "test".into();
    summary["may_include_training_images"] = json!(!config.model.init.is_empty());
    summary["imbalanced"] = false.into();
    Ok(())
}

/// A group of format 1 did not store its range of seeds, so it spans those that have started.
pub(super) fn infer_seed_range(group: &SeedGroup) -> Option<RangeInclusive<u64>> {
    let seeds = group.list_started_seeds();
    Some(*seeds.first()?..=*seeds.last()?)
}

/// Loads data as runs with `options.version` do. Format 1 fingerprinted resized pixels.
pub fn load_dataset(source: &Source, options: &LoadOptions, monitor: &dyn Monitor) -> Result<Dataset> {
    let mut dataset = source.load(options, monitor)?;
    if options.version == SplitVersion::V1 && options.labels.is_none() {
        dataset.fingerprint = dataset.fingerprint_pixels();
    }
    Ok(dataset)
}

/// Loads data to score a model on. Only the model's own data follows the rules of its format.
pub fn load_dataset_for_model(
    source: &Source,
    labels: Option<&Path>,
    card: &ModelCard,
    monitor: &dyn Monitor,
) -> Result<Dataset> {
    let stored_options = LoadOptions { labels, ..card.get_load_options() };
    let is_own_data = |dataset: &Dataset| dataset.fingerprint == card.data.fingerprint;
    let has_own_rules = stored_options.version == SplitVersion::V2
        || source.built_in_name().is_some()
        || card.data.source.is_none()
            && load_dataset(source, &stored_options, &NullMonitor).is_ok_and(|dataset| is_own_data(&dataset));
    let mut dataset = if has_own_rules {
        load_dataset(source, &stored_options, monitor)?
    } else {
        let mut dataset = source.load(&LoadOptions { version: SplitVersion::V2, ..stored_options }, monitor)?;
        dataset.fingerprint = dataset.fingerprint_pixels();
        dataset
    };
    dataset.adopt_class_names(&card.classes, monitor)?;
    Ok(dataset)
}

/// The splits of a format 1 `checkpoint` that trains on copies of held-out images. `splits` still hold all copies.
///
/// Version 0.1 kept every copy, and version 0.2 all but identical ones.
pub fn recover_leaky_splits(dataset: &Dataset, splits: &Splits, checkpoint: &Checkpoint) -> Option<Splits> {
    if checkpoint.model.card.data.split_version != SplitVersion::V1 || dataset.is_published {
        return None;
    }
    let [mut without_identical, mut without_leaks] = [splits.clone(), splits.clone()];
    without_identical.drop_identical_images(dataset, &NullMonitor);
    without_leaks.drop_leaks(dataset, &NullMonitor);
    let candidates = [without_identical, splits.clone()].into_iter();
    candidates
        .filter(|splits| splits.train != without_leaks.train)
        .find(|splits| splits.fingerprint_training(dataset) == checkpoint.train_fingerprint)
}

/// What the model at `model_path` was trained on. Format 1 did not record that, so its splits are computed again:
/// from `dataset` if that is its data, or else from the source that it names, if that is present and has only grown.
pub(super) fn recover_trained_images(card: &ModelCard, model_path: &Path, dataset: &Dataset) -> TrainedImages {
    if let Some(trained_images) = &card.data.trained_images {
        return trained_images.clone();
    }
    let run = RunDirectory::for_model(model_path);
    let config = run.read_settings().and_then(|settings| settings.to_config()).ok();
    let collect_ids = |dataset: &Dataset| {
        let splitter = Splitter { dataset, version: SplitVersion::V1, seed: card.data.split_seed, is_seen: &[] };
        let subset = config.as_ref().and_then(|config| splitter.split(&config.data).ok());
        let mut splits = subset.or_else(|| splitter.hold_out(Auto::of(card.data.validation)).ok())?;
        let keeps_identical = run.read_summary().is_ok_and(|summary| summary.train_images == splits.train.len());
        if !keeps_identical && !dataset.is_published {
            splits.drop_identical_images(dataset, &NullMonitor);
        }
        Some(dataset.collect_ids(&splits.train))
    };
    let load_original = || {
        let name = config.as_ref().map(|config| &config.data.source).or(card.data.source.as_ref())?;
        let source = Some(Source::parse(name)).filter(Source::is_present)?;
        let original = load_dataset(&source, &card.get_load_options(), &NullMonitor).ok()?;
        if original.fingerprint == card.data.fingerprint {
            return Some(original);
        }
        // If files were only added, their times tell which. The fingerprint verifies the result.
        let get_time = |path: &Path| path.metadata().and_then(|metadata| metadata.modified()).ok();
        let model_time = get_time(&run.find_model_path().ok()?);
        let earlier = original.remove_files(|file| get_time(file) > model_time);
        (earlier.fingerprint_pixels() == card.data.fingerprint).then_some(earlier)
    };
    let is_own_data = dataset.fingerprint_pixels() == card.data.fingerprint;
    let ids = if is_own_data { collect_ids(dataset) } else { load_original().as_ref().and_then(collect_ids) };
    // Without its published data set, a model is taken to be unrelated to the user's images.
    let is_unknown = ids.is_none() && card.data.source.is_none();
    let has_ancestor = config.is_some_and(|config| !config.model.init.is_empty());
    TrainedImages { ids: ids.unwrap_or_default(), is_incomplete: is_unknown || has_ancestor }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use std::collections::BTreeSet;

    #[test]
    fn every_setting_has_a_format_1_value() {
        let added = list_added_settings().map(|(section, name, _)| format!("{section}.{name}"));
        let covered: BTreeSet<_> = FORMAT_1_KEYS.split_whitespace().map(String::from).chain(added).collect();
        let missing: Vec<_> =
            Config::default().to_flat_map().into_keys().filter(|key| !covered.contains(key)).collect();
        assert!(missing.is_empty(), "add {missing:?} to format_1_settings.toml");
    }

    #[test]
    fn only_stored_settings_take_format_1_values() {
        let stored = upgrade_settings(Settings::file("tests/fixtures/format-1/config.toml").unwrap()).unwrap();
        let partial = upgrade_settings(Settings::default().set("seed", "1").unwrap()).unwrap();
        assert!(stored.is_user_set("schedule.revisions") && !partial.is_user_set("schedule.revisions"));
    }
}
