//! Training runs: from settings to a finished run directory. Observers get its progress as events.

mod budget;
mod deadline;
mod diagnosis;
mod divergence;
mod finish;
mod head_fit;
mod init;
mod planning;
mod recorder;
mod resume;
mod sampler;
mod schedule;
mod session;
mod setup;
mod subsets;
#[cfg(test)]
mod tests;

pub use head_fit::LogisticRegression;
pub use init::{apply_init_model, is_small_photograph_set};
pub use subsets::SubsetTrainer;

use crate::backend::Engine;
use crate::config::{Config, RunPlan, Settings};
use crate::dataset::split::{SplitVersion, Splits};
use crate::dataset::{Dataset, MemoryImages};
use crate::device::BackendChoice;
use crate::error::usage;
use crate::infer::Metrics;
use crate::monitor::{Monitor, format_count};
use crate::run::{History, ModelCard, RunDirectory, Summary, lineage};
use anyhow::Result;
use deadline::DeadlineController;
use planning::PlannedRun;
use schedule::Schedule;
use session::Session;
pub use setup::{Origin, Setup};
use std::time::Instant;

pub struct Request<'a> {
    pub settings: &'a Settings,
    /// The data, if `data.source` is [`MEMORY_SOURCE`](crate::dataset::MEMORY_SOURCE).
    pub images: Option<&'a MemoryImages>,
    pub run: &'a RunDirectory,
    /// Continue the run in the directory, if there is one.
    pub resume: bool,
    /// When the run must be finished, scoring included.
    pub deadline: Option<Instant>,
    pub backend: BackendChoice,
    /// For a new run; a stored one keeps its own.
    pub split_version: SplitVersion,
}

/// A run's current state.
pub struct Progress<'a> {
    pub run: &'a RunDirectory,
    pub config: &'a RunPlan,
    pub dataset: &'a Dataset,
    pub splits: &'a Splits,
    pub engine: &'a Engine,
    pub card: &'a ModelCard,
    pub history: &'a History,
    /// The total epoch count.
    pub epochs: usize,
}

#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// From here on, stopping has something to save.
    Started,
    Epoch {
        validation: Option<&'a Metrics>,
    },
    /// The last step is saved, so stopping loses nothing.
    Scoring,
    Finished {
        summary: &'a Summary,
        /// Of the scored split, with test-time augmentation.
        metrics: &'a Metrics,
    },
}

/// Epoch events arrive on the recorder's thread.
pub trait Observer: Sync {
    fn monitor(&self) -> &dyn Monitor;

    fn event(&self, progress: &Progress, event: Event) -> Result<()>;

    /// Polled after each step. If true, the run saves and ends with [`Interrupted`].
    fn should_stop(&self) -> bool {
        false
    }
}

/// A run stopped on request, with a checkpoint saved.
#[derive(Debug)]
pub struct Interrupted {
    /// The steps that were completed.
    pub step: usize,
}

impl std::fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "Interrupted; saved after step {}.", self.step)
    }
}

impl std::error::Error for Interrupted {}

pub fn train(request: &Request, observer: &dyn Observer) -> Result<Summary> {
    let mut config = request.settings.to_config()?;
    setup::make_paths_absolute(&mut config)?;
    let lock = request.run.lock(observer.monitor())?;
    let outcome = train_locked(request, config, observer);
    observer.monitor().end_task();
    request.run.discard_if_unused(lock);
    outcome
}

fn train_locked(request: &Request, mut config: Config, observer: &dyn Observer) -> Result<Summary> {
    let Request { settings, run, deadline, .. } = *request;
    let monitor = observer.monitor();
    let (directory, is_resuming) = (run.path.display(), request.resume && run.is_started());
    if is_resuming {
        config = resume::read_stored_config(run, settings, config, deadline.is_some())?;
        if run.is_finished() {
            monitor.log_status(&format!("The run in {directory} is already finished."));
            return resume::reopen_finished(run, &config, monitor);
        }
    } else if let Some(file) = run.find_existing_file() {
        return Err(usage!(
            "{directory} already holds {file}, and a run is never overwritten. Choose another --run directory, or continue a run with --resume"
        ));
    }
    let stored = run.read_checkpoint(monitor)?;
    let init = match stored {
        Some(_) => None,
        None if is_resuming => init::apply_init_model(&mut config, &run.read_settings()?, monitor)?,
        None => init::apply_init_model(&mut config, settings, monitor)?,
    };
    let split_version = if is_resuming { run.read_split_version()? } else { request.split_version };
    let origin = stored.as_ref().map_or(Origin::NewRun { init: init.as_ref(), split_version }, Origin::Checkpoint);
    let config = &if is_resuming { config } else { config.reset_unused(settings)? };
    config.report_ineffective(settings, monitor);
    let setup = planning::load_during_warm_up(request.backend, config, || {
        Setup::load(config, origin, request.images, monitor)
    })?;
    let PlannedRun { plan, engine, costs } = match deadline.filter(|_| !is_resuming) {
        Some(deadline) => planning::plan_budgeted_run(request, deadline, config, &setup, monitor)?,
        None => planning::plan_run(request.backend, config, &setup, monitor)?,
    };
    let (image_count, architecture) = (setup.splits.train.len(), plan.architecture());
    let (schedule, batch_size) = (Schedule::new(&plan, image_count), plan.get_batch_size(image_count));
    engine.check_memory(&architecture, plan.data.size, batch_size, setup.dataset.images.pixels.len())?;
    setup.report_splits(monitor);
    init::suggest_fine_tuning(&plan, &setup, monitor);
    let parameter_count = format_count(architecture.build_graph(setup.dataset.classes.len()).param_len());
    monitor.log_status(&format!("The network has {parameter_count} parameters."));
    monitor.log_status(&format!("Plan: {schedule}; {architecture}, learning rate {}.", schedule.get_peak_conv_rate()));

    let checkpoint = match stored {
        Some(checkpoint) => resume::verify_checkpoint(run, &checkpoint, &plan, &setup.compute_train_fingerprint())
            .map(|()| checkpoint)?,
        None => {
            let has_new_head = init.as_ref().is_some_and(|init| init.card.classes != setup.dataset.classes);
            let mut first = setup.create_initial_checkpoint(&plan, init, monitor);
            if has_new_head && plan.train.fit_head {
                head_fit::fit_head(&mut first.model, &plan, &setup, &engine, monitor)?;
            }
            if !is_resuming {
                run.write_config(&plan, setup.split_version)?;
            }
            let init_path = Some(&plan.model.init).filter(|path| !path.is_empty()).map(AsRef::as_ref);
            lineage::write_signatures(run, setup.dataset.collect_signatures(&setup.splits.train), init_path)?;
            run.write_checkpoint(&first).map(|()| first)?
        }
    };
    if is_resuming {
        resume::store_moved_paths(run, &plan, setup.split_version)?;
        monitor.log_status(&format!(
            "Resuming {directory} from step {} of {}.",
            checkpoint.history.steps.len(),
            schedule.step_count
        ));
    }
    let mut session = Session::new(run, &plan, &setup, &engine, observer, checkpoint);
    let controller = costs
        .zip(deadline.map(budget::get_remaining_seconds))
        .map(|(costs, seconds)| DeadlineController::new(costs, seconds));
    observer.event(&session.state.get_progress(), Event::Started)?;
    session.train(controller)?;
    session.finish()
}
