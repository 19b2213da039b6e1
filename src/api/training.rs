//! Training runs.

use super::LabelledImages;
use crate::config::Settings;
use crate::dataset::MEMORY_SOURCE;
use crate::device::BackendChoice;
use crate::monitor::Monitor;
use crate::run::{RunDirectory, Summary, migrate};
use crate::train::{self, Event, Progress, Request};
use anyhow::Result;
use std::path::Path;

/// Trains a model into the directory `run`, or continues the run that is there.
///
/// Work runs on the current rayon pool. Check [`Summary::failure`] for a model that learned nothing.
///
/// ```
/// let settings = cifar::Settings::default().set("data.source", "shapes")?.set("model.widths", "[16, 32, 32]")?;
/// let run_directory = tempfile::tempdir()?;
/// let summary = cifar::train(&settings, run_directory.path(), cifar::BackendChoice::Cpu)?;
/// assert!(summary.accuracy_tta > 0.8);
/// # anyhow::Ok(())
/// ```
pub fn train(settings: &Settings, run: impl AsRef<Path>, backend: BackendChoice) -> Result<Summary> {
    Trainer::new(settings).backend(backend).train(run)
}

/// The results of one epoch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EpochReport {
    /// Counted from 1.
    pub epoch: usize,
    /// In the whole run.
    pub epoch_count: usize,
    /// The mean over the epoch's images, with label smoothing.
    pub train_loss: f64,
    /// From 0 to 1. `None` without a validation split.
    pub validation_accuracy: Option<f64>,
}

/// Receives a run's progress, on any thread. Every method does nothing by default.
pub trait Observer: Sync {
    /// What the run is doing, or an unusual condition that needs no action.
    fn on_message(&self, _message: &str) {}
    /// A condition that probably needs action.
    fn on_warning(&self, _message: &str) {}
    /// Follows each epoch.
    fn on_epoch(&self, _report: EpochReport) {}
    /// Polled after each step. If true, the run saves a checkpoint and fails with [`Interrupted`](crate::Interrupted).
    fn should_stop(&self) -> bool {
        false
    }
}

/// [`train`] with an observer, or with images in memory. `examples/train_in_memory.rs` uses both.
#[must_use]
pub struct Trainer<'a> {
    settings: &'a Settings,
    backend: BackendChoice,
    images: Option<&'a LabelledImages>,
    observer: Option<&'a dyn Observer>,
}

impl<'a> Trainer<'a> {
    /// With [`BackendChoice::Auto`].
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, backend: BackendChoice::Auto, images: None, observer: None }
    }

    /// Selects where to compute.
    pub fn backend(self, backend: BackendChoice) -> Self {
        Self { backend, ..self }
    }

    /// Trains on `images` instead of `data.source`. Continuing the run needs the same images.
    pub fn images(self, images: &'a LabelledImages) -> Self {
        Self { images: Some(images), ..self }
    }

    /// Reports to `observer`, which can also stop the run.
    pub fn observer(self, observer: &'a dyn Observer) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// Trains a model into the directory `run`, or continues the run that is there.
    pub fn train(&self, run: impl AsRef<Path>) -> Result<Summary> {
        let mut settings = migrate::upgrade_settings(self.settings.clone())?;
        if self.images.is_some() {
            settings = settings.set("data.source", MEMORY_SOURCE)?;
        }
        let request = Request {
            settings: &settings,
            images: self.images.map(|images| &images.0),
            run: &RunDirectory::new(run.as_ref()),
            resume: true,
            deadline: None,
            backend: self.backend,
            split_version: Default::default(),
        };
        train::train(&request, &ObserverAdapter(self.observer))
    }
}

struct ObserverAdapter<'a>(Option<&'a dyn Observer>);

impl Monitor for ObserverAdapter<'_> {
    fn log_status(&self, message: &str) {
        self.0.inspect(|observer| observer.on_message(message));
    }

    fn log_note(&self, message: &str) {
        self.log_status(message);
    }

    fn log_warning(&self, message: &str) {
        self.0.inspect(|observer| observer.on_warning(message));
    }
}

impl train::Observer for ObserverAdapter<'_> {
    fn monitor(&self) -> &dyn Monitor {
        self
    }

    fn event(&self, progress: &Progress, event: Event) -> Result<()> {
        if let (Event::Epoch { .. }, Some(row), Some(observer)) = (event, progress.history.epochs.last(), self.0) {
            observer.on_epoch(EpochReport {
                epoch: row.epoch,
                epoch_count: progress.epochs,
                train_loss: row.train_loss,
                validation_accuracy: row.val_accuracy,
            });
        }
        // The report is a log, whose failure must not end the run.
        #[cfg(feature = "cli")]
        if let Err(error) = crate::report::write_run_report(progress, event) {
            self.log_warning(&format!("{error:#}"));
        }
        Ok(())
    }

    fn should_stop(&self) -> bool {
        self.0.is_some_and(Observer::should_stop)
    }
}
