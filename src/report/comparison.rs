//! Groups runs that differ only by seed, and tests the differences between groups against noise.

use crate::config::Config;
use crate::run::Summary;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Serialize)]
pub struct MeanStd {
    pub mean: f64,
    /// The sample standard deviation, which one run does not have.
    pub std: Option<f64>,
}

#[derive(Serialize)]
pub struct Group {
    /// Only those that differ between groups.
    pub settings: BTreeMap<String, toml::Value>,
    #[serde(rename = "runs")]
    pub run_count: usize,
    pub seeds: Vec<u64>,
    pub repeated_seeds: Vec<u64>,
    /// The seeds whose models learned nothing. They count in every mean.
    pub failed_seeds: Vec<u64>,
    /// The mean.
    pub train_seconds: f64,
    pub val_accuracy: Option<MeanStd>,
    pub val_accuracy_tta: Option<MeanStd>,
    /// `None` without a test split, as is `accuracy_tta`.
    pub accuracy: Option<MeanStd>,
    pub accuracy_tta: Option<MeanStd>,
    /// The number, from 1, of the best group with the same validation images, if that is another group.
    pub compared_with: Option<usize>,
    /// The gap in `val_accuracy_tta` to that group.
    pub behind_best: Option<f64>,
    /// Whether the gap is under two standard errors.
    pub within_noise: Option<bool>,
    data_fingerprint: String,
    val_fingerprint: Option<String>,
    val_images: usize,
}

impl MeanStd {
    fn from_values(values: &[f64]) -> Option<Self> {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let std = (count > 1.0)
            .then(|| (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt());
        (count > 0.0).then_some(Self { mean, std })
    }
}

impl Group {
    fn new(settings: BTreeMap<String, toml::Value>, mut runs: Vec<Summary>) -> Self {
        runs.sort_by_key(|run| run.seed);
        let compute_mean_std = |field: fn(&Summary) -> Option<f64>| {
            MeanStd::from_values(&runs.iter().filter_map(field).collect::<Vec<_>>())
        };
        let seeds: Vec<_> = runs.iter().map(|run| run.seed).collect();
        Self {
            settings,
            run_count: runs.len(),
            repeated_seeds: seeds.chunk_by(u64::eq).filter(|same| same.len() > 1).map(|same| same[0]).collect(),
            failed_seeds: runs.iter().filter(|run| run.failure.is_some()).map(|run| run.seed).collect(),
            seeds,
            train_seconds: compute_mean_std(|run| Some(run.train_seconds)).map_or(0.0, |time| time.mean),
            val_accuracy: compute_mean_std(|run| run.val_accuracy),
            val_accuracy_tta: compute_mean_std(|run| run.val_accuracy_tta),
            accuracy: compute_mean_std(|run| (run.test_images > 0).then_some(run.accuracy)),
            accuracy_tta: compute_mean_std(|run| (run.test_images > 0).then_some(run.accuracy_tta)),
            compared_with: None,
            behind_best: None,
            within_noise: None,
            data_fingerprint: runs[0].data_fingerprint.clone(),
            val_fingerprint: runs[0].val_fingerprint.clone(),
            val_images: runs[0].val_images,
        }
    }

    /// The mean validation accuracy with TTA, and its variance. A few seeds can agree by chance, so a run's variance
    /// is at least the binomial one of its validation images, with Agresti and Coull's correction.
    fn estimate_accuracy(&self) -> Option<(f64, f64)> {
        let MeanStd { mean, std } = self.val_accuracy_tta?;
        let image_count = self.val_images as f64;
        let smoothed_mean = (mean * image_count + 2.0) / (image_count + 4.0);
        let run_variance = std.unwrap_or(0.0).powi(2).max(smoothed_mean * (1.0 - smoothed_mean) / (image_count + 4.0));
        Some((mean, run_variance / BTreeSet::from_iter(&self.seeds).len() as f64))
    }
}

/// Each setting but the seed, with paths replaced by fingerprints of their content where those are known.
fn identify_settings(config: &Config, summary: &Summary) -> BTreeMap<String, String> {
    let identify = |(key, value): (String, toml::Value)| {
        let fingerprint = match key.as_str() {
            // The synthetic images, and so their fingerprint, follow `data.size`.
            "data.source" if summary.data != crate::dataset::SYNTHETIC_NAME => Some(summary.data_fingerprint.clone()),
            "data.indices" if !config.data.indices.is_empty() => summary.train_fingerprint.clone(),
            "model.init" => summary.init_fingerprint.clone(),
            _ => None,
        };
        (key, fingerprint.unwrap_or_else(|| value.to_string()))
    };
    config.to_flat_map().into_iter().filter(|(key, _)| key != "seed").map(identify).collect()
}

/// Highest validation accuracy first.
pub fn compare(runs: Vec<(Config, Summary)>) -> Vec<Group> {
    let mut grouped_runs = BTreeMap::new();
    for (config, summary) in runs {
        let key = (identify_settings(&config, &summary), summary.val_fingerprint.clone());
        grouped_runs.entry(key).or_insert((config.to_flat_map(), Vec::new())).1.push(summary);
    }
    let identities: Vec<_> = grouped_runs.keys().map(|(identity, _)| identity).collect();
    let differing_keys: BTreeSet<_> = (identities.iter().flat_map(|identity| identity.keys()))
        .filter(|&key| identities.iter().any(|identity| identity.get(key) != identities[0].get(key)))
        .cloned()
        .collect();
    let create_group = |(mut settings, runs): (BTreeMap<_, _>, Vec<_>)| {
        settings.retain(|key, _| differing_keys.contains(key));
        Group::new(settings, runs)
    };
    let mut groups: Vec<_> = grouped_runs.into_values().map(create_group).collect();
    let get_score = |group: &Group| group.val_accuracy_tta.map_or(f64::NEG_INFINITY, |mean_std| mean_std.mean);
    groups.sort_by(|a, b| get_score(b).total_cmp(&get_score(a)));

    let mut best_by_images = BTreeMap::new();
    for (number, group) in (1..).zip(&mut groups) {
        let Some((mean, variance)) = group.estimate_accuracy() else { continue };
        let &mut (best_number, best_mean, best_variance) =
            best_by_images.entry(group.val_fingerprint.clone()).or_insert((number, mean, variance));
        if best_number != number {
            group.compared_with = Some(best_number);
            group.behind_best = Some(best_mean - mean);
            group.within_noise = Some(best_mean - mean < 2.0 * (best_variance + variance).sqrt());
        }
    }
    groups
}
