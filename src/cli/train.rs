//! `cifar train`.

use super::console::Console;
use super::observer::RunObserver;
use super::options::{ComputeOptions, SettingsOptions, apply_flags};
use super::scores::describe_balanced_accuracy;
use super::text::{escape_controls, quote_path};
use super::{Outcome, is_closed_pipe, signals};
use crate::config::Settings;
use crate::dataset::split::Split;
use crate::error::{UsageError, usage};
use crate::monitor::{Monitor, format_count, format_percent};
use crate::run::{RunDirectory, SeedGroup, Summary};
use crate::train::{Interrupted, Request, train};
use anyhow::{Context, Result, bail, ensure};
use std::io::{Write, stdout};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: SettingsOptions,
    /// cifar10, cifar100, shapes, or a path: labelled images, batches, NumPy arrays or Parquet files, packed or not
    #[arg(long, value_name = "SOURCE")]
    data: Option<String>,
    /// A CSV of file names or indices with labels, or an .npy of labels
    #[arg(long, value_name = "FILE")]
    labels: Option<String>,
    /// The directory for this run [default: a new one in ./runs]
    #[arg(long, value_name = "DIR")]
    run: Option<PathBuf>,
    /// Decides every random draw [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Train once for each seed from A to B inclusive, into DIR/seed-N
    #[arg(long, value_name = "A..B", conflicts_with = "seed", value_parser = parse_seeds)]
    seeds: Option<RangeInclusive<u64>>,
    /// Passes over the training images; fractions are allowed
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    epochs: Option<f64>,
    /// Fit the whole command into this time, such as 90s, 5m or 1h
    #[arg(long, value_name = "TIME", conflicts_with = "epochs", value_parser = parse_time)]
    time: Option<Duration>,
    /// Continue the run or --seeds group in --run, or the newest unfinished one
    #[arg(long)]
    resume: bool,
    /// Fine-tune a run, a model file, a timm or torchvision ResNet's safetensors, or hf:OWNER/NAME
    #[arg(long, value_name = "MODEL")]
    init: Option<String>,
    /// Print each run's summary as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: ComputeOptions,
}

fn parse_seeds(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let range = text.split_once("..").and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
    range.filter(|range| !range.is_empty()).ok_or("give the first and last seed, as in 1..5")
}

fn parse_time(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("{error}; write it as 90s, 5m or 1h"))
}

impl Arguments {
    fn load_settings(&self) -> Result<Settings> {
        let quote = |value: &String| toml::Value::from(value.as_str()).to_string();
        let flags = [
            ("data.source", self.data.as_ref().map(quote)),
            ("data.labels", self.labels.as_ref().map(quote)),
            ("seed", self.seed.map(|seed| seed.to_string())),
            ("train.epochs", self.epochs.map(|epochs| toml::Value::from(epochs).to_string())),
        ];
        apply_flags(self.settings.load_settings(self.init.as_ref().map(quote))?, flags)
    }

    fn choose_directory(&self) -> Result<RunDirectory> {
        match (&self.run, self.resume) {
            (Some(path), _) => Ok(RunDirectory::new(path)),
            (None, false) => RunDirectory::create_dated(),
            (None, true) if self.seeds.is_some() => {
                Err(usage!("--resume with --seeds needs the group's directory as --run"))
            }
            (None, true) => {
                let newest = RunDirectory::find_newest(false).or_else(|| RunDirectory::find_newest(true)).context(
                    "there is no run in ./runs to resume. Start one with `cifar train`, or name its directory with --run",
                )?;
                let group = newest.path.parent().map(|path| SeedGroup { path: path.into() });
                Ok(group.filter(SeedGroup::has_seeds_file).map_or(newest, |group| RunDirectory::new(&group.path)))
            }
        }
    }

    /// The seeds of `--seeds`, or of the group that `--resume` continues.
    fn choose_seeds(&self, group: &SeedGroup) -> Result<Option<RangeInclusive<u64>>> {
        if self.seeds.is_some() || !self.resume {
            return Ok(self.seeds.clone());
        }
        let seeds = group.read_seeds()?;
        if let (Some(seed), Some(_)) = (self.seed, &seeds) {
            return Err(usage!(
                "{} holds a --seeds group. Leave out --seed, or name {} with --run",
                group.path.display(),
                group.get_run(seed).path.display()
            ));
        }
        Ok(seeds)
    }

    pub fn run(self, console: &Console) -> Result<Outcome> {
        let deadline = self.time.and_then(|time| Instant::now().checked_add(time));
        let (settings, backend) = (&self.load_settings()?, self.compute.start()?);
        settings.to_config()?;
        let split_version = self.settings.detect_split_version()?;
        let run = &self.choose_directory()?;
        let group = SeedGroup { path: run.path.clone() };
        let seeds = self.choose_seeds(&group)?;

        let seeds_option = seeds.as_ref().map(|seeds| format!(" --seeds {}..{}", seeds.start(), seeds.end()));
        let resume_hint = format!(
            "Continue with: cifar train --resume --run {}{}",
            quote_path(&run.path),
            seeds_option.unwrap_or_default()
        );
        let on_start = || {
            signals::set_exit_message(format!("Interrupted. {resume_hint}"));
            seeds.as_ref().map_or(Ok(()), |seeds| group.write_seeds(seeds))
        };
        let observer = RunObserver::new(console, &on_start);
        let train_run = |request: &Request| {
            let result = train(request, &observer);
            if !result.as_ref().is_err_and(anyhow::Error::is::<Interrupted>) {
                signals::set_deferred(false);
            }
            self.print_summary(&result?, request.run, console)
        };

        let request = Request { settings, images: None, run, resume: self.resume, deadline, backend, split_version };
        let result = match &seeds {
            None => train_run(&request),
            Some(seeds) => train_seeds(seeds, &group, &request, train_run, console),
        };
        match result {
            Err(error) if error.is::<Interrupted>() => {
                console.print_message(&format!("{error} {resume_hint}"));
                Ok(Outcome::Interrupted)
            }
            result => result,
        }
    }

    fn print_summary(&self, summary: &Summary, run: &RunDirectory, console: &Console) -> Result<Outcome> {
        if let Some(advice) = &summary.advice {
            console.log_warning(&format!("{advice}."));
        }
        if self.json || summary.failure.is_none() {
            let text = if self.json { serde_json::to_string(summary)? } else { self.format_summary(summary, run) };
            // The result is the run directory, so a closed pipe changes neither the other runs nor the exit status.
            writeln!(stdout(), "{text}")
                .map_err(anyhow::Error::from)
                .or_else(|error| if is_closed_pipe(&error) { Ok(()) } else { Err(error) })?;
        }
        if let Some(failure) = &summary.failure {
            bail!(
                "the model learned nothing: {failure}. Check the labels, train for longer, or go back to the default rates. The run is in {}",
                run.path.display()
            );
        }
        Ok(Outcome::with_unreadable(summary.unreadable_files))
    }

    fn format_summary(&self, summary: &Summary, run: &RunDirectory) -> String {
        let is_test = summary.scored_split == Split::Test;
        let image_count = format_count(if is_test { summary.test_images } else { summary.val_images });
        let unseen = if is_test && !summary.may_include_training_images { "unseen " } else { "" };
        let synthetic = if summary.data == crate::dataset::SYNTHETIC_NAME { "synthetic " } else { "" };
        let [tta, single] = [summary.accuracy_tta, summary.accuracy].map(format_percent);
        let ([low, high], split) =
            (summary.accuracy_tta_interval.map(format_percent), summary.scored_split.full_name());
        let directory = escape_controls(&run.path.display().to_string());
        let run_option = self
            .run
            .as_ref()
            .map(|_| format!(" --run {}", escape_controls(&quote_path(&run.path))))
            .unwrap_or_default();
        let lines = [
            Some(format!(
                "The model names {tta} of {image_count} {unseen}{synthetic}{split} images correctly (95% interval {low} to {high}; {single} from a single view)."
            )),
            summary.balanced_accuracy.filter(|_| summary.imbalanced).map(describe_balanced_accuracy),
            summary.may_include_training_images.then(|| "It may have been trained on some of those images.".into()),
            (!summary.calibrated).then(|| "It is uncalibrated, since no images were held out for validation.".into()),
            Some(format!(
                "Saved in {directory}, with charts in report.html. Next: cifar predict DIRECTORY{run_option}"
            )),
        ];
        lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
    }
}

/// Trains a group of runs that differ only by seed. A run that fails does not stop the others.
fn train_seeds(
    seeds: &RangeInclusive<u64>,
    group: &SeedGroup,
    request: &Request,
    train_run: impl Fn(&Request) -> Result<Outcome>,
    console: &Console,
) -> Result<Outcome> {
    // The first run gets its fraction of a time budget; the others repeat its settings.
    let (now, seed_count) = (Instant::now(), (seeds.end() - seeds.start()) as f64 + 1.0);
    let mut deadline = request.deadline.map(|deadline| now + (deadline - now).div_f64(seed_count));
    let (mut settings, mut split_version) = (request.settings.clone(), request.split_version);
    let started_seeds = group.list_started_seeds();
    let first_seed = started_seeds.into_iter().find(|seed| seeds.contains(seed)).unwrap_or(*seeds.start());
    let (mut outcome, mut failed_seeds) = (Outcome::Done, Vec::new());
    for seed in [first_seed].into_iter().chain(seeds.clone().filter(|&seed| seed != first_seed)) {
        let run = &group.get_run(seed);
        settings = settings.set("seed", &seed.to_string())?;
        match train_run(&Request { settings: &settings, run, deadline: deadline.take(), split_version, ..*request }) {
            Ok(run_outcome) => outcome = run_outcome,
            // These would recur for every seed.
            Err(error) if error.is::<Interrupted>() || error.is::<UsageError>() || !run.is_started() => {
                return Err(error);
            }
            Err(error) => {
                console.print_message(&format!("error: seed {seed}: {error:#}"));
                failed_seeds.push(seed);
            }
        }
        if seed == first_seed {
            (settings, split_version) = (run.read_settings()?, run.read_split_version()?);
        }
    }
    console.log_status(&format!("Next: cifar compare {}", quote_path(&group.path)));
    ensure!(failed_seeds.is_empty(), "the runs with seeds {failed_seeds:?} failed; any others are finished");
    Ok(outcome)
}
