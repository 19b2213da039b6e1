//! `cifar eval`.

use super::Outcome;
use super::console::Console;
use super::options::{ComputeOptions, UNCALIBRATED_NOTE, find_newest_run};
use super::output::Outputs;
use super::scores::Scores;
use super::text::escape_formula;
use crate::dataset::split::Split;
use crate::dataset::{Dataset, Source};
use crate::device::{BackendChoice, create_classifier, warm_up_during};
use crate::error::usage;
use crate::files::OutputFile;
use crate::infer::ensemble::{MemberLogits, combine_members};
use crate::infer::selection::Selection;
use crate::infer::{Logits, Metrics, ViewLogits, ViewMetrics};
use crate::monitor::{Monitor, ProgressUnit, format_count};
use crate::run::{Calibration, ModelCard, ModelFile, RunDirectory, SeedGroup, lineage, migrate};
use anyhow::Result;
use std::collections::HashMap;
use std::io::{BufWriter, Write, stdout};
use std::path::{Path, PathBuf};
use std::rc::Rc;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run directory, a model file or a checkpoint. Several, or a --seeds directory, make an ensemble
    /// [default: the newest finished run in ./runs]
    #[arg(long, value_name = "MODEL")]
    run: Vec<PathBuf>,
    /// The data to score on [default: what the run trained on]
    #[arg(long, value_name = "SOURCE")]
    data: Option<String>,
    /// A CSV of file names or indices with labels, or an .npy of labels
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// Which part of the data [default: test, or val if there is no test split]
    #[arg(long)]
    split: Option<Split>,
    /// Write each image's index, label, raw logits and path as CSV
    #[arg(long, value_name = "FILE")]
    predictions: Option<PathBuf>,
    /// Score a single view only, which is six times faster
    #[arg(long)]
    no_tta: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: ComputeOptions,
}

/// One model's results on the images that it may be scored on.
struct ScoredModel {
    card: ModelCard,
    dataset: Rc<Dataset>,
    selection: Selection,
    views: ViewLogits,
    may_include_training_images: bool,
}

impl Arguments {
    /// The paths of `--run`, with each `--seeds` group replaced by its runs.
    fn list_model_paths(&self, console: &Console) -> Result<Vec<PathBuf>> {
        if self.run.is_empty() {
            return Ok(vec![find_newest_run(console)?]);
        }
        let mut paths = Vec::new();
        for path in &self.run {
            let group = SeedGroup { path: path.clone() };
            match group.read_seeds()? {
                Some(_)
                    if let seeds = group.list_started_seeds()
                        && !seeds.is_empty() =>
                {
                    paths.extend(seeds.into_iter().map(|seed| group.get_run(seed).path));
                }
                _ => paths.push(path.clone()),
            }
        }
        Ok(paths)
    }

    /// `previous` is the ensemble's preceding member, which decides the split.
    fn score_model(
        &self,
        (model, model_path): (ModelFile, &Path),
        (source, labels): (&str, Option<&Path>),
        previous: Option<&ScoredModel>,
        backend: BackendChoice,
        console: &Console,
    ) -> Result<ScoredModel> {
        let load = || migrate::load_dataset_for_model(&Source::parse(source), labels, &model.card, console);
        let dataset = match previous.filter(|previous| previous.card.loads_data_like(&model.card)) {
            Some(previous) => previous.dataset.clone(),
            None => Rc::new(warm_up_during(backend, None, load)?),
        };
        let trained = lineage::find_trained_images(&model.card, model_path, &dataset);
        if self.data.is_none()
            && self.labels.is_none()
            && previous.is_none()
            && dataset.fingerprint != model.card.data.fingerprint
        {
            if trained.is_incomplete && model.card.data.trained_images.is_none() {
                return Err(usage!(
                    "the data in {source} has changed since training, so its held-out images are no longer known. Restore it, or name other data with --data"
                ));
            }
            console.log_note(&format!("the data in {source} has changed since training."));
        }
        let split = previous.map(|previous| previous.selection.split).or(self.split);
        let selection = Selection::new(&dataset, &model.card, &trained, split, console)?;
        if trained.is_incomplete && selection.split != Split::Train {
            console.log_warning("this model has stored format 1 in its history, and the data of that run is no longer known. It may have been trained on these images.");
        }

        let classifier = create_classifier(model, backend, selection.images.len(), !self.no_tta, console)?;
        console.begin_task("scoring", ProgressUnit::Images, 0, selection.images.len() as u64);
        let views = classifier.classify(&dataset.images, &selection.images, !self.no_tta, console)?;
        console.end_task();
        let may_include_training_images = trained.is_incomplete || selection.split == Split::Train;
        Ok(ScoredModel { card: classifier.card, dataset, selection, views, may_include_training_images })
    }

    pub fn run(self, console: &Console) -> Result<Outcome> {
        let backend = self.compute.start()?;
        let paths = self.list_model_paths(console)?;
        let models = open_models(&paths, console)?;
        let runs: Vec<_> = paths.iter().map(|path| RunDirectory::for_model(path)).collect();
        let run_config = runs[0].is_started().then(|| runs[0].read_settings()?.to_config()).transpose()?;
        let run_labels =
            run_config.as_ref().filter(|_| self.data.is_none()).and_then(|config| config.data.get_labels_path());
        let labels = self.labels.clone().or(run_labels.map(PathBuf::from));
        let source = (self.data.clone().or(run_config.map(|config| config.data.source)))
            .or(models[0].card.data.source.clone())
            .ok_or_else(|| usage!("a model file does not record the path of its data; name it with --data"))?;
        let inputs = runs.iter().flat_map(RunDirectory::list_inputs).chain([source.clone().into()]);
        let mut outputs = Outputs::new(inputs.chain(labels.clone()));
        let predictions_file = self.predictions.as_deref().map(|path| outputs.open(path)).transpose()?;

        let mut members = Vec::new();
        for (model, path) in models.into_iter().zip(&paths) {
            members.push(self.score_model(
                (model, path),
                (&source, labels.as_deref()),
                members.last(),
                backend,
                console,
            )?);
        }
        let scored = if members.len() == 1 { members.remove(0) } else { combine_models(&members, console)? };
        let ScoredModel { ref card, dataset, selection, views, may_include_training_images } = scored;
        if let Some(file) = predictions_file {
            write_predictions(file, &dataset, &selection, views.best(), &card.classes)?;
        }
        let distinct_image_count = dataset.count_distinct(&selection.images);
        let ViewMetrics { single, best } = views.compute_metrics(&selection.labels, card);
        let [single, best] = &[single, best].map(|metrics| Metrics { distinct_image_count, ..metrics });
        if let Some(note) = best.confusion.describe_missing_classes(&card.classes, selection.split.full_name()) {
            console.log_note(&note);
        }
        let scores = Scores {
            dataset_name: &dataset.name,
            split: selection.split,
            may_include_training_images,
            card,
            model_count: paths.len(),
            single,
            tta: (!self.no_tta).then_some(best),
        };
        let mut output = BufWriter::new(stdout());
        if self.json {
            scores.write_json(&mut output)?;
        } else {
            output.write_all(scores.format_text().as_bytes())?;
        }
        writeln!(output)?;
        output.flush()?;
        Ok(Outcome::with_unreadable(dataset.unreadable_count))
    }
}

fn open_models(paths: &[PathBuf], console: &Console) -> Result<Vec<ModelFile>> {
    let models: Vec<_> = paths.iter().map(|path| ModelFile::open(path)).collect::<Result<_>>()?;
    if let Some(index) = models.iter().position(|model| model.card.classes != models[0].card.classes) {
        let [first, other] = [0, index].map(|index| paths[index].display());
        return Err(usage!("{first} and {other} have different classes, so they cannot form an ensemble"));
    }
    if models.iter().any(|model| model.card.calibration.is_none()) {
        console.log_note(UNCALIBRATED_NOTE);
    }
    Ok(models)
}

/// Scores the ensemble of `members` on the images that each of them has in its split.
fn combine_models(members: &[ScoredModel], console: &Console) -> Result<ScoredModel> {
    fn identify_images(model: &ScoredModel) -> impl Iterator<Item = (usize, Option<PathBuf>)> {
        let identify = |&image| (model.dataset.original_index(image), model.dataset.get_path(image).map(Into::into));
        model.selection.images.iter().map(identify)
    }
    let rows_by_image: Vec<HashMap<_, usize>> =
        members.iter().map(|member| identify_images(member).zip(0..).collect()).collect();
    let first = &members[0];
    let common: Vec<_> =
        identify_images(first).filter(|image| rows_by_image.iter().all(|rows| rows.contains_key(image))).collect();
    let split = first.selection.split;
    if common.is_empty() {
        return Err(usage!(
            "these models have no image in common in their {} splits. Train them with one data.split_seed, or name other data with --data",
            split.full_name()
        ));
    }
    if rows_by_image.iter().any(|rows| rows.len() > common.len()) {
        let (image_count, name) = (format_count(common.len()), split.full_name());
        console.log_note(&format!(
            "the models' {name} splits differ, so only the {image_count} images in all of them are scored."
        ));
    }
    let logits: Vec<_> = (members.iter().zip(&rows_by_image))
        .map(|(ScoredModel { card, views, .. }, rows)| MemberLogits {
            card,
            views,
            row_indices: common.iter().map(|image| rows[image]).collect(),
        })
        .collect();
    let select = |values: &[usize]| logits[0].row_indices.iter().map(|&row| values[row]).collect();
    let is_calibrated = members.iter().all(|member| member.card.calibration.is_some());
    let calibration = Calibration { temperature: 1.0, temperature_tta: 1.0, tta_threshold: 1.0 };
    Ok(ScoredModel {
        card: ModelCard { calibration: is_calibrated.then_some(calibration), ..first.card.clone() },
        dataset: first.dataset.clone(),
        selection: Selection {
            split,
            images: select(&first.selection.images),
            labels: select(&first.selection.labels),
        },
        views: combine_members(&logits),
        may_include_training_images: members.iter().any(|member| member.may_include_training_images),
    })
}

fn write_predictions(
    file: OutputFile,
    dataset: &Dataset,
    selection: &Selection,
    logits: &Logits,
    classes: &[String],
) -> Result<()> {
    let mut writer = csv::Writer::from_writer(file);
    let logit_columns: Vec<_> = classes.iter().map(|class| format!("logit_{class}")).collect();
    writer.serialize(("index", "label", logit_columns, "path"))?;
    for ((&image, label), logits) in selection.images.iter().zip(&selection.labels).zip(logits.rows()) {
        let path = dataset.get_path(image).map(|path| path.to_string_lossy()).unwrap_or_default();
        writer.serialize((dataset.original_index(image), label, logits, escape_formula(&path)))?;
    }
    writer.into_inner().map_err(|error| error.into_error())?.commit()
}
