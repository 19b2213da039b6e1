//! A graph's forward pass, from images to pooled features, over a reused workspace.

use super::algorithm::ConvShape;
use super::batch_norm::{ChannelAffine, ChannelMeans, Sums};
use super::buffer::Buffer;
use super::conv::{ConvScratch, Convolution};
use super::conv_dispatch::run_conv_forward;
use super::fusion::Fusion;
use super::global_pool::GlobalPool;
use super::operand::{AffineMap, Operand, Source};
use super::planes::compute_image_len;
use super::resample::Resample;
use super::simd::Simd;
use crate::graph::{Affine, Conv2d, Graph, INPUT_CHANNELS, MapShape, Op, ParamId, Pointwise, TensorId, Window};

/// Input pixels in the batch that inference chooses its algorithms for.
const INFERENCE_BATCH_PIXELS: usize = 768 * 32 * 32;
/// The feature maps that inference holds at a time: enough images to amortise the weight transforms.
const MAX_INFERENCE_MAP_BYTES: usize = 128 << 20;

pub struct NetworkInputs<'a> {
    pub graph: &'a Graph,
    /// `[batch, 3, size, size]`.
    pub images: &'a [f32],
    pub size: usize,
    /// The flat parameter buffer.
    pub params: &'a [f32],
    /// The flat running statistics, which a frozen batch norm uses in training.
    pub frozen_statistics: &'a [f32],
}

/// What a forward pass saves for the backward pass, and the scratch memory of both.
#[derive(Debug, Default)]
pub struct Workspace {
    /// These two are indexed by [`Fusion::buffer_indices`].
    pub(super) maps: Vec<Buffer>,
    pub(super) argmax_masks: Vec<Buffer>,
    /// The flat statistics that the last forward pass normalised with.
    pub statistics: Vec<f32>,
    pub(super) free_gradients: Vec<Buffer>,
    pub(super) conv_scratch: ConvScratch,
}

/// Builds each node's kernel. `maps` is always [`Workspace::maps`].
pub struct Lowering<'a, S: Simd> {
    pub s: S,
    pub inputs: &'a NetworkInputs<'a>,
    pub batch_size: usize,
    planned_batch_size: usize,
    pub fusion: Fusion,
    /// These two are indexed by [`TensorId`].
    pub shapes: Vec<MapShape>,
    affines: Vec<Vec<ChannelAffine<S>>>,
}

impl<'a, S: Simd> Lowering<'a, S> {
    pub fn new(s: S, inputs: &'a NetworkInputs, is_training: bool) -> Self {
        let shapes = inputs.graph.infer_shapes(inputs.size);
        let batch_size = inputs.images.len() / (INPUT_CHANNELS * shapes[0].area());
        Self {
            s,
            inputs,
            batch_size,
            planned_batch_size: if is_training {
                batch_size
            } else {
                INFERENCE_BATCH_PIXELS.div_ceil(shapes[0].area())
            },
            fusion: Fusion::new(inputs.graph, is_training),
            affines: vec![Vec::new(); shapes.len()],
            shapes,
        }
    }

    fn get_param(&self, id: ParamId) -> &'a [f32] {
        &self.inputs.params[self.inputs.graph.param(id).range()]
    }

    /// Stored vectors in the feature map of the whole batch.
    pub fn compute_map_len(&self, tensor: TensorId) -> usize {
        self.batch_size * compute_image_len::<S>(self.shapes[tensor.0])
    }

    /// The values that each channel of the feature map has in the whole batch.
    pub fn count_pixels(&self, tensor: TensorId) -> f64 {
        (self.batch_size * self.shapes[tensor.0].area()) as f64
    }

    /// Prepares the affine map of the pointwise operation that produces `output`.
    pub fn set_affine(&mut self, output: TensorId, affine: Affine, statistics: &[f32]) {
        self.affines[output.0] = match affine {
            Affine::Identity => Vec::new(),
            Affine::Bias(bias) => ChannelAffine::from_bias(self.s, self.get_param(bias)),
            Affine::BatchNorm(norm) => {
                let (scale, bias) = (norm.scale.map(|scale| self.get_param(scale)), self.get_param(norm.bias));
                ChannelAffine::from_batch_norm(
                    self.s,
                    &statistics[norm.statistics_offset..][..2 * bias.len()],
                    scale,
                    bias,
                )
            }
        };
    }

    fn get_stored<'b>(&self, tensor: TensorId, maps: &'b [Buffer]) -> Option<AffineMap<'b, S>> {
        Some(AffineMap { values: maps[self.fusion.buffer_indices[tensor.0]?].view(), affines: &[] })
    }

    /// The stored `input` of the pointwise operation that produces `output`, with that operation's affine map.
    pub fn get_affine_input<'b>(&'b self, input: TensorId, output: TensorId, maps: &'b [Buffer]) -> AffineMap<'b, S> {
        let stored = self.get_stored(input, maps).expect("the input of a pointwise operation is stored");
        AffineMap { affines: &self.affines[output.0], ..stored }
    }

    /// Reads the feature map from its buffer, or recomputes it if it has none.
    pub fn build_operand<'b>(&'b self, tensor: TensorId, maps: &'b [Buffer]) -> Operand<'b, S> {
        match self.get_stored(tensor, maps) {
            Some(input) => Operand {
                source: Source::Stored { input, residual: None },
                activation: None,
                shape: self.shapes[tensor.0],
            },
            None => self.build_expression(tensor, maps),
        }
    }

    /// Computes the input images or a pointwise operation's output, whether or not it is also stored.
    pub fn build_expression<'b>(&'b self, tensor: TensorId, maps: &'b [Buffer]) -> Operand<'b, S> {
        let (graph, images, shape) = (self.inputs.graph, self.inputs.images, self.shapes[tensor.0]);
        let Some(&Op::Pointwise(Pointwise { input, affine, residual, activation })) = graph.get_producer(tensor) else {
            return Operand { source: Source::Images(images), activation: None, shape };
        };
        let source = match (self.fusion.buffer_indices[input.0], graph.get_producer(input), affine) {
            (None, Some(Op::Conv2d(stem)), Affine::Bias(bias)) => {
                Source::Stem { images, weight: self.get_param(stem.weight), bias: self.get_param(bias) }
            }
            _ => Source::Stored {
                input: self.get_affine_input(input, tensor, maps),
                residual: residual.map(|residual| match self.build_operand(residual, maps) {
                    Operand { source: Source::Stored { input, residual: None }, activation, .. } => (input, activation),
                    _ => unreachable!("any other residual is stored"),
                }),
            },
        };
        Operand { source, activation, shape }
    }

    pub fn build_convolution<'b>(&'b self, conv: &Conv2d, output: TensorId, maps: &'b [Buffer]) -> Convolution<'b, S> {
        let shape = ConvShape::new(conv, [self.shapes[conv.input.0], self.shapes[output.0]], self.batch_size);
        let shape = ConvShape { planned_batch_size: self.planned_batch_size, ..shape };
        Convolution {
            s: self.s,
            shape,
            input: self.build_operand(conv.input, maps),
            weight: self.get_param(conv.weight),
        }
    }

    /// The kernel that stores `output`, which no convolution produces.
    pub fn build_resample<'b>(&'b self, output: TensorId, maps: &'b [Buffer]) -> Resample<'b, S> {
        let (input, window) = match self.inputs.graph.get_producer(output) {
            Some(&Op::MaxPool2d { input, window }) => (self.build_operand(input, maps), window),
            Some(&Op::Subsample { input, stride, .. }) => (self.build_operand(input, maps), Window::padded(1, stride)),
            _ => (self.build_expression(output, maps), Window::padded(1, 1)),
        };
        Resample { input, window, output_shape: self.shapes[output.0], batch_size: self.batch_size }
    }

    pub fn build_global_pool<'b>(&'b self, maps: &'b [Buffer]) -> GlobalPool<'b, S> {
        let head = self.inputs.graph.head;
        GlobalPool { input: self.build_operand(head.input, maps), kind: head.pool, batch_size: self.batch_size }
    }
}

/// Runs as many images at a time as [`MAX_INFERENCE_MAP_BYTES`] allows.
pub fn run_inference<S: Simd>(
    s: S,
    inputs: &NetworkInputs,
    running_statistics: &[f32],
    workspace: &mut Workspace,
) -> Vec<f32> {
    let Lowering { batch_size, fusion, shapes, .. } = Lowering::new(s, inputs, false);
    let mut buffer_lens = vec![0; shapes.len()];
    for (&shape, index) in shapes.iter().zip(fusion.buffer_indices) {
        index.inspect(|&index| buffer_lens[index] = compute_image_len::<S>(shape).max(buffer_lens[index]));
    }
    let map_bytes = batch_size * buffer_lens.iter().sum::<usize>() * size_of::<S::Stored>();
    let chunk_size = batch_size.div_ceil(map_bytes.div_ceil(MAX_INFERENCE_MAP_BYTES).max(1));
    let chunks = inputs.images.chunks(chunk_size * INPUT_CHANNELS * shapes[0].area());
    chunks
        .flat_map(|images| run_forward(s, &NetworkInputs { images, ..*inputs }, Some(running_statistics), workspace))
        .collect()
}

pub fn run_forward<S: Simd>(
    s: S,
    inputs: &NetworkInputs,
    running_statistics: Option<&[f32]>,
    workspace: &mut Workspace,
) -> Vec<f32> {
    let Workspace { maps, argmax_masks, statistics, conv_scratch, .. } = workspace;
    let (graph, is_training) = (inputs.graph, running_statistics.is_none());
    let mut lowering = Lowering::new(s, inputs, is_training);
    let tensor_count = lowering.shapes.len();
    maps.resize_with(tensor_count, Buffer::default);
    argmax_masks.resize_with(tensor_count, Buffer::default);
    *statistics = running_statistics.unwrap_or(inputs.frozen_statistics).into();

    let mut partial_sums: Vec<Vec<Sums<S>>> = vec![Vec::new(); tensor_count];
    for tensor in (0..tensor_count).map(TensorId) {
        let producer = graph.get_producer(tensor);
        if let Some(&Op::Pointwise(Pointwise { input, affine, .. })) = producer {
            if let (Affine::BatchNorm(norm), true) = (affine, is_training)
                && !norm.is_frozen
            {
                let channels = lowering.shapes[input.0].channels;
                let means = ChannelMeans::reduce(&partial_sums[input.0], channels, lowering.count_pixels(input));
                means.write_statistics(&mut statistics[norm.statistics_offset..][..2 * channels]);
            }
            lowering.set_affine(tensor, affine, statistics);
        }
        let Some(buffer_index) = lowering.fusion.buffer_indices[tensor.0] else { continue };
        let mut buffer = std::mem::take(&mut maps[buffer_index]);
        let output = buffer.reserve(lowering.compute_map_len(tensor));
        partial_sums[tensor.0] = match producer {
            Some(Op::Conv2d(conv)) => {
                let argmax = argmax_masks[buffer_index].reserve(if conv.fused_max_pool { output.len() } else { 0 });
                run_conv_forward(&lowering.build_convolution(conv, tensor, maps), conv_scratch, output, argmax)
            }
            _ => lowering.build_resample(tensor, maps).forward(s, output),
        };
        maps[buffer_index] = buffer;
    }
    lowering.build_global_pool(maps).forward(s)
}
