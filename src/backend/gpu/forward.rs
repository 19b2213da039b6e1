//! The forward pass, for training and for inference.

use super::buffers::{bind, count_cubes, count_cubes_for_threads, get_buffer, get_cube_dim};
use super::conv::{ConvNode, FpropEpilogue, MapWithSums};
use super::kernels::batch_norm::batch_norm_statistics;
use super::kernels::head::{LINEAR_OUTPUTS, global_pool_forward, linear_forward};
use super::kernels::layout::images_to_map;
use super::kernels::pointwise::pointwise_forward;
use super::kernels::pool::max_pool_forward;
use super::kernels::vector::pad_channels;
use super::params::{PackedParams, describe_affine};
use super::pass::{FeatureMap, PartialSums, Pass, PointwiseNode, create_subsample_window};
use crate::backend::executor::{Executor, InputGradients, NetworkTensors, Plan, TrainOutput};
use crate::graph::{Affine, GradientMask, Op, TensorId, Window};
use burn::backend::{Cube, TensorMetadata};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;

/// A forward pass and what it leaves for the backward pass.
pub struct Tape {
    pub(super) pass: Pass,
    /// By [`TensorId`]. `None` if it was fused away, or if nothing reads it any more.
    pub(super) maps: Vec<Option<FeatureMap>>,
    /// `[batch][channels + 1]`.
    pub(super) features: Handle,
    /// `None` in inference.
    pub(super) training: Option<TrainingState>,
}

pub(super) struct TrainingState {
    pub batch_statistics: Handle,
    /// By [`TensorId`], whether the backward pass computes that map's gradient.
    pub requires_gradient: Vec<bool>,
}

impl std::fmt::Debug for Tape {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "a forward pass on {:?}", self.pass.gpu)
    }
}

impl Executor for Cube {
    type Tape = Tape;

    fn infer(tensors: NetworkTensors<CubeTensor>, plan: Plan) -> CubeTensor {
        Tape::record(tensors, plan).0
    }

    fn forward(tensors: NetworkTensors<CubeTensor>, plan: Plan) -> (TrainOutput<CubeTensor>, Tape) {
        let (logits, tape) = Tape::record(tensors, plan);
        let statistics = tape.get_training_state().batch_statistics.clone();
        let batch_statistics = tape.pass.gpu.wrap(statistics, [tape.pass.graph.statistics_len()]);
        (TrainOutput { logits, batch_statistics }, tape)
    }

    fn backward(tape: Tape, grad_logits: CubeTensor, mask: &GradientMask) -> InputGradients<CubeTensor> {
        super::backward::run_backward(&tape, &get_buffer(into_contiguous(grad_logits)), mask)
    }
}

impl Tape {
    pub(super) fn get_map(&self, tensor: TensorId) -> &FeatureMap {
        self.maps[tensor.0].as_ref().expect("a feature map is kept until its last use")
    }

    pub(super) fn get_training_state(&self) -> &TrainingState {
        self.training.as_ref().expect("only a training pass has a backward pass")
    }

    /// Returns the logits. With a gradient mask the pass trains, and keeps what those gradients need.
    fn record(tensors: NetworkTensors<CubeTensor>, plan: Plan) -> (CubeTensor, Self) {
        let (gpu, graph) = (plan.engine.as_gpu().expect("GPU tensors come from a GPU engine").clone(), plan.graph);
        let [batch_size, _, input_size, _] = tensors.images.shape().dims();
        let [images, params, running_statistics] = [tensors.images, tensors.params, tensors.running_statistics]
            .map(|tensor| get_buffer(into_contiguous(tensor)));
        let shard_len = batch_size.div_ceil(batch_size.div_ceil(gpu.get_max_shard_len(&graph, input_size).max(1)));
        let shapes = graph.infer_shapes(input_size);
        let mut tape = Self {
            maps: vec![None; shapes.len()],
            features: gpu.allocate_f32(batch_size * (shapes[graph.head.input.0].channels + 1)),
            training: plan.gradient_mask.as_ref().map(|mask| TrainingState {
                batch_statistics: match graph.statistics_len() {
                    // No batch norm writes the placeholder.
                    1 => running_statistics.clone(),
                    len if graph.has_frozen_statistics() => {
                        gpu.launch_axpby(1.0, &running_statistics, 0.0, &running_statistics, len)
                    }
                    len => gpu.allocate_f32(len),
                },
                requires_gradient: graph.find_required_gradients(mask),
            }),
            pass: Pass {
                shards: (0..batch_size)
                    .step_by(shard_len)
                    .map(|start| start..batch_size.min(start + shard_len))
                    .collect(),
                packed: PackedParams::new(&gpu, &graph, &params, &running_statistics),
                shapes,
                params,
                gpu,
                graph,
            },
        };
        tape.maps[TensorId::INPUT.0] = Some(tape.convert_images(&images));
        tape.run_nodes();
        (tape.run_head(), tape)
    }

    fn convert_images(&self, images: &Handle) -> FeatureMap {
        let (pass, gpu) = (&self.pass, &self.pass.gpu);
        pass.create_map(pass.shapes[TensorId::INPUT.0], |shard, map| {
            let (thread_count, range) = pass.describe_images(shard);
            images_to_map::launch(
                &gpu.client,
                count_cubes_for_threads(thread_count),
                get_cube_dim(),
                bind(images),
                bind(map),
                range,
                gpu.bind_bounds_check(),
                gpu.storage().element(),
            );
        })
    }

    fn run_nodes(&mut self) {
        let graph = self.pass.graph.clone();
        let mut sums = vec![None; self.maps.len()];
        for (output, op) in (1..).map(TensorId).zip(&graph.nodes) {
            let (stored, result) = match *op {
                // A convolution's epilogue has computed it.
                _ if self.maps[output.0].is_some() => (output, None),
                Op::Conv2d(op) => {
                    let (stored, result) = self.run_conv(ConvNode { op, output });
                    (stored, Some(result))
                }
                Op::Pointwise(op) => {
                    let node = PointwiseNode { op, output };
                    if self.uses_batch_statistics(node) {
                        let input_sums = sums[op.input.0].get_or_insert_with(|| self.compute_sums(op.input));
                        self.finish_batch_statistics(node, input_sums);
                    }
                    (output, Some(self.run_pointwise(Some(node), op.input, self.needs_sums(output))))
                }
                Op::MaxPool2d { input, window } => (output, Some(self.run_pool(input, output, window))),
                Op::Subsample { input, stride, .. } => {
                    (output, Some(self.run_pool(input, output, create_subsample_window(stride))))
                }
            };
            if let Some(result) = result {
                (self.maps[stored.0], sums[stored.0]) = (Some(result.map), result.sums);
            }
            if self.training.is_none() {
                let is_dead = |&input: &TensorId| {
                    input != graph.head.input && self.pass.find_consumers(input).last() == Some(output)
                };
                op.inputs().filter(is_dead).collect::<Vec<_>>().into_iter().for_each(|input| self.maps[input.0] = None);
            }
        }
    }

    fn uses_batch_statistics(&self, node: PointwiseNode) -> bool {
        self.training.is_some() && matches!(node.op.affine, Affine::BatchNorm(norm) if !norm.is_frozen)
    }

    /// Whether a batch norm needs the statistics of `tensor`.
    fn needs_sums(&self, tensor: TensorId) -> bool {
        let mut consumers = self.pass.find_consumers(tensor).filter_map(|consumer| self.pass.find_pointwise(consumer));
        consumers.any(|node| node.op.input == tensor && self.uses_batch_statistics(node))
    }

    /// Returns the map that was stored: the convolution's, or that of a pointwise node fused into it.
    fn run_conv(&self, node: ConvNode) -> (TensorId, MapWithSums) {
        let requires_gradient =
            |tensor: TensorId| self.training.as_ref().is_some_and(|training| training.requires_gradient[tensor.0]);
        let pointwise = self.pass.find_sole_pointwise_consumer(node.output).filter(|&consumer| {
            let is_residual_ready = consumer.op.residual.is_none_or(|residual| self.maps[residual.0].is_some());
            is_residual_ready && !self.uses_batch_statistics(consumer) && !requires_gradient(consumer.output)
        });
        let stored = pointwise.map_or(node.output, |consumer| consumer.output);
        let epilogue = FpropEpilogue {
            pointwise,
            residual: pointwise.and_then(|consumer| consumer.op.residual).map(|residual| self.get_map(residual)),
            computes_sums: self.needs_sums(stored),
            encodes_argmax: requires_gradient(node.output),
        };
        (stored, self.pass.launch_fprop(node, self.get_map(node.op.input), epilogue))
    }

    /// Without a `node`, copies the input.
    fn run_pointwise(&self, node: Option<PointwiseNode>, input: TensorId, computes_sums: bool) -> MapWithSums {
        let (pass, shape) = (&self.pass, self.pass.shapes[input.0]);
        let residual = node.and_then(|node| node.op.residual).map(|residual| self.get_map(residual));
        let sums = computes_sums
            .then(|| pass.allocate_partial_sums(shape.channels, |shard| pass.count_row_groups(shape, shard)));
        let map = pass.create_map(shape, |shard, output| {
            let (cubes, grid) = pass.create_grid(shape, shard);
            let (partial_sums, groups) = pass.bind_sums(sums.as_ref(), shard);
            let (args, config) = pass.bind_pointwise(node, residual.is_some());
            pointwise_forward::launch(
                &pass.gpu.client,
                cubes,
                get_cube_dim(),
                bind(&self.get_map(input)[shard]),
                pass.bind_optional(residual, shard),
                bind(output),
                partial_sums,
                args,
                grid,
                groups,
                pass.gpu.bind_bounds_check(),
                config,
                config.storage.word(),
            );
        });
        MapWithSums { map, sums }
    }

    /// For a map whose producer cannot sum it.
    fn compute_sums(&self, tensor: TensorId) -> PartialSums {
        self.run_pointwise(None, tensor, true).sums.expect("sums were requested")
    }

    fn finish_batch_statistics(&self, node: PointwiseNode, sums: &PartialSums) {
        let (pass, shape) = (&self.pass, self.pass.shapes[node.output.0]);
        let affine = describe_affine(&pass.graph, node.op.affine).expect("batch norm is an affine map");
        batch_norm_statistics::launch(
            &pass.gpu.client,
            count_cubes(pad_channels(shape.channels) / 4),
            get_cube_dim(),
            bind(&sums.buffer),
            bind(&pass.params),
            bind(&self.get_training_state().batch_statistics),
            bind(&pass.packed.coefficients),
            pass.packed.bind_affine(affine, node.output),
            sums.group_count(),
            ((pass.batch_size() * shape.spatial_size.pow(2)) as f32).recip(),
            pass.gpu.bind_bounds_check(),
        );
    }

    fn run_pool(&self, input: TensorId, output: TensorId, window: Window) -> MapWithSums {
        let (pass, shape) = (&self.pass, self.pass.shapes[output.0]);
        let map = pass.create_map(shape, |shard, pooled| {
            max_pool_forward::launch(
                &pass.gpu.client,
                count_cubes_for_threads(pass.count_elements(shape, shard)),
                get_cube_dim(),
                bind(&self.get_map(input)[shard]),
                bind(pooled),
                pass.describe_pool([input, output], window, shard),
                pass.gpu.bind_bounds_check(),
                pass.gpu.storage().element(),
            );
        });
        MapWithSums { map, sums: None }
    }

    fn run_head(&self) -> CubeTensor {
        let (pass, gpu) = (&self.pass, &self.pass.gpu);
        for (shard, map) in self.get_map(pass.graph.head.input).iter().enumerate() {
            let (thread_count, shape) = pass.describe_global_pool(shard);
            global_pool_forward::launch(
                &gpu.client,
                count_cubes_for_threads(thread_count),
                get_cube_dim(),
                bind(map),
                bind(&self.features),
                shape,
                gpu.bind_bounds_check(),
                gpu.storage().element(),
            );
        }
        let (batch_size, class_count) = (pass.batch_size(), pass.graph.class_count());
        let logits = gpu.allocate_f32(batch_size * class_count);
        linear_forward::launch(
            &gpu.client,
            count_cubes((batch_size * class_count).div_ceil(LINEAR_OUTPUTS)),
            get_cube_dim(),
            bind(&self.features),
            bind(&pass.params),
            bind(&logits),
            pass.describe_linear(),
            gpu.bind_bounds_check(),
        );
        gpu.wrap(logits, [batch_size, class_count])
    }
}
