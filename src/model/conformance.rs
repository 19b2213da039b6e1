//! Compares any engine with the reference executor, which runs in f64.

pub use super::comparison::compute_relative_error;
use super::comparison::compute_rms;
use super::init::initialise_graph;
use super::{Network, Weights};
use crate::backend::Engine;
use crate::graph::{GradientMask, Graph, TensorId, random::generate_graph};
use crate::reference;
use burn::tensor::activation::log_softmax;
use burn::tensor::{FloatDType, Tensor};
use std::ops::Range;
use std::sync::Arc;

const LABEL_SMOOTHING: f64 = 0.1;

/// Limits on the Euclidean norm of an error, relative to that of the expected tensor.
#[derive(Clone, Copy)]
pub struct Tolerances {
    /// For logits, the loss and batch statistics.
    pub values: f64,
    pub gradients: f64,
}

/// Checks the graph of each seed. An engine that rounds to 16 bits needs `is_smooth`: see [`generate_graph`].
pub fn assert_random_graphs_match_reference(
    engine: &Engine,
    seeds: Range<u64>,
    is_smooth: bool,
    tolerances: Tolerances,
) {
    for seed in seeds {
        let case = TestCase::generate(seed, is_smooth);
        case.assert_close(engine, &case.run(engine), &case.run_reference(&|_, map| map), tolerances);
    }
}

/// A graph with random tensors.
pub struct TestCase {
    pub graph: Arc<Graph>,
    /// That of the images.
    pub shape: [usize; 4],
    pub images: Vec<f32>,
    pub mask: GradientMask,
    weights: Weights,
    labels: Vec<usize>,
    seed: u64,
}

#[derive(Clone, PartialEq)]
pub struct Outputs {
    pub inference_logits: Vec<f32>,
    pub logits: Vec<f32>,
    pub loss: Vec<f32>,
    pub batch_statistics: Vec<f32>,
    /// Empty unless the mask requires it.
    pub grad_images: Vec<f32>,
    pub grad_params: Vec<f32>,
}

impl TestCase {
    /// Requires every gradient.
    pub fn new(graph: Graph, batch_size: usize, size: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut weights = initialise_graph(&graph, seed);
        // Constant vectors would hide a swapped channel, and Dirac weights make ties in pool windows.
        for array in weights.values_mut() {
            let amplitude = if array.shape.len() == 1 { 1.0 } else { 0.1 };
            array.values.iter_mut().for_each(|value| *value += amplitude * (rng.f32() - 0.5));
        }
        Self {
            shape: [batch_size, 3, size, size],
            images: (0..batch_size * 3 * size * size).map(|_| 3.0 * (rng.f32() - 0.5)).collect(),
            mask: GradientMask { input: true, params: vec![true; graph.params.len()] },
            labels: (0..batch_size).map(|_| rng.usize(..graph.class_count())).collect(),
            graph: Arc::new(graph),
            weights,
            seed,
        }
    }

    /// A random graph. Every third seed requires only some of the gradients.
    pub fn generate(seed: u64, is_smooth: bool) -> Self {
        let ((graph, size), mut rng) = (generate_graph(seed, is_smooth), fastrand::Rng::with_seed(!seed));
        let mut case = Self::new(graph, rng.usize(3..=6), size, seed);
        if seed % 3 == 2 {
            case.mask = GradientMask { input: false, params: case.mask.params.iter().map(|_| rng.bool()).collect() };
        }
        case
    }

    pub fn load_network(&self, engine: &Engine) -> Network {
        Network::from_graph(engine, self.graph.clone(), self.weights.clone())
    }

    /// Runs inference, and then a training pass.
    pub fn run(&self, engine: &Engine) -> Outputs {
        let (network, images) = (self.load_network(engine), engine.create_tensor(self.images.clone(), self.shape));
        let inference_logits = engine.read(network.infer(engine, images.clone())).unwrap();
        let images = images.autodiff().set_require_grad(self.mask.input);
        let tracked = network.forward_tracked(engine, images.clone(), &self.mask.params);
        let loss = engine.cross_entropy(tracked.logits.clone(), &self.labels, LABEL_SMOOTHING, None).loss;
        let gradients = loss.backward();
        Outputs {
            inference_logits,
            logits: engine.read(tracked.logits.without_autodiff()).unwrap(),
            loss: engine.read(loss.without_autodiff()).unwrap(),
            batch_statistics: engine.read(tracked.batch_statistics).unwrap(),
            grad_images: images.grad(&gradients).map_or(Vec::new(), |gradient| engine.read(gradient).unwrap()),
            grad_params: engine.read(tracked.params.grad(&gradients).unwrap()).unwrap(),
        }
    }

    /// `hook` is that of [`reference::forward`], for the training pass.
    pub fn run_reference(&self, hook: &dyn Fn(TensorId, Tensor<4>) -> Tensor<4>) -> Outputs {
        let Network { graph, params, running_statistics } = self.load_network(&Engine::cpu().unwrap());
        let [params, running_statistics] = [params, running_statistics].map(|tensor| tensor.cast(FloatDType::F64));
        let images = to_f64_tensor(self.images.clone(), self.shape);
        let inference =
            reference::forward(&graph, images.clone(), params.clone(), running_statistics.clone(), false, &|_, map| {
                map
            });

        let (images, params) = (images.autodiff().require_grad(), params.autodiff().require_grad());
        let training =
            reference::forward(&graph, images.clone(), params.clone(), running_statistics.autodiff(), true, hook);
        let class_count = graph.class_count();
        let one_hot =
            self.labels.iter().flat_map(|&label| (0..class_count).map(move |class| f32::from(class == label)));
        let targets = to_f64_tensor(one_hot.collect(), training.logits.dims()) * (1.0 - LABEL_SMOOTHING)
            + LABEL_SMOOTHING / class_count as f64;
        let loss = -(log_softmax(training.logits.clone(), 1) * targets.autodiff()).sum();
        let gradients = loss.backward();
        Outputs {
            inference_logits: to_values(inference.logits),
            logits: to_values(training.logits),
            loss: to_values(loss),
            batch_statistics: training.statistics.into_iter().flat_map(to_values).collect(),
            grad_images: to_values(images.grad(&gradients).unwrap()),
            grad_params: to_values(params.grad(&gradients).unwrap()),
        }
    }

    pub fn assert_close(&self, engine: &Engine, actual: &Outputs, expected: &Outputs, tolerances: Tolerances) {
        let check = |name: &str, actual: &[f32], expected: &[f32], min_rms: f64, tolerance: f64| {
            let error = compute_relative_error(actual, expected, min_rms);
            let (kernels, Self { seed, shape, graph, .. }) = (engine.describe_kernels(), self);
            assert!(
                error < tolerance,
                "{kernels}, seed {seed}: {name} has error {error:.1e} for {shape:?} in {graph:?}"
            );
        };
        check("inference logits", &actual.inference_logits, &expected.inference_logits, 0.0, tolerances.values);
        check("logits", &actual.logits, &expected.logits, 0.0, tolerances.values);
        check("loss", &actual.loss, &expected.loss, 0.0, tolerances.values);
        if !self.graph.statistics.is_empty() {
            check("batch statistics", &actual.batch_statistics, &expected.batch_statistics, 0.0, tolerances.values);
        }
        if self.mask.input {
            check("input gradient", &actual.grad_images, &expected.grad_images, 0.0, tolerances.gradients);
        }
        // A gradient that cancels to zero, as that of a bias before a batch norm does, keeps the rounding error of its terms.
        let min_rms = 0.25 * compute_rms(expected.grad_params.iter().copied());
        for (param, _) in self.graph.params.iter().zip(&self.mask.params).filter(|(_, is_required)| **is_required) {
            let [actual, expected] = [actual, expected].map(|outputs| &outputs.grad_params[param.range()]);
            check(&format!("gradient of {}", param.name), actual, expected, min_rms, tolerances.gradients);
        }
    }
}

/// A CPU tensor for the reference executor.
pub fn to_f64_tensor<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
    Engine::cpu().unwrap().create_tensor(values, shape).cast(FloatDType::F64)
}

/// The values of a CPU tensor of the reference executor.
pub fn to_values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    Engine::cpu().unwrap().read(tensor.without_autodiff().cast(FloatDType::F32)).unwrap()
}
