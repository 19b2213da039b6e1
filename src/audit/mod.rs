//! Finds what is wrong with a data set: likely wrong labels, ranked by out-of-fold predictions, and duplicates.

mod findings;
mod folds;

pub use findings::{Finding, Issue};

use crate::config::{Auto, Config, Settings, choose_batch_size};
use crate::dataset::split::Split;
use crate::dataset::{Dataset, LoadOptions, Preprocessing, Source};
use crate::device::{BackendChoice, create_classifier};
use crate::error::usage;
use crate::infer::{Logits, fit_temperature};
use crate::monitor::{Monitor, NullMonitor, ProgressUnit, format_count};
use crate::run::{ModelFile, lineage};
use crate::train::{LogisticRegression, SubsetTrainer, apply_init_model, is_small_photograph_set};
use anyhow::{Result, ensure};
use folds::Folds;
use ndarray::{Array2, Axis};

/// Each fold costs a training from scratch, but only a logistic regression on features.
const TRAINING_FOLD_COUNT: usize = 3;
const PROBE_FOLD_COUNT: usize = 10;
/// A fold of `REFERENCE_IMAGE_COUNT` training images gets `MIN_EPOCHS`, and a smaller one more.
const REFERENCE_IMAGE_COUNT: f64 = 30_000.0;
const MIN_EPOCHS: f64 = 5.0;
const MAX_EPOCHS: f64 = 30.0;
const MAX_BATCH_SIZE: usize = 400;

pub struct Request<'a> {
    pub settings: &'a Settings,
    /// Whether `settings` are a default, whose epochs and batch size the audit adapts to the data.
    pub has_default_recipe: bool,
    /// What replaces `settings` for a small set of photographs, if its weights can be had.
    pub pretrained_settings: Option<&'a Settings>,
    pub fold_count: Option<usize>,
    /// The split to report on. By default a published data set's training split, and all splits of any other.
    pub split: Option<Split>,
    pub backend: BackendChoice,
    /// Called with `true` while training holds temporary files, and must be stopped through `should_stop`.
    pub defer_signals: fn(bool),
    pub should_stop: fn() -> bool,
}

pub struct Audit {
    pub dataset: Dataset,
    /// Worst first.
    pub findings: Vec<Finding>,
    pub image_count: usize,
    /// The fraction of the images whose out-of-fold prediction is their label.
    pub agreement: f64,
}

pub fn audit(request: &Request, monitor: &dyn Monitor) -> Result<Audit> {
    let (mut config, mut init) = open_recipe(request.settings, monitor)?;
    let mut dataset = load_dataset(&config, init.as_ref(), monitor)?;
    if let Some(settings) = request.pretrained_settings
        && is_small_photograph_set(&dataset, &Vec::from_iter(0..dataset.labels.len()))
    {
        match open_recipe(settings, monitor) {
            Ok(recipe) => {
                (config, init) = recipe;
                dataset = load_dataset(&config, init.as_ref(), &NullMonitor)?;
            }
            Err(error) => monitor
                .log_warning(&format!("{error:#}. Training from scratch instead, which finds fewer wrong labels.")),
        }
    }
    let split = request.split.or(dataset.is_published.then_some(Split::Train));
    let images = Vec::from_iter(
        (0..dataset.labels.len()).filter(|&image| split.is_none_or(|split| dataset.get_split(image) == split)),
    );
    ensure!(!images.is_empty(), "{} has no {} images", dataset.name, split.unwrap_or(Split::Train).full_name());
    dataset.group_published_copies();

    let default_fold_count = if init.is_some() { PROBE_FOLD_COUNT } else { TRAINING_FOLD_COUNT };
    let folds = Folds::new(&dataset, &images, request.fold_count.unwrap_or(default_fold_count), config.seed)?;
    let (dataset, logits) = match init {
        Some(model) => {
            predict_from_features(request, &config, model, &dataset, &folds, monitor).map(|logits| (dataset, logits))?
        }
        None => predict_from_scratch(request, config, dataset, &folds, monitor)?,
    };
    monitor.end_task();
    let temperature = fit_temperature(&logits, &dataset.collect_labels(&images));
    let findings = findings::list_findings(&dataset, &images, &logits, temperature);
    let agreement =
        1.0 - findings.iter().filter(|finding| finding.suggested_label.is_some()).count() as f64 / images.len() as f64;
    Ok(Audit { dataset, findings, image_count: images.len(), agreement })
}

fn open_recipe(settings: &Settings, monitor: &dyn Monitor) -> Result<(Config, Option<ModelFile>)> {
    let mut config = settings.to_config()?;
    for (key, is_subset) in
        [("data.fraction", config.data.fraction < 1.0), ("data.indices", !config.data.indices.is_empty())]
    {
        if is_subset {
            return Err(
                settings.create_error(key, "does not apply to an audit, which checks every image; leave it out")
            );
        }
    }
    let init = apply_init_model(&mut config, settings, monitor)?;
    config.report_ineffective(settings, monitor);
    Ok((config.reset_unused(settings)?, init))
}

fn load_dataset(config: &Config, init: Option<&ModelFile>, monitor: &dyn Monitor) -> Result<Dataset> {
    let options = LoadOptions::for_new_model(&config.data, init.map(|init| init.card.preprocessing));
    Source::parse(&config.data.source).load(&options, monitor)
}

fn get_preprocessing(config: &Config, dataset: &Dataset) -> Preprocessing {
    Preprocessing::from_config(&config.data).with_stored_size(dataset.images.size)
}

fn predict_from_scratch(
    request: &Request,
    mut config: Config,
    dataset: Dataset,
    folds: &Folds,
    monitor: &dyn Monitor,
) -> Result<(Dataset, Logits)> {
    // Sampling hard images would train most on the wrong labels.
    config.train.hard_fraction = Auto::of(1.0);
    let image_count = folds.list_training_images(0).len();
    let is_adaptable = |key| request.has_default_recipe && !request.settings.is_user_set(key);
    if is_adaptable("train.epochs") {
        config.train.epochs =
            Auto::of((MIN_EPOCHS * (REFERENCE_IMAGE_COUNT / image_count as f64).sqrt()).clamp(MIN_EPOCHS, MAX_EPOCHS));
    }
    if is_adaptable("train.batch_size") {
        let batch_size = choose_batch_size(image_count, config.data.size);
        config.train.batch_size = Auto::of(batch_size.min(MAX_BATCH_SIZE));
        if batch_size < MAX_BATCH_SIZE && is_adaptable("optimizer.muon_lr") {
            config.optimizer.muon_lr = Config::default().optimizer.muon_lr;
        }
    }
    let (class_count, preprocessing) = (dataset.classes.len(), get_preprocessing(&config, &dataset));
    let mut trainer = SubsetTrainer::new(dataset, preprocessing, request.backend, monitor, request.should_stop);
    let logits = folds.predict(class_count, |fold, training_images, images| {
        let image_count = format_count(training_images.len());
        monitor.log_status(&format!("Fold {} of {}: training on {image_count} images.", fold + 1, folds.len()));
        (request.defer_signals)(true);
        let classifier = trainer.train(&config, training_images);
        (request.defer_signals)(false);
        monitor.begin_task("scoring", ProgressUnit::Images, 0, images.len() as u64);
        Ok(classifier?.classify(&trainer.dataset().images, images, false, monitor)?.single)
    })?;
    Ok((trainer.into_dataset(), logits))
}

fn predict_from_features(
    request: &Request,
    config: &Config,
    mut model: ModelFile,
    dataset: &Dataset,
    folds: &Folds,
    monitor: &dyn Monitor,
) -> Result<Logits> {
    let trained = lineage::find_trained_images(&model.card, config.model.init.as_ref(), dataset);
    if dataset.mark_members(&trained.ids).contains(&true) {
        return Err(usage!(
            "model.init was trained on these images, so it would confirm their wrong labels. Leave it out"
        ));
    }
    let images = Vec::from_iter(0..dataset.labels.len());
    monitor.log_status(&format!(
        "Fitting {} linear classifiers to the features of {}.",
        folds.len(),
        config.model.init
    ));
    (model.card.size, model.card.preprocessing) = (config.data.size, get_preprocessing(config, dataset));
    let extractor =
        create_classifier(model, request.backend, images.len(), false, &NullMonitor)?.to_feature_extractor()?;
    monitor.begin_task("computing features", ProgressUnit::Images, 0, images.len() as u64);
    let pooled = extractor.classify(&dataset.images, &images, false, monitor)?.single;
    let (features, class_count) =
        (Array2::from_shape_vec([images.len(), pooled.classes], pooled.values)?, dataset.classes.len());
    folds.predict(class_count, |_, training_images, images| {
        let problem = LogisticRegression {
            features: features.select(Axis(0), &training_images),
            labels: dataset.collect_labels(&training_images),
            image_weights: vec![1.0; training_images.len()],
            class_count,
            label_smoothing: config.train.label_smoothing as f32,
        };
        let (weight, bias) = problem.solve(true);
        let logits = features.select(Axis(0), images).dot(&weight) + bias;
        Ok(Logits { classes: class_count, values: logits.iter().copied().collect() })
    })
}
