//! Finding, locking, reading and writing run directories.

use super::group::SEEDS;
use super::{Checkpoint, ModelFile, Summary, migrate};
use crate::config::{RunPlan, Settings};
use crate::dataset::split::SplitVersion;
use crate::error::usage;
use crate::files::{self, AtomicFile, create_write_error, write_atomically};
use crate::monitor::Monitor;
use anyhow::{Context, Result, bail, ensure};
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// Where runs go unless a directory is named.
const RUNS: &str = "runs";
const CONFIG: &str = "config.toml";
const METRICS: &str = "metrics.csv";
pub(super) const SIGNATURES: &str = "signatures.bin";
pub(super) const MODEL: &str = "model.safetensors";
/// The models that `train.save_every` asks for are named with this, the epoch and the extension.
const EPOCH_MODEL_PREFIX: &str = "model-epoch-";
const SUMMARY: &str = "summary.json";
const REPORT: &str = "report.html";
const CHECKPOINT: &str = "checkpoint.safetensors";
const PREVIOUS_CHECKPOINT: &str = "checkpoint-previous.safetensors";
/// Newest first.
const CHECKPOINTS: [&str; 2] = [CHECKPOINT, PREVIOUS_CHECKPOINT];
const LOCK: &str = ".lock";
pub(super) const EVENT_LOG_PREFIX: &str = "events.out.tfevents.";
const RUN_FILES: [&str; 9] =
    [CONFIG, METRICS, MODEL, SUMMARY, REPORT, CHECKPOINT, PREVIOUS_CHECKPOINT, SIGNATURES, SEEDS];

#[derive(Clone, Debug)]
pub struct RunDirectory {
    pub path: PathBuf,
}

/// An exclusive lock on a run directory. The system releases it if this process dies.
pub struct RunLock {
    _file: File,
}

impl RunDirectory {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into() }
    }

    /// The run that holds `model_path`, if that names one of a run's models or checkpoints; else `model_path` itself.
    pub fn for_model(model_path: &Path) -> Self {
        let name = model_path.file_name().unwrap_or_default().to_string_lossy();
        let is_run_file = name == MODEL || CHECKPOINTS.contains(&&*name) || name.starts_with(EPOCH_MODEL_PREFIX);
        let holder = model_path.parent().filter(|directory| is_run_file && Self::owns_file(&directory.join(LOCK)));
        Self::new(holder.unwrap_or(model_path))
    }

    /// Makes a directory in `./runs` that is named after the time.
    pub fn create_dated() -> Result<Self> {
        files::create_directory(RUNS.as_ref())?;
        let time = chrono::Local::now().format("%Y-%m-%d-%H%M");
        let mut name = time.to_string();
        for attempt in 2.. {
            let path = Path::new(RUNS).join(&name);
            match fs::create_dir(&path) {
                Ok(()) => break,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => name = format!("{time}-{attempt}"),
                Err(error) => return Err(create_write_error(&path, error)),
            }
        }
        Ok(Self { path: Path::new(RUNS).join(name) })
    }

    /// The runs at or up to two levels below `root`, by name.
    pub fn find_all(root: &Path) -> Vec<Self> {
        let entries = walkdir::WalkDir::new(root).max_depth(2).follow_links(true).sort_by_file_name();
        entries.into_iter().flatten().map(|entry| Self::new(entry.path())).filter(Self::is_started).collect()
    }

    /// The run in `./runs` that was last finished or, of the unfinished ones, last saved.
    pub fn find_newest(finished: bool) -> Option<Self> {
        let get_modified_time = |run: &Self| {
            [SUMMARY, CHECKPOINT, CONFIG]
                .iter()
                .find_map(|name| fs::metadata(run.path.join(name)).ok()?.modified().ok())
        };
        Self::find_all(RUNS.as_ref())
            .into_iter()
            .filter(|run| run.is_finished() == finished)
            .max_by_key(get_modified_time)
    }

    pub fn is_started(&self) -> bool {
        self.path.join(CONFIG).is_file()
    }

    pub fn is_finished(&self) -> bool {
        self.path.join(SUMMARY).is_file()
    }

    /// A file here that a new run would replace.
    pub fn find_existing_file(&self) -> Option<&'static str> {
        RUN_FILES.into_iter().find(|name| self.path.join(name).exists())
    }

    /// Whether `path` is one that a run writes, in a run's or a group's directory. It need not exist yet.
    pub fn owns_file(path: &Path) -> bool {
        let (Some(directory), Some(name)) = (path.parent(), path.file_name()) else { return false };
        let name = name.to_string_lossy().to_lowercase();
        let is_run_file = RUN_FILES.contains(&name.as_str()) || name == LOCK || name.starts_with(EVENT_LOG_PREFIX);
        let has_file = |name| directory.join(name).exists();
        // Other programs also have a config.toml.
        let is_run = [LOCK, CHECKPOINT, SEEDS].into_iter().any(has_file) || has_file(CONFIG) && has_file(MODEL);
        is_run_file && is_run
    }

    /// The paths in the run's settings, if those can be read.
    pub fn list_inputs(&self) -> Vec<PathBuf> {
        let config = self.read_settings().and_then(|settings| settings.to_config());
        config.map(|mut config| config.paths_mut().map(|path| path.as_str().into()).into()).unwrap_or_default()
    }

    /// Creates the directory if need be. This also proves that it can be written.
    pub fn lock(&self, monitor: &dyn Monitor) -> Result<RunLock> {
        files::create_directory(&self.path)?;
        let file = files::open_lock(&self.path.join(LOCK))?;
        match file.try_lock() {
            Ok(()) => files::remove_partial_files(&self.path),
            Err(TryLockError::WouldBlock) => bail!(
                "{} is in use by another cifar process. Wait for it, or choose another --run directory",
                self.path.display()
            ),
            Err(TryLockError::Error(error)) => {
                monitor.log_warning(&format!(
                    "cannot lock {}: {error}. Do not let two processes train this run at once.",
                    self.path.display()
                ));
            }
        }
        AtomicFile::create(&self.path.join(MODEL))?;
        Ok(RunLock { _file: file })
    }

    /// Removes a directory in which no run was stored, unless it holds other files.
    pub fn discard_if_unused(&self, lock: RunLock) {
        if self.find_existing_file().is_none() {
            // Cleanup errors are ignored, so that they do not mask the caller's error.
            let _ = fs::remove_file(self.path.join(LOCK));
            drop(lock);
            let _ = fs::remove_dir(&self.path);
        }
    }

    pub fn report_path(&self) -> PathBuf {
        self.path.join(REPORT)
    }

    pub(super) fn find_model_path(&self) -> Result<PathBuf> {
        let (model, display_path) = (self.path.join(MODEL), self.path.display());
        match (model.exists(), self.is_started()) {
            (true, _) => Ok(model),
            (false, true) => {
                bail!(
                    "the run in {display_path} is not finished. Continue it with `cifar train --resume --run {display_path}`, or name its {CHECKPOINT}"
                )
            }
            (false, false) => Err(usage!("{display_path} holds no {MODEL}. Name a run directory or a model file")),
        }
    }

    pub fn read_settings(&self) -> Result<Settings> {
        migrate::upgrade_settings(Settings::file(self.path.join(CONFIG))?)
    }

    /// The splits that `config.toml` asks for.
    pub fn read_split_version(&self) -> Result<SplitVersion> {
        migrate::detect_split_version(&self.path.join(CONFIG))
    }

    pub fn write_config(&self, plan: &RunPlan, split_version: SplitVersion) -> Result<()> {
        let text = format!("{}\n{}", migrate::get_config_header(split_version), plan.to_toml());
        write_atomically(&self.path.join(CONFIG), text.as_bytes())
    }

    pub(super) fn metrics_path(&self) -> PathBuf {
        self.path.join(METRICS)
    }

    /// The newest checkpoint, without falling back or changing any file.
    pub(super) fn peek_checkpoint(&self) -> Option<Checkpoint> {
        Checkpoint::decode(&fs::read(self.path.join(CHECKPOINT)).ok()?).ok()
    }

    pub fn write_model(&self, model: &ModelFile) -> Result<()> {
        write_atomically(&self.path.join(MODEL), &model.encode()?)
    }

    pub fn write_epoch_model(&self, epoch: usize, model: &ModelFile) -> Result<()> {
        write_atomically(&self.path.join(format!("{EPOCH_MODEL_PREFIX}{epoch}.safetensors")), &model.encode()?)
    }

    pub fn read_summary(&self) -> Result<Summary> {
        let path = self.path.join(SUMMARY);
        let describe_damage =
            || format!("{} is damaged. Delete it and resume the run to make it again", path.display());
        let mut json: serde_json::Value =
            serde_json::from_str(&files::read_text(&path)?).with_context(describe_damage)?;
        ensure!(
            json["format"].as_u64() <= Some(Summary::FORMAT.into()),
            "{} is from a newer version; upgrade cifar",
            path.display()
        );
        migrate::upgrade_summary(self, &mut json).with_context(describe_damage)?;
        serde_json::from_value(json).with_context(describe_damage)
    }

    pub fn write_summary(&self, summary: &Summary) -> Result<()> {
        write_atomically(&self.path.join(SUMMARY), (serde_json::to_string_pretty(summary)? + "\n").as_bytes())
    }

    /// The newest valid checkpoint; `None` if the run never saved one.
    pub fn read_checkpoint(&self, monitor: &dyn Monitor) -> Result<Option<Checkpoint>> {
        let mut first_error = None;
        for path in CHECKPOINTS.map(|name| self.path.join(name)).into_iter().filter(|path| path.exists()) {
            let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            match Checkpoint::decode(&bytes).with_context(|| format!("cannot use {}", path.display())) {
                Ok(checkpoint) => {
                    if let Some(first_error) = first_error {
                        monitor.log_warning(&format!("{first_error:#}. Falling back to {}.", path.display()));
                        // The next save then keeps this one, not the damaged one.
                        files::rename(&path, &self.path.join(CHECKPOINT))?;
                    }
                    return Ok(Some(checkpoint));
                }
                Err(error) if error.is::<super::tensor_file::NewerFormat>() => return Err(error),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        match first_error {
            Some(first_error) => bail!(
                "{first_error:#}. No earlier checkpoint is usable; delete the checkpoint files to train this run again from its start"
            ),
            None => Ok(None),
        }
    }

    /// Keeps the previous checkpoint as a fallback.
    pub fn write_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        let [newest, previous] = CHECKPOINTS.map(|name| self.path.join(name));
        let mut file = AtomicFile::create(&newest)?;
        file.write_and_sync(&checkpoint.encode()?)?;
        if newest.exists() {
            files::rename(&newest, &previous)?;
        }
        file.commit()
    }
}
