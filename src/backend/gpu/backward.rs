//! The backward pass: one sweep over the nodes in reverse.

use super::buffers::{bind, count_cubes, count_cubes_for_threads, get_cube_dim};
use super::conv::{ConvNode, MapWithSums, PointwiseInputs, WgradMaps};
use super::forward::Tape;
use super::kernels::batch_norm::{BackwardStagesLaunch, affine_backward, batch_norm_backward};
use super::kernels::head::{LINEAR_OUTPUTS, head_dgrad, linear_wgrad};
use super::kernels::layout::map_to_images;
use super::kernels::pointwise::{COEFFICIENT_COUNT, pointwise_backward};
use super::kernels::pool::max_pool_backward;
use super::kernels::vector::pad_channels;
use super::params::describe_affine;
use super::pass::{FeatureMap, PartialSums, Pass, PointwiseNode, create_subsample_window};
use super::split_k::SplitKWorkspace;
use crate::backend::executor::InputGradients;
use crate::graph::{Affine, GradientMask, INPUT_CHANNELS, MapShape, Op, TensorId, Window};
use burn_cubecl::tensor::CubeTensor;
use cubecl::server::Handle;

/// What is known of a map's gradient. The later forms arise where a consumer fuses the first stage of
/// the producer's backward pass.
enum Gradient {
    /// The sum of the consumers' contributions so far.
    Output(FeatureMap),
    /// For a pointwise node, the gradient of its activation's argument.
    Preactivation(MapWithSums),
    /// For a convolution with a fused pool, the gradient of its output before the pool.
    Unpooled(FeatureMap),
}

struct BackwardPass<'a> {
    tape: &'a Tape,
    pass: &'a Pass,
    mask: &'a GradientMask,
    /// By [`TensorId`].
    gradients: Vec<Option<Gradient>>,
    grad_params: Handle,
}

pub fn run_backward(tape: &Tape, grad_logits: &Handle, mask: &GradientMask) -> InputGradients<CubeTensor> {
    let (pass, graph) = (&tape.pass, &tape.pass.graph);
    let grad_params = pass.gpu.allocate_f32(graph.param_len());
    let mut split_k = SplitKWorkspace::new(pass, mask, &grad_params);
    let gradients = pass.shapes.iter().map(|_| None).collect();
    let mut backward = BackwardPass { tape, pass, mask, gradients, grad_params };
    backward.run_head(grad_logits);
    for (index, op) in graph.nodes.iter().enumerate().rev() {
        let output = TensorId(index + 1);
        let Some(gradient) = backward.gradients[output.0].take() else { continue };
        match (op, gradient) {
            (&Op::Conv2d(op), gradient) => backward.run_conv(ConvNode { op, output }, gradient, &mut split_k),
            (&Op::Pointwise(op), gradient) => backward.run_pointwise(PointwiseNode { op, output }, gradient),
            (&Op::MaxPool2d { input, window }, gradient) => backward.run_pool([input, output], window, gradient),
            (&Op::Subsample { input, stride, .. }, gradient) => {
                backward.run_pool([input, output], create_subsample_window(stride), gradient);
            }
        }
    }
    split_k.reduce();
    let images = backward.take_output_gradient(TensorId::INPUT).map(|map| backward.convert_to_images(&map));
    InputGradients { images, params: pass.gpu.wrap(backward.grad_params, [graph.param_len()]) }
}

impl Gradient {
    fn into_output(self) -> FeatureMap {
        let Self::Output(map) = self else { unreachable!("only a map's last contribution fuses its producer") };
        map
    }
}

impl<'a> BackwardPass<'a> {
    fn requires_gradient(&self, tensor: TensorId) -> bool {
        self.tape.get_training_state().requires_gradient[tensor.0]
    }

    /// Whether `tensor` comes from a convolution with a fused pool whose input needs a gradient. The weight's
    /// gradient alone unpools as it loads.
    fn needs_unpooled_gradient(&self, tensor: TensorId) -> bool {
        matches!(self.pass.get_producer(tensor), Some(Op::Conv2d(conv)) if conv.fused_max_pool && self.requires_gradient(conv.input))
    }

    fn take_output_gradient(&mut self, tensor: TensorId) -> Option<FeatureMap> {
        self.gradients[tensor.0].take().map(Gradient::into_output)
    }

    /// Adds one consumer's contribution to the gradient of `tensor`.
    fn accumulate(&mut self, tensor: TensorId, contribution: FeatureMap) {
        let total = match self.take_output_gradient(tensor) {
            Some(addend) => self.launch_input_gradient(tensor, &contribution, None, Some(&addend), false),
            None => contribution,
        };
        self.gradients[tensor.0] = Some(Gradient::Output(total));
    }

    fn run_head(&mut self, grad_logits: &Handle) {
        let (pass, gpu, input) = (self.pass, &self.pass.gpu, self.pass.graph.head.input);
        let output_count = (pass.shapes[input.0].channels + 1) * pass.graph.class_count();
        linear_wgrad::launch(
            &gpu.client,
            count_cubes(output_count.div_ceil(LINEAR_OUTPUTS)),
            get_cube_dim(),
            bind(&self.tape.features),
            bind(grad_logits),
            bind(&self.grad_params),
            pass.describe_linear(),
            gpu.bind_bounds_check(),
        );
        if !self.requires_gradient(input) {
            return;
        }
        let gradient = pass.create_map(pass.shapes[input.0], |shard, grad_map| {
            let (thread_count, shape) = pass.describe_global_pool(shard);
            head_dgrad::launch(
                &gpu.client,
                count_cubes_for_threads(thread_count),
                get_cube_dim(),
                bind(&self.tape.get_map(input)[shard]),
                bind(&pass.params),
                bind(grad_logits),
                bind(grad_map),
                shape,
                pass.describe_linear(),
                gpu.bind_bounds_check(),
                gpu.storage().element(),
            );
        });
        self.accumulate(input, gradient);
    }

    fn run_conv(&mut self, node: ConvNode, gradient: Gradient, split_k: &mut SplitKWorkspace) {
        let input = node.op.input;
        let needs_unpooled = self.needs_unpooled_gradient(node.output);
        let grad_output = match gradient {
            Gradient::Unpooled(map) => map,
            pooled if needs_unpooled => {
                self.launch_input_gradient(node.output, &pooled.into_output(), None, None, true)
            }
            gradient => gradient.into_output(),
        };
        if self.mask.params[node.op.weight.0] {
            let pooled_output = (node.op.fused_max_pool && !needs_unpooled).then(|| self.tape.get_map(node.output));
            split_k.launch_wgrad(
                node,
                WgradMaps { input: self.tape.get_map(input), grad_output: &grad_output, pooled_output },
            );
        }
        if self.requires_gradient(input) {
            let is_last_contribution = self.pass.find_consumers(input).next() == Some(node.output);
            let pointwise = self.pass.find_pointwise(input).filter(|_| is_last_contribution);
            let (addend, inputs) = (self.take_output_gradient(input), pointwise.map(|node| self.get_inputs(node)));
            let result = self.pass.launch_dgrad(node, &grad_output, addend.as_ref(), inputs);
            self.gradients[input.0] =
                Some(if pointwise.is_some() { Gradient::Preactivation(result) } else { Gradient::Output(result.map) });
        }
    }

    fn get_inputs(&self, node: PointwiseNode) -> PointwiseInputs<'a> {
        let residual = node.op.residual.filter(|_| node.op.activation.is_some());
        PointwiseInputs {
            node,
            input: self.tape.get_map(node.op.input),
            residual: residual.map(|residual| self.tape.get_map(residual)),
            computes_sums: node.op.affine != Affine::Identity,
        }
    }

    fn run_pointwise(&mut self, node: PointwiseNode, gradient: Gradient) {
        let (input, is_identity) = (node.op.input, node.op.affine == Affine::Identity && node.op.activation.is_none());
        let MapWithSums { map: gradient, sums } = match gradient {
            Gradient::Preactivation(result) => result,
            gradient if is_identity => MapWithSums { map: gradient.into_output(), sums: None },
            gradient => self.launch_activation_backward(self.get_inputs(node), &gradient.into_output()),
        };
        let grad_coefficients = sums.map(|sums| self.launch_affine_backward(node, &sums));
        if let Some(residual) = node.op.residual.filter(|&residual| self.requires_gradient(residual)) {
            self.accumulate(residual, gradient.clone());
        }
        if !self.requires_gradient(input) {
            return;
        }
        let Some(grad_coefficients) = grad_coefficients.filter(|_| matches!(node.op.affine, Affine::BatchNorm(_)))
        else {
            return self.accumulate(input, gradient);
        };
        let unpools = self.needs_unpooled_gradient(input) && self.pass.find_sole_pointwise_consumer(input).is_some();
        let addend = self.take_output_gradient(input);
        let map = self.launch_input_gradient(input, &gradient, Some(&grad_coefficients), addend.as_ref(), unpools);
        self.gradients[input.0] = Some(if unpools { Gradient::Unpooled(map) } else { Gradient::Output(map) });
    }

    fn launch_activation_backward(&self, inputs: PointwiseInputs, grad_output: &FeatureMap) -> MapWithSums {
        let (pass, shape) = (self.pass, self.pass.shapes[inputs.node.output.0]);
        let allocate_sums = || pass.allocate_partial_sums(shape.channels, |shard| pass.count_row_groups(shape, shard));
        let sums = inputs.computes_sums.then(allocate_sums);
        let map = pass.create_map(shape, |shard, gradient| {
            let (cubes, grid) = pass.create_grid(shape, shard);
            let (partial_sums, groups) = pass.bind_sums(sums.as_ref(), shard);
            let (args, config) = pass.bind_pointwise(Some(inputs.node), inputs.residual.is_some());
            pointwise_backward::launch(
                &pass.gpu.client,
                cubes,
                get_cube_dim(),
                bind(&grad_output[shard]),
                bind(&inputs.input[shard]),
                pass.bind_optional(inputs.residual, shard),
                bind(gradient),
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

    /// Stores the gradients of the node's parameters, and returns the coefficients of its input's gradient.
    fn launch_affine_backward(&self, node: PointwiseNode, sums: &PartialSums) -> Handle {
        let (pass, shape) = (self.pass, self.pass.shapes[node.output.0]);
        let affine = describe_affine(&pass.graph, node.op.affine).expect("only an affine map has sums");
        let grad_coefficients = pass.gpu.allocate_f32(COEFFICIENT_COUNT * pad_channels(shape.channels));
        // Frozen statistics do not depend on the batch, so the means of the gradient drop out.
        let is_frozen = matches!(node.op.affine, Affine::BatchNorm(norm) if norm.is_frozen);
        affine_backward::launch(
            &pass.gpu.client,
            count_cubes(pad_channels(shape.channels) / 4),
            get_cube_dim(),
            bind(&sums.buffer),
            bind(&pass.params),
            bind(&self.tape.get_training_state().batch_statistics),
            bind(&self.grad_params),
            bind(&grad_coefficients),
            pass.packed.bind_affine(affine, node.output),
            sums.group_count(),
            if is_frozen { 0.0 } else { ((pass.batch_size() * shape.spatial_size.pow(2)) as f32).recip() },
            pass.gpu.bind_bounds_check(),
        );
        grad_coefficients
    }

    /// Takes `gradient` through the optional stages of [`batch_norm_backward`], for the map `tensor`.
    fn launch_input_gradient(
        &self,
        tensor: TensorId,
        gradient: &FeatureMap,
        grad_coefficients: Option<&Handle>,
        grad_addend: Option<&FeatureMap>,
        unpools: bool,
    ) -> FeatureMap {
        let (pass, gpu, shape) = (self.pass, &self.pass.gpu, self.pass.shapes[tensor.0]);
        let output_shape = MapShape { spatial_size: shape.spatial_size << u32::from(unpools), ..shape };
        pass.create_map(output_shape, |shard, grad_input| {
            let (cubes, grid) = pass.create_grid(shape, shard);
            batch_norm_backward::launch(
                &gpu.client,
                cubes,
                get_cube_dim(),
                bind(&gradient[shard]),
                bind(&self.tape.get_map(tensor)[shard]),
                pass.bind_optional(grad_addend, shard),
                bind(grad_coefficients.unwrap_or(&gpu.unused_input)),
                bind(grad_input),
                grid,
                BackwardStagesLaunch::new(
                    grad_coefficients.is_some().into(),
                    grad_addend.is_some().into(),
                    unpools.into(),
                ),
                shape.spatial_size,
                pass.shards[shard].len(),
                gpu.bind_bounds_check(),
                gpu.storage(),
                gpu.storage().word(),
            );
        })
    }

    fn run_pool(&mut self, [input, output]: [TensorId; 2], window: Window, gradient: Gradient) {
        let (pass, shape, grad_output) = (self.pass, self.pass.shapes[input.0], gradient.into_output());
        let contribution = pass.create_map(shape, |shard, grad_input| {
            max_pool_backward::launch(
                &pass.gpu.client,
                count_cubes_for_threads(pass.count_elements(shape, shard)),
                get_cube_dim(),
                bind(&self.tape.get_map(input)[shard]),
                bind(&grad_output[shard]),
                bind(grad_input),
                pass.describe_pool([input, output], window, shard),
                pass.gpu.bind_bounds_check(),
                pass.gpu.storage().element(),
            );
        });
        self.accumulate(input, contribution);
    }

    fn convert_to_images(&self, map: &FeatureMap) -> CubeTensor {
        let (pass, gpu, size) = (self.pass, &self.pass.gpu, self.pass.shapes[TensorId::INPUT.0].spatial_size);
        let shape = [pass.batch_size(), INPUT_CHANNELS, size, size];
        let images = gpu.allocate_f32(shape.iter().product());
        for (shard, map) in map.iter().enumerate() {
            let (thread_count, range) = pass.describe_images(shard);
            map_to_images::launch(
                &gpu.client,
                count_cubes_for_threads(thread_count),
                get_cube_dim(),
                bind(map),
                bind(&images),
                range,
                gpu.bind_bounds_check(),
                gpu.storage().element(),
            );
        }
        gpu.wrap(images, shape)
    }
}
