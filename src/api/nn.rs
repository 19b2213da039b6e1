//! Networks on the tuned CPU kernels, as a Burn [`Module`] for a training loop of your own.
//!
//! ```
//! use cifar::burn::{module::Module, tensor::Tensor};
//! use cifar::nn::{Activation, GraphBuilder};
//!
//! let (mut net, x) = GraphBuilder::new();
//! let x = net.conv2d(x, 16, 3, 1);
//! let x = net.batch_norm(x, None, Some(Activation::Relu));
//! let branch = net.conv2d(x, 16, 3, 1);
//! let x = net.batch_norm(branch, Some(x), Some(Activation::Relu));
//! let network = net.finish(x, 10, 0)?.train();
//!
//! let images = Tensor::<4>::ones([2, 3, 8, 8], &network.device().autodiff()).require_grad();
//! let gradients = network.forward(images.clone())?.sum().backward();
//! assert_eq!(images.grad(&gradients).unwrap().dims(), [2, 3, 8, 8]);
//! # anyhow::Ok(())
//! ```

pub use crate::graph::Activation;

use crate::backend::{Engine, TrackedForward};
use crate::config::Settings;
use crate::error::usage;
use crate::graph::{self, Graph, INPUT_CHANNELS, Op, Pointwise, TensorId, Window};
use crate::model::{self, initialise_graph};
use crate::models::{Layer, MAX_SIZE};
use anyhow::Result;
use burn::module::{Flag, Module, Param, RunningState};
use burn::tensor::{Device, Tensor};
use std::sync::Arc;

/// The weight of a batch in the running statistics, as in PyTorch.
const NORM_MOMENTUM: f64 = 0.1;

/// A network from images to logits. Its parameters are one flat tensor, which suits element-wise optimisers.
///
/// After [`Module::train`], batch norm uses each batch's statistics and updates its running ones. A new network, and
/// one from [`Module::valid`], uses the running statistics. In both modes, images under autodiff get their gradient.
#[derive(Module, Debug)]
pub struct Network {
    params: Param<Tensor<1>>,
    running_statistics: RunningState<Tensor<1>>,
    training: Param<Flag>,
    #[module(skip)]
    graph: Arc<Graph>,
    #[module(skip)]
    engine: Engine,
}

impl Network {
    /// The network under `model` in `settings`, with random weights from its `seed`.
    pub fn new(settings: &Settings, class_count: usize) -> Result<Self> {
        let config = settings.to_config()?;
        Self::initialise(config.architecture().build_graph(check_class_count(class_count)?), config.seed)
    }

    fn initialise(graph: Graph, seed: u64) -> Result<Self> {
        let (engine, weights) = (Engine::cpu()?, initialise_graph(&graph, seed));
        Ok(Self::wrap(model::Network::from_graph(&engine, Arc::new(graph), weights), engine))
    }

    pub(super) fn wrap(model::Network { graph, params, running_statistics }: model::Network, engine: Engine) -> Self {
        let (params, running_statistics) = (Param::from_tensor(params), RunningState::new(running_statistics));
        Self { params, running_statistics, training: Param::from_bool(true), graph, engine }
    }

    /// The device that input tensors must be on: Burn's ndarray CPU device, without autodiff.
    pub fn device(&self) -> Device {
        self.engine.create_tensor(Vec::new(), [0]).device()
    }

    /// Maps normalised images, `[batch, 3, size, size]`, to logits, `[batch, classes]`.
    pub fn forward(&self, images: Tensor<4>) -> Result<Tensor<2>> {
        self.check_input(&images)?;
        let (params, statistics) = (self.params.val(), self.running_statistics.value_sync().without_autodiff());
        if !images.is_autodiff() && !params.is_autodiff() {
            return Ok(self.engine.infer(&self.graph, images, params, statistics));
        }
        let (mut graph, is_training) = (self.graph.clone(), params.is_autodiff() && self.training.is_enabled());
        if !is_training {
            Arc::make_mut(&mut graph).freeze_statistics();
        }
        let trainable = vec![params.is_require_grad(); graph.params.len()];
        let TrackedForward { logits, batch_statistics, .. } =
            self.engine.forward(&graph, images, params, statistics.clone(), &trainable);
        if is_training {
            let updated = self.engine.axpby(1.0 - NORM_MOMENTUM, statistics, NORM_MOMENTUM, batch_statistics);
            self.running_statistics.update(updated);
        }
        Ok(logits)
    }

    fn check_input(&self, images: &Tensor<4>) -> Result<()> {
        let (shape @ [batch_size, channels, size, width], graph) = (images.dims(), &self.graph);
        let sizes = graph.compute_min_input_size()..=MAX_SIZE;
        if batch_size == 0 || channels != INPUT_CHANNELS || width != size || !sizes.contains(&size) {
            return Err(usage!("images of shape {shape:?} must be [batch, 3, size, size], with size in {sizes:?}"));
        }
        if images.device().without_autodiff() != self.device() || images.dtype() != burn::tensor::DType::F32 {
            return Err(usage!("images must be f32 tensors on Network::device"));
        }
        let shapes = graph.infer_shapes(size);
        for op in &graph.nodes {
            if let Op::Pointwise(Pointwise { input, residual: Some(residual), .. }) = *op
                && let [input, residual] = [input, residual].map(|tensor| shapes[tensor.0].spatial_size)
                && input != residual
            {
                return Err(usage!(
                    "for images of size {size}, a residual of size {residual} is added to a feature map of size {input}"
                ));
            }
        }
        Ok(())
    }
}

fn check_class_count(class_count: usize) -> Result<usize> {
    if class_count == 0 { Err(usage!("class_count must be at least 1")) } else { Ok(class_count) }
}

/// The output of an operation of one [`GraphBuilder`].
#[derive(Clone, Copy, Debug)]
pub struct FeatureMap(TensorId);

/// Builds a [`Network`] from operations. [`finish`](Self::finish) reports the first invalid one.
pub struct GraphBuilder {
    builder: graph::GraphBuilder,
    /// By [`TensorId`], whether an operation reads that feature map.
    is_read: Vec<bool>,
    error: Option<String>,
}

impl GraphBuilder {
    /// An empty graph, and its input images.
    pub fn new() -> (Self, FeatureMap) {
        (Self { builder: Default::default(), is_read: vec![false], error: None }, FeatureMap(TensorId::INPUT))
    }

    /// A convolution without a bias, padded by `kernel_size / 2`.
    pub fn conv2d(&mut self, input: FeatureMap, channels: usize, kernel_size: usize, stride: usize) -> FeatureMap {
        let (window, kernel_size, stride) = (Window::padded(kernel_size, stride), Some(kernel_size), Some(stride));
        self.add_operation(&[input], |builder, name| {
            Layer::Conv { channels, kernel_size, stride, padding: None, bias: false }.validate()?;
            Ok(builder.conv2d(name, input.0, channels, window))
        })
    }

    /// `activation(batch_norm(input) + residual)`, as one fused operation.
    pub fn batch_norm(
        &mut self,
        input: FeatureMap,
        residual: Option<FeatureMap>,
        activation: Option<Activation>,
    ) -> FeatureMap {
        self.add_operation(&Vec::from_iter(residual.into_iter().chain([input])), |builder, name| {
            let [channels, residual_channels] = [input, residual.unwrap_or(input)].map(|x| builder.get_channels(x.0));
            if channels != residual_channels {
                return Err(format!("adds a residual of {residual_channels} channels to {channels} channels"));
            }
            let mut operation = builder.batch_norm(name, input.0);
            if let Some(residual) = residual {
                operation = operation.add_residual(residual.0);
            }
            Ok(match activation {
                Some(activation) => operation.activate(activation),
                None => operation.finish(),
            })
        })
    }

    /// A max-pool without padding.
    pub fn max_pool2d(&mut self, input: FeatureMap, kernel_size: usize, stride: usize) -> FeatureMap {
        self.add_operation(&[input], |builder, _| {
            Layer::MaxPool { kernel_size: Some(kernel_size), stride: Some(stride), padding: None }.validate()?;
            Ok(builder.max_pool2d(input.0, Window { kernel_size, stride, padding: 0 }))
        })
    }

    /// Ends the graph with a global average pool and a linear layer, and initialises its weights from `seed`.
    pub fn finish(mut self, input: FeatureMap, class_count: usize, seed: u64) -> Result<Network> {
        let operation_count = self.is_read.len() - 1;
        self.add_operation(&[input], |_, _| Ok(input.0));
        if let Some(error) = self.error {
            return Err(usage!("{error}"));
        }
        if let Some(index) = self.is_read[..=operation_count].iter().position(|is_read| !is_read) {
            return Err(usage!("nothing reads the output of operation {index}; remove it"));
        }
        Network::initialise(self.builder.finish_with_linear("fc", input.0, check_class_count(class_count)?), seed)
    }

    /// Operations are numbered from 1, as their outputs are. After an error, it adds nothing.
    fn add_operation(
        &mut self,
        inputs: &[FeatureMap],
        add: impl FnOnce(&mut graph::GraphBuilder, &str) -> Result<TensorId, String>,
    ) -> FeatureMap {
        let number = self.is_read.len();
        let result = match self.error {
            Some(_) => return inputs[0],
            None if inputs.iter().any(|input| input.0.0 >= number) => Err("reads another graph's feature map".into()),
            None => add(&mut self.builder, &format!("layers.{number}")),
        };
        match result {
            Ok(output) => {
                inputs.iter().for_each(|input| self.is_read[input.0.0] = true);
                self.is_read.push(false);
                FeatureMap(output)
            }
            Err(problem) => {
                self.error = Some(format!("operation {number} {problem}"));
                inputs[0]
            }
        }
    }
}
