//! `eval`'s output formats.

use super::text::{escape_controls, format_table};
use crate::dataset::split::Split;
use crate::infer::Metrics;
use crate::infer::metrics::{ClassScore, Confusion};
use crate::monitor::{format_count, format_percent};
use crate::run::ModelCard;
use serde::Serialize;
use std::io::{self, Write};

const TERMINAL_WIDTH: usize = 80;
const MAX_CONFUSED_PAIRS: usize = 15;
/// Top-5 accuracy is shown for more classes than this.
const TOP5_MIN_CLASSES: usize = 10;

pub struct Scores<'a> {
    pub dataset_name: &'a str,
    pub split: Split,
    pub may_include_training_images: bool,
    pub card: &'a ModelCard,
    /// More than 1 for an ensemble.
    pub model_count: usize,
    pub single: &'a Metrics,
    pub tta: Option<&'a Metrics>,
}

/// Figures other than `accuracy` are with test-time augmentation, unless that is off.
#[derive(Serialize)]
struct JsonScores<'a> {
    data: &'a str,
    split: Split,
    images: usize,
    models: usize,
    may_include_training_images: bool,
    accuracy: f64,
    accuracy_interval: [f64; 2],
    accuracy_tta: Option<f64>,
    accuracy_tta_interval: Option<[f64; 2]>,
    balanced_accuracy: f64,
    top5_accuracy: f64,
    loss: f64,
    ece: f64,
    ece_single_view: f64,
    calibrated: bool,
    classes: &'a [String],
    per_class: Vec<ClassScore<'a>>,
    confusion: &'a Confusion,
}

impl Scores<'_> {
    pub fn write_json(&self, output: impl Write) -> io::Result<()> {
        let Self { card, single, tta, .. } = *self;
        let best = tta.unwrap_or(single);
        let json = JsonScores {
            data: self.dataset_name,
            split: self.split,
            images: best.image_count,
            models: self.model_count,
            may_include_training_images: self.may_include_training_images,
            accuracy: single.accuracy,
            accuracy_interval: single.interval(),
            accuracy_tta: tta.map(|tta| tta.accuracy),
            accuracy_tta_interval: tta.map(Metrics::interval),
            balanced_accuracy: best.confusion.balanced_accuracy(),
            top5_accuracy: best.top5_accuracy,
            loss: best.loss,
            ece: best.ece,
            ece_single_view: single.ece,
            calibrated: card.calibration.is_some(),
            classes: &card.classes,
            per_class: best.confusion.compute_class_scores(&card.classes),
            confusion: &best.confusion,
        };
        Ok(serde_json::to_writer(output, &json)?)
    }

    pub fn format_text(&self) -> String {
        let (classes, best) = (&self.card.classes, self.tta.unwrap_or(self.single));
        let has_top5 = classes.len() > TOP5_MIN_CLASSES;
        let views = self.tta.map(|tta| ("with test-time augmentation", tta)).into_iter();
        let format_row = |(name, metrics): (&str, &Metrics)| {
            let [low, high] = metrics.interval().map(format_percent);
            let cells = [
                name.into(),
                format_percent(metrics.accuracy),
                format!("{low} to {high}"),
                format!("{:.3}", metrics.loss),
                format!("{:.3}", metrics.ece),
            ];
            cells.into_iter().chain(has_top5.then(|| format_percent(metrics.top5_accuracy))).collect()
        };
        let header = ["", "accuracy", "95% interval", "loss", "ECE", "top-5"];
        let rows = views.chain([("from a single view", self.single)]).map(format_row);
        let mut overall = format_table(&header[..5 + usize::from(has_top5)], rows, 1, 2);
        if best.confusion.is_imbalanced() {
            overall += &format!("\n\n{}", describe_balanced_accuracy(best.confusion.balanced_accuracy()));
        }

        let class_rows = best.confusion.compute_class_scores(classes).into_iter().map(|score| {
            let ratios =
                [score.precision, score.recall, score.f1].map(|ratio| ratio.map_or("-".into(), format_percent));
            [score.name.into(), format_count(score.image_count)].into_iter().chain(ratios).collect()
        });
        let class_table = format_table(&["class", "images", "precision", "recall", "F1"], class_rows, 1, 2);
        let title = format!(
            "{}, {} split: {} images{}",
            self.dataset_name,
            self.split.full_name(),
            format_count(best.image_count),
            if self.model_count > 1 {
                format!(", by an ensemble of {} models", self.model_count)
            } else {
                String::new()
            }
        );
        let confusion =
            format_matrix(&best.confusion, classes).unwrap_or_else(|| format_pairs(&best.confusion, classes));
        format!("{}\n\n{overall}\n\n{class_table}\n\n{confusion}", escape_controls(&title))
    }
}

pub fn describe_balanced_accuracy(balanced_accuracy: f64) -> String {
    format!("The classes are uneven; balanced accuracy (mean recall) is {}.", format_percent(balanced_accuracy))
}

/// `None` if the matrix is wider than the terminal.
fn format_matrix(confusion: &Confusion, classes: &[String]) -> Option<String> {
    // A column takes at least a digit and a space.
    if 2 * classes.len() > TERMINAL_WIDTH {
        return None;
    }
    let numbers: Vec<_> = (0..classes.len()).map(|class| class.to_string()).collect();
    let prefixes: Vec<String> = classes.iter().map(|class| class.chars().take(5).collect()).collect();
    let is_ambiguous = prefixes.iter().enumerate().any(|(index, prefix)| prefixes[..index].contains(prefix));
    let header: Vec<_> =
        [""].into_iter().chain(if is_ambiguous { &numbers } else { &prefixes }.iter().map(String::as_str)).collect();
    let rows = confusion.rows().zip(classes).enumerate().map(|(class, (counts, name))| {
        let counts = counts.into_iter().map(|count| if count == 0 { ".".into() } else { count.to_string() });
        [if is_ambiguous { format!("{class} {name}") } else { name.clone() }].into_iter().chain(counts).collect()
    });
    let matrix = format_table(&header, rows, 1, 1);
    let fits = matrix.lines().all(|line| line.chars().count() <= TERMINAL_WIDTH);
    fits.then(|| format!("Confusion: a row for each true class, a column for each prediction\n{matrix}"))
}

fn format_pairs(confusion: &Confusion, classes: &[String]) -> String {
    let pairs = confusion.list_errors().into_iter().take(MAX_CONFUSED_PAIRS);
    let rows = pairs.map(|pair| {
        vec![classes[pair.label].clone(), classes[pair.predicted_class].clone(), format_count(pair.image_count)]
    });
    format!("Most confused pairs\n{}", format_table(&["true class", "prediction", "images"], rows, 2, 2))
}
