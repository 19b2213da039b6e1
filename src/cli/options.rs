//! Options that several commands share.

use super::console::Console;
use crate::config::{PRESETS, Settings};
use crate::dataset::split::SplitVersion;
use crate::device::BackendChoice;
use crate::error::usage;
use crate::monitor::Monitor;
use crate::run::{ModelFile, RunDirectory, migrate};
use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use std::path::PathBuf;

#[derive(Args)]
pub struct SettingsOptions {
    /// A preset (default, fast, best, resnet20, resnet18, finetune) or a TOML file
    #[arg(long, value_name = "PRESET|FILE")]
    config: Option<String>,
    /// Change one setting, such as train.batch_size=500; `cifar config` lists them
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The network: airbench, resnet20 to resnet110, resnet18, resnet34, wrn-DEPTH-WIDTH, vgg11 or custom
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Images in a training step
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// The peak learning rate of the convolution weights
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    lr: Option<f64>,
    /// The network's input width and height, in pixels
    #[arg(long, value_name = "N")]
    size: Option<usize>,
}

impl SettingsOptions {
    /// The `config.toml` of a stored run repeats that run's splits.
    pub fn detect_split_version(&self) -> Result<SplitVersion> {
        let file = self.config.as_ref().filter(|name| !is_preset(name));
        file.map_or(Ok(SplitVersion::default()), |file| migrate::detect_split_version(file.as_ref()))
    }

    pub fn has_config(&self) -> bool {
        self.config.is_some()
    }

    /// `init` is the value of `--init`, which decides the default recipe and so what `--lr` sets.
    pub fn load_settings(&self, init: Option<String>) -> Result<Settings> {
        self.load_settings_over(Settings::default(), init)
    }

    /// `default` stands in for a missing `--config`.
    pub fn load_settings_over(&self, default: Settings, init: Option<String>) -> Result<Settings> {
        let base = match &self.config {
            None => default,
            Some(name) if is_preset(name) => Settings::preset(name)?,
            Some(file) => migrate::upgrade_settings(Settings::file(file)?)?,
        };
        let settings = self.set.iter().try_fold(base, |settings, assignment| {
            let (key, value) = assignment
                .split_once('=')
                .ok_or_else(|| usage!("--set takes KEY=VALUE, such as train.epochs=5, not `{assignment}`"))?;
            settings.set(key.trim(), value.trim())
        })?;
        let settings = apply_flags(
            settings,
            [
                ("model.init", init),
                ("model.architecture", self.model.clone()),
                ("train.batch_size", self.batch_size.map(|size| size.to_string())),
                ("data.size", self.size.map(|size| size.to_string())),
            ],
        )?;
        let settings = crate::pretrained::apply_default_recipe(settings)?;
        let Some(rate) = self.lr else { return Ok(settings) };
        let key = format!("optimizer.{}", settings.to_config()?.optimizer.kind.get_conv_rate_key());
        settings.set(&key, &toml::Value::from(rate).to_string())
    }
}

/// Sets each key whose flag was given.
pub fn apply_flags<const N: usize>(settings: Settings, flags: [(&str, Option<String>); N]) -> Result<Settings> {
    let mut assignments = flags.into_iter().filter_map(|(key, value)| Some((key, value?)));
    assignments.try_fold(settings, |settings, (key, value)| settings.set(key, &value))
}

fn is_preset(name: &str) -> bool {
    PRESETS.iter().any(|(preset, _)| *preset == name)
}

#[derive(Clone, Copy, ValueEnum)]
enum Backend {
    /// A real GPU if there is one and the job repays starting it, or else the CPU
    Auto,
    /// A GPU (alias: gpu)
    #[value(alias = "gpu")]
    Wgpu,
    /// The CPU (alias: cpu)
    #[value(alias = "cpu")]
    Ndarray,
}

#[derive(Args)]
#[command(next_help_heading = "Hardware")]
pub struct ComputeOptions {
    /// Where to compute
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// The GPU to use, by its number in `cifar devices`
    #[arg(long, value_name = "N")]
    device: Option<usize>,
    /// CPU threads [default: all cores]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

impl ComputeOptions {
    /// Starts the threads. The calling one is among them, so dispatching work wakes one fewer.
    pub fn start(&self) -> Result<BackendChoice> {
        let backend = match (self.backend, self.device) {
            (Backend::Ndarray, Some(_)) => {
                return Err(usage!("--device picks a GPU, so it cannot go with --backend ndarray"));
            }
            (Backend::Ndarray, None) => BackendChoice::Cpu,
            (Backend::Auto, None) => BackendChoice::Auto,
            (_, device) => BackendChoice::Gpu(device),
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0).into()).use_current_thread();
        pool.build_global().map_err(|error| anyhow!("cannot start the threads: {error}. Lower --threads"))?;
        Ok(backend)
    }
}

#[derive(Args)]
pub struct ModelOption {
    /// A run directory, a model file or a checkpoint [default: the newest finished run in ./runs]
    #[arg(long, value_name = "MODEL")]
    run: Option<PathBuf>,
}

impl ModelOption {
    /// The model and the path that names it.
    pub fn open(&self, console: &Console) -> Result<(ModelFile, PathBuf)> {
        let path = self.run.clone().map_or_else(|| find_newest_run(console), Ok)?;
        let model = ModelFile::open(&path)?;
        if model.card.calibration.is_none() {
            console.log_note(UNCALIBRATED_NOTE);
        }
        Ok((model, path))
    }
}

pub const UNCALIBRATED_NOTE: &str = "this model is uncalibrated, as it was trained with no validation split or saved before its run ended: its confidences are not probabilities.";

/// What `--run` defaults to.
pub fn find_newest_run(console: &Console) -> Result<PathBuf> {
    let run = RunDirectory::find_newest(true).ok_or_else(|| {
        anyhow!("there is no finished run in ./runs. Run `cifar train` first, or name a model with --run")
    })?;
    console.log_status(&format!("Using {}, the newest finished run.", run.path.display()));
    Ok(run.path)
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Jsonl,
}

impl Format {
    /// The `requested` format, or else that of the extension of `output_path`, or else a table.
    pub fn select(requested: Option<Self>, output_path: Option<&std::path::Path>) -> Self {
        let by_extension = || Self::from_str(output_path?.extension()?.to_str()?, true).ok();
        requested.or_else(by_extension).unwrap_or(Self::Table)
    }
}
