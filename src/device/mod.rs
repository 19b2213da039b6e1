//! Selects the device for a job, and reports the reason.

pub mod benchmark;
#[cfg(feature = "gpu")]
mod gpu_selection;
#[cfg(feature = "gpu")]
mod self_test;
#[cfg(feature = "gpu")]
mod self_test_cache;
#[cfg(all(test, feature = "gpu"))]
mod tests;

#[cfg(feature = "gpu")]
pub use gpu_selection::find_auto_policy;

use crate::backend::Engine;
use crate::config::RunPlan;
use crate::graph::Graph;
use crate::infer::{Classifier, count_batch_views, estimate_tta_views};
use crate::monitor::Monitor;
use crate::run::ModelFile;
use anyhow::Result;

/// Below this much arithmetic, a CPU finishes in about the time that a GPU takes to compile its shaders.
const SMALL_JOB_FLOPS: f64 = 2e13;
/// A training step's arithmetic, in forward passes.
const PASSES_PER_STEP: f64 = 3.0;

/// Where to compute.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum BackendChoice {
    /// A real GPU if there is one and the job repays starting it, or else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The best GPU, or the one with this number in `cifar devices`.
    Gpu(Option<usize>),
}

/// What [`BackendChoice::Auto`] selects on this machine for a job that is not small.
pub enum AutoPolicy {
    /// `advice` says how to make a GPU usable.
    Cpu { advice: String },
    /// With `requires_cpu_trial`, only if it measures faster than the CPU.
    Gpu { index: usize, requires_cpu_trial: bool },
}

#[cfg(not(feature = "gpu"))]
pub fn find_auto_policy() -> AutoPolicy {
    AutoPolicy::Cpu { advice: "This build has no GPU support; build it with the `gpu` feature.".into() }
}

#[derive(Clone, Copy)]
pub enum Workload<'a> {
    Training { plan: &'a RunPlan, class_count: usize },
    Inference(&'a ModelFile),
}

impl Workload<'_> {
    /// The graph, and the size of its input.
    fn describe_network(self) -> (Graph, usize) {
        match self {
            Self::Training { plan, class_count } => (plan.architecture().build_graph(class_count), plan.data.size),
            Self::Inference(ModelFile { card, .. }) => (card.architecture.build_graph(card.classes.len()), card.size),
        }
    }

    fn count_flops_per_view(self) -> f64 {
        let (graph, input_size) = self.describe_network();
        graph.count_flops(input_size) * if matches!(self, Self::Training { .. }) { PASSES_PER_STEP } else { 1.0 }
    }
}

/// What a device is selected for.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub workload: Workload<'a>,
    /// Views in a batch, and in the whole job.
    pub batch_size: usize,
    pub view_count: f64,
    /// The images that stay on the device.
    pub resident_bytes: usize,
}

impl<'a> Job<'a> {
    /// A whole run on `image_count` images.
    pub fn for_training(plan: &'a RunPlan, class_count: usize, image_count: usize, resident_bytes: usize) -> Self {
        Self {
            workload: Workload::Training { plan, class_count },
            batch_size: plan.get_batch_size(image_count),
            view_count: plan.train.epochs * image_count as f64,
            resident_bytes,
        }
    }

    fn is_small(&self) -> bool {
        self.view_count * self.workload.count_flops_per_view() < SMALL_JOB_FLOPS
    }
}

/// An engine, and why it was selected.
pub struct DeviceSelection {
    pub engine: Engine,
    reason: String,
}

impl DeviceSelection {
    pub fn on_cpu(reason: impl Into<String>) -> Result<Self> {
        Ok(Self { engine: Engine::cpu()?, reason: reason.into() })
    }

    /// `verb` is what the job does, such as "Training".
    pub fn announce(self, verb: &str, monitor: &dyn Monitor) -> Engine {
        let device = match self.engine.as_cpu() {
            Some(_) => format!("the CPU ({})", crate::backend::describe_threads()),
            None => format!("the GPU ({}, {})", self.engine.describe_hardware(), self.engine.describe_kernels()),
        };
        monitor.log_status(&format!("{verb} on {device}: {}.", self.reason));
        self.engine
    }
}

/// A GPU is selected only once it has passed its checks for this job.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub fn select_device(backend: BackendChoice, job: Job, monitor: &dyn Monitor) -> Result<DeviceSelection> {
    match backend {
        BackendChoice::Cpu => DeviceSelection::on_cpu("as asked"),
        BackendChoice::Auto if job.is_small() => {
            DeviceSelection::on_cpu("the job is too small to repay starting a GPU")
        }
        #[cfg(feature = "gpu")]
        BackendChoice::Auto => gpu_selection::select_automatically(job, monitor),
        #[cfg(feature = "gpu")]
        BackendChoice::Gpu(index) => gpu_selection::select_requested(index, job, monitor),
        #[cfg(not(feature = "gpu"))]
        BackendChoice::Auto => DeviceSelection::on_cpu("this build has no GPU support"),
        #[cfg(not(feature = "gpu"))]
        BackendChoice::Gpu(_) => anyhow::bail!("this build has no GPU support; build it with the `gpu` feature"),
    }
}

/// Runs `load` while the GPU that `backend` would select opens, and compiles the shaders of `expected_job`
/// if that is known. Any failure is left for [`select_device`] to report.
#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
pub fn warm_up_during<T: Send>(
    backend: BackendChoice,
    expected_job: Option<Job>,
    load: impl FnOnce() -> T + Send,
) -> T {
    #[cfg(feature = "gpu")]
    if matches!(backend, BackendChoice::Gpu(_))
        || backend == BackendChoice::Auto && expected_job.is_some_and(|job| !job.is_small())
    {
        // The calling thread runs the first closure, and so owns the GPU's memory pool.
        return rayon::join(|| gpu_selection::warm_up(backend, expected_job), load).1;
    }
    load()
}

/// Loads `model` on the device that is selected for about `image_count` images.
pub fn create_classifier(
    model: ModelFile,
    backend: BackendChoice,
    image_count: usize,
    tta: bool,
    monitor: &dyn Monitor,
) -> Result<Classifier> {
    let view_count =
        if tta { estimate_tta_views(image_count, model.card.mirror, model.card.tta_threshold()) } else { image_count };
    let batch_size = count_batch_views(true, model.card.size).min(view_count).max(1);
    let job =
        Job { workload: Workload::Inference(&model), batch_size, view_count: view_count as f64, resident_bytes: 0 };
    let engine = select_device(backend, job, monitor)?.announce("Classifying", monitor);
    Ok(Classifier::new(engine, model))
}
