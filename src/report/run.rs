//! `report.html`.

use super::page::{describe_original, encode_data_url, get_file_name, load_templates};
use super::plots::{self, Points};
use crate::backend::Engine;
use crate::config::PATH_KEYS;
use crate::dataset::augment::{AugmentParams, shuffle_epoch};
use crate::dataset::resize::interleave;
use crate::infer::metrics::{Metrics, TopClass};
use crate::models::LAYERS_KEY;
use crate::run::{EpochRow, StepRow, compute_wilson_interval};
use crate::train::{Event, Progress};
use anyhow::Result;
use image::ImageFormat;
use minijinja::value::Serde;
use minijinja::{Value, context};
use rayon::prelude::*;

const MAX_IMAGES: usize = 24;
/// With more classes, the most confused pairs replace the matrix.
const MAX_MATRIX_CLASSES: usize = 20;
const MAX_CONFUSED_PAIRS: usize = 20;
/// A lead of training accuracy over validation accuracy that is pointed out.
const LARGE_GAP: f64 = 0.1;

/// While training it shows the validation split; at the end, the scored split.
pub fn write_run_report(progress: &Progress, event: Event) -> Result<()> {
    let Progress { run, config, dataset, splits, engine, history, .. } = progress;
    let (summary, scores) = match event {
        Event::Scoring => return Ok(()),
        Event::Started => (None, None),
        Event::Epoch { validation } => {
            (None, validation.map(|metrics| describe_scores(progress, metrics, &splits.validation, false)))
        }
        Event::Finished { summary, metrics } => {
            (Some(summary), Some(describe_scores(progress, metrics, splits.get(summary.scored_split), true)))
        }
    };
    let settings: Vec<_> =
        config.to_flat_map().into_iter().map(|(key, value)| [format_setting(&key, &value), key]).collect();
    let graph = progress.card.architecture.build_graph(dataset.classes.len());
    let page = load_templates()?.get_template("run.html")?.render(context! {
        name => get_file_name(&run.path.to_string_lossy()),
        data => get_file_name(&dataset.name),
        train_images => splits.train.len(),
        validation_images => splits.validation.len(),
        hardware => engine.describe_hardware(),
        kernels => engine.describe_kernels(),
        version => env!("CARGO_PKG_VERSION"),
        epoch => history.epochs.len(),
        epochs => progress.epochs,
        seconds => history.seconds().round() as u64,
        summary => Serde(summary),
        scores => scores.transpose()?,
        gap => find_generalisation_gap(progress),
        curves => plot_history(progress)?,
        samples => render_augmented_samples(progress)?,
        layers => Serde(graph.summarize_layers(progress.card.size)),
        parameter_count => graph.param_len(),
        settings => Serde(settings),
    })?;
    crate::files::write_atomically(&run.report_path(), page.as_bytes())
}

fn format_setting(key: &str, value: &toml::Value) -> String {
    match value.as_str() {
        Some(path) if PATH_KEYS.contains(&key) => get_file_name(path),
        None if key == LAYERS_KEY => String::new(),
        text => text.map_or(value.to_string(), String::from),
    }
}

/// The last epoch's training and validation accuracy, if the first leads by `LARGE_GAP` and by more than noise.
fn find_generalisation_gap(Progress { history, splits, .. }: &Progress) -> Option<Value> {
    let row = history.epochs.last()?;
    let (training, validation) = (row.train_accuracy, row.val_accuracy?);
    let [_, upper_bound] = compute_wilson_interval(validation, splits.validation.len());
    (training - validation >= LARGE_GAP && training > upper_bound).then(|| context!(training, validation))
}

fn plot_history(progress: &Progress) -> Result<Value> {
    let steps_per_epoch = progress.config.count_steps_per_epoch(progress.splits.train.len()) as f64;
    let epochs = progress.config.train.epochs.max(progress.history.steps.len() as f64 / steps_per_epoch);
    let train = |field: fn(&StepRow) -> f32| -> Points {
        (1..)
            .zip(&progress.history.steps)
            .map(|(step, row)| (f64::from(step) / steps_per_epoch, field(row).into()))
            .collect()
    };
    let held_out = |field: fn(&EpochRow) -> Option<f64>| -> Points {
        progress
            .history
            .epochs
            .iter()
            .filter_map(|row| Some((row.step as f64 / steps_per_epoch, field(row)?)))
            .collect()
    };
    Ok(context! {
        loss => plots::plot_curves(epochs, &train(|row| row.loss), &held_out(|row| row.val_loss), None, plots::format_number)?,
        accuracy => plots::plot_curves(epochs, &train(|row| row.accuracy), &held_out(|row| row.val_accuracy), Some(1.0), plots::format_percentage)?,
        lr => plots::plot_curves(epochs, &train(|row| row.lr), &Vec::new(), None, plots::format_number)?,
    })
}

/// Only the final report reads the mistakes' files, because large photographs would slow every epoch.
fn describe_scores(
    Progress { dataset, .. }: &Progress,
    metrics: &Metrics,
    images: &[usize],
    is_final: bool,
) -> Result<Value> {
    let classes = &dataset.classes;
    let mut mistakes: Vec<_> = images
        .iter()
        .zip(&metrics.predictions)
        .filter(|&(&image, prediction)| prediction.class != dataset.labels[image])
        .collect();
    mistakes.sort_by(|a, b| b.1.confidence.total_cmp(&a.1.confidence));
    let mistake = |&(&image, &TopClass { class, confidence }): &(&usize, &TopClass)| {
        Ok(
            context!(image => describe_original(dataset, image, is_final)?, confidence, predicted_class => classes[class].as_str()),
        )
    };
    let pairs: Vec<_> = metrics
        .confusion
        .list_errors()
        .into_iter()
        .take(MAX_CONFUSED_PAIRS)
        .map(|pair| (&classes[pair.label], &classes[pair.predicted_class], pair.image_count))
        .collect();
    Ok(context! {
        images => metrics.image_count,
        accuracy => metrics.accuracy,
        interval => Serde(metrics.interval()),
        ece => format!("{:.3}", metrics.ece),
        classes => Serde(metrics.confusion.compute_class_scores(classes)),
        confusion => Serde((classes.len() <= MAX_MATRIX_CLASSES).then_some(&metrics.confusion)),
        max_error_count => pairs.first().map_or(1, |pair| pair.2),
        pairs => Serde(pairs),
        reliability => plots::plot_reliability(&metrics.bins)?,
        mistakes => mistakes.par_iter().take(MAX_IMAGES).map(mistake).collect::<Result<Vec<_>>>()?,
    })
}

/// The first epoch's first images.
fn render_augmented_samples(Progress { config, dataset, splits, card, .. }: &Progress) -> Result<Vec<Value>> {
    let size = card.size;
    let order = shuffle_epoch(&splits.train, config.seed, 0);
    let augmentations: Vec<_> = order
        .iter()
        .take(MAX_IMAGES)
        .map(|&image| AugmentParams::sample(&config.augment, card.get_framing(), config.seed, 0, image))
        .collect();
    let sample = |(values, augmentation): (&[f32], &AugmentParams)| {
        let byte = |(index, value): (usize, &f32)| {
            let (factor, offset) = card.normalisation.compute_affine(index / (size * size));
            ((value - offset) / factor).round() as u8
        };
        let data_url = encode_data_url(
            &interleave(&values.iter().enumerate().map(byte).collect::<Vec<_>>(), size),
            ImageFormat::Png,
        )?;
        Ok(context!(data_url, label => dataset.classes[dataset.labels[augmentation.image]].as_str()))
    };
    // On the CPU, so that the report never waits for a GPU.
    let engine = Engine::cpu()?;
    engine
        .read(engine.render_from_host(&dataset.images, card.normalisation, &augmentations, size))?
        .chunks(3 * size * size)
        .zip(&augmentations)
        .map(sample)
        .collect()
}
