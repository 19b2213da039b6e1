//! Selects the device of a training run together with its plan, which under a time budget depends on the device.

use super::deadline::Costs;
use super::setup::Setup;
use super::{Request, budget};
use crate::backend::Engine;
use crate::config::{Config, DataProfile, RunPlan};
use crate::dataset::Source;
use crate::device::{BackendChoice, DeviceSelection, Job, select_device, warm_up_during};
use crate::monitor::{Monitor, NullMonitor};
use anyhow::Result;
use std::time::Instant;

/// A run fills its time budget on any device, so a GPU amortises its start-up in any budget longer than this.
const MIN_GPU_BUDGET_SECONDS: f64 = 10.0;
/// The published data sets' images, known before they are read.
const PUBLISHED_IMAGE_BYTES: usize = 60_000 * 3 * 32 * 32;

pub struct PlannedRun {
    pub plan: RunPlan,
    pub engine: Engine,
    /// Measured only under a time budget.
    pub costs: Option<Costs>,
}

/// Runs `load` while a GPU starts. Only a published data set's size, and so its shaders, are known beforehand.
pub fn load_during_warm_up<T: Send>(backend: BackendChoice, config: &Config, load: impl FnOnce() -> T + Send) -> T {
    let plan = config.resolve(DataProfile::TUNED);
    let is_published = matches!(Source::parse(&config.data.source), Source::Published(_));
    let job = Job::for_training(&plan, 10, DataProfile::TUNED.train_count, PUBLISHED_IMAGE_BYTES);
    warm_up_during(backend, is_published.then_some(job), load)
}

fn create_job<'a>(plan: &'a RunPlan, Setup { dataset, splits, .. }: &Setup) -> Job<'a> {
    Job::for_training(plan, dataset.classes.len(), splits.train.len(), dataset.images.pixels.len())
}

/// Resolves `config`, and selects its device.
pub fn plan_run(backend: BackendChoice, config: &Config, setup: &Setup, monitor: &dyn Monitor) -> Result<PlannedRun> {
    let plan = setup.create_plan(config);
    let engine = select_device(backend, create_job(&plan, setup), monitor)?.announce("Training", monitor);
    Ok(PlannedRun { plan, engine, costs: None })
}

/// Resolves `config` to fit `deadline` on the device that is selected.
pub fn plan_budgeted_run(
    request: &Request,
    deadline: Instant,
    config: &Config,
    setup: &Setup,
    monitor: &dyn Monitor,
) -> Result<PlannedRun> {
    let fit_plan = |engine: &Engine| budget::fit_plan(config, setup, engine, request.settings, deadline, monitor);
    let unbudgeted_plan = setup.create_plan(config);
    let view_count = if budget::get_remaining_seconds(deadline) > MIN_GPU_BUDGET_SECONDS { f64::INFINITY } else { 0.0 };
    let job = Job { view_count, ..create_job(&unbudgeted_plan, setup) };
    let mut selection = select_device(request.backend, job, monitor)?;
    let mut result = fit_plan(&selection.engine);
    if selection.engine.as_cpu().is_none() {
        // The budget may have chosen other widths and another batch size, which must pass the same checks.
        let gpu = if request.backend == BackendChoice::Auto { BackendChoice::Gpu(None) } else { request.backend };
        result = result.and_then(|(plan, costs)| {
            selection.engine = select_device(gpu, create_job(&plan, setup), &NullMonitor)?.engine;
            Ok((plan, costs))
        });
        if let (Err(error), BackendChoice::Auto) = (&result, request.backend) {
            monitor.log_warning(&format!("{error:#}"));
            selection = DeviceSelection::on_cpu("the GPU cannot be used")?;
            result = fit_plan(&selection.engine);
        }
    }
    let (plan, costs) = result?;
    Ok(PlannedRun { plan, engine: selection.announce("Training", monitor), costs: Some(costs) })
}
