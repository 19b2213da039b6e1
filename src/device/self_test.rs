//! A small workload with known inputs, to compare an engine with the CPU's f32.

use super::Workload;
use super::benchmark::{NORMALISATION, generate_noise};
use crate::backend::{Cpu, Engine, Isa};
use crate::config::{AugmentConfig, Auto, Config, DataProfile, Precision, RunPlan};
use crate::dataset::augment::{AugmentParams, Framing};
use crate::model::{Network, Weights, compute_relative_error, initialise_weights};
use crate::optim::{Learner, Rates, create_zeros_like};
use crate::random::{Random, RandomStream};
use crate::run::ModelFile;
use anyhow::Result;
use burn::tensor::Tensor;
use std::sync::Arc;

const IMAGE_COUNT: usize = 7;
/// The error of a tensor with a smaller Euclidean norm, such as a frozen weight's update, is relative to this.
const MIN_NORM: f64 = 1e-6;
/// The most by which a model's probabilities on a GPU may differ from the CPU's.
const MAX_PROBABILITY_ERROR: f32 = 0.01;

/// Bounds on the relative error.
#[derive(Clone, Copy)]
pub struct SelfTestTolerances {
    pub forward: f64,
    /// Rounding may move a pool's argmax or a ReLU's sign, and with it a whole term of a gradient.
    pub backward: f64,
}

impl SelfTestTolerances {
    pub fn for_precision(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self { forward: 1e-3, backward: 0.05 },
            Precision::F16 => Self { forward: 1e-2, backward: 0.25 },
        }
    }
}

/// What a workload computed, by name.
#[derive(Default)]
pub struct Probe {
    forward: Vec<(&'static str, Vec<f32>)>,
    /// Each parameter's gradient and update, and each statistic's update.
    backward: Vec<(String, Vec<f32>)>,
    probabilities: Vec<f32>,
}

/// A probe whose results are still on the device.
pub struct PendingProbe<'a> {
    batch: Tensor<4>,
    logits: Tensor<2>,
    details: PendingDetails<'a>,
}

enum PendingDetails<'a> {
    Training { before: Weights, steps: Vec<PendingStep> },
    Inference(&'a ModelFile),
}

/// One training step from the probe's initial weights.
struct PendingStep {
    loss: Tensor<1>,
    network: Network,
    velocity: Network,
}

impl Probe {
    pub fn run_on_cpu(workload: Workload) -> Result<Self> {
        let isa =
            Isa::supported().into_iter().find(|isa| isa.value_bytes() == 4).expect("the portable kernels are f32");
        Self::run(&Engine::Cpu(Arc::new(Cpu::with(isa))), workload)
    }

    /// Queues the workload without waiting for it. Training takes only the network's shape from its settings.
    pub fn launch<'a>(engine: &Engine, workload: Workload<'a>) -> PendingProbe<'a> {
        match workload {
            Workload::Training { plan, class_count } => launch_training_steps(engine, plan, class_count),
            Workload::Inference(model) => {
                let (images, augmentations) = (
                    generate_noise(model.card.size, IMAGE_COUNT),
                    Vec::from_iter((0..IMAGE_COUNT).map(AugmentParams::identity)),
                );
                let batch = engine
                    .upload_dataset(&images, model.card.normalisation)
                    .render_batch(&augmentations, model.card.size);
                let logits =
                    Network::new(engine, &model.card.architecture, model.weights.clone()).infer(engine, batch.clone());
                PendingProbe { batch, logits, details: PendingDetails::Inference(model) }
            }
        }
    }

    pub fn run(engine: &Engine, workload: Workload) -> Result<Self> {
        let PendingProbe { batch, logits, details } = Self::launch(engine, workload);
        let (class_count, logits) = (logits.dims()[1], engine.read(logits)?);
        let mut probe = Self { forward: vec![("the batch", engine.read(batch)?)], ..Self::default() };
        match details {
            PendingDetails::Training { before, steps } => {
                for PendingStep { loss, network, velocity } in steps {
                    probe.forward.push(("the loss", engine.read(loss)?));
                    // After the first step, the velocity is the gradient.
                    let gradients = velocity.to_weights(engine)?.into_iter();
                    probe
                        .backward
                        .extend(gradients.map(|(name, array)| (format!("the gradient of {name}"), array.values)));
                    for (name, array) in network.to_weights(engine)? {
                        let update =
                            array.values.iter().zip(&before[&name].values).map(|(after, before)| after - before);
                        probe.backward.push((format!("the update of {name}"), update.collect()));
                    }
                }
            }
            PendingDetails::Inference(model) => {
                let rows = logits
                    .chunks(class_count)
                    .flat_map(|row| crate::infer::softmax(row, model.card.temperature(false)));
                probe.probabilities = rows.map(|probability| probability as f32).collect();
            }
        }
        probe.forward.push(("the logits", logits));
        Ok(probe)
    }

    /// Names the first result that is further from `expected` than `tolerances` allow.
    pub fn find_mismatch(&self, expected: &Self, tolerances: SelfTestTolerances) -> Option<String> {
        let compare = |name: &str, actual: &[f32], expected: &[f32], tolerance: f64| {
            let error = compute_relative_error(actual, expected, MIN_NORM / (expected.len() as f64).sqrt());
            (error.is_nan() || error > tolerance).then(|| format!("{name} has a relative error of {error:.1e}"))
        };
        let mut forward = self.forward.iter().zip(&expected.forward);
        let mut backward = self.backward.iter().zip(&expected.backward);
        let mut probability_errors = self.probabilities.iter().zip(&expected.probabilities).map(|(a, b)| (a - b).abs());
        forward
            .find_map(|((name, actual), (_, expected))| compare(name, actual, expected, tolerances.forward))
            .or_else(|| {
                backward
                    .find_map(|((name, actual), (_, expected))| compare(name, actual, expected, tolerances.backward))
            })
            .or_else(|| {
                let error = probability_errors.find(|&error| error > MAX_PROBABILITY_ERROR)?;
                Some(format!("a probability is off by {error:.3}"))
            })
    }
}

fn launch_training_steps<'a>(engine: &Engine, job_plan: &RunPlan, class_count: usize) -> PendingProbe<'a> {
    let (mut config, size) = (Config::default(), job_plan.data.size);
    config.set_architecture(&job_plan.architecture());
    config.data.size = size;
    config.optimizer.kind = job_plan.optimizer.kind;
    config.optimizer.muon_lr = Auto::of(0.2);
    // AdamW's first step is otherwise the gradient's sign, which rounding decides for a gradient near 0.
    (config.optimizer.adamw_lr, config.optimizer.adamw_epsilon) = (0.1, 1.0);
    (config.augment.mixup, config.augment.cutmix) = (job_plan.augment.mixup, job_plan.augment.cutmix);
    // Frozen statistics need no shader of their own, and would not keep random weights' activations in range.
    config.train.norm_momentum = 1.0;
    let plan = config.resolve(DataProfile::TUNED);
    let augment = AugmentConfig { shift: 2, cutout: 2, brightness: 0.1, contrast: 0.1, ..job_plan.augment };
    let augmentations: Vec<_> =
        (0..IMAGE_COUNT).map(|image| AugmentParams::sample(&augment, Framing::whole(size), 0, 0, image)).collect();
    let batch = engine
        .upload_dataset(&generate_noise(size, IMAGE_COUNT), NORMALISATION)
        .render_batch(&augmentations, plan.scale_spatial_size(0.875));

    let mut before = initialise_weights(&plan.architecture(), class_count, 0);
    // Identity weights, like a large cutout, make ties in pool windows, which rounding breaks either way.
    let mut random = Random::new(RandomStream::Probe, &[]);
    for weight in before.values_mut().filter(|array| array.shape.len() == 4) {
        weight.values.iter_mut().for_each(|value| *value += random.sample_symmetric(0.02));
    }
    let labels: Vec<_> = (0..IMAGE_COUNT).map(|image| image % class_count).collect();
    let create_learner = || Learner::new(engine, &plan, before.clone(), create_zeros_like(&before), None);
    // A step with a frozen stem ends its backward pass earlier, with other shaders.
    let steps = Vec::from([1.0, 0.0].map(|stem_scale| {
        let mut learner = create_learner();
        let rates = Rates { scale: 1.0, stem_scale, batch_fraction: 1.0, average: 0.0 };
        let loss = learner.step(batch.clone(), &labels, rates).loss;
        PendingStep { loss, network: learner.network, velocity: learner.velocity }
    }));
    // The initial parameters with the batch's statistics, which keep an untrained network's activations in range.
    let logits =
        Network { params: create_learner().network.params, ..steps[0].network.clone() }.infer(engine, batch.clone());
    PendingProbe { batch, logits, details: PendingDetails::Training { before, steps } }
}
