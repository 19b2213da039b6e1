//! A network as a static graph of fused operations. It knows nothing of Burn or of any device.
//!
//! Feature maps are square. All parameters of a network lie in one flat f32 buffer, and all batch
//! norm statistics in another, so the network is one autodiff operation with two parents (the
//! images and the parameters) and an optimiser step is one call.

mod builder;
mod cost;
mod freeze;
#[cfg(test)]
pub mod random;
mod summary;

pub use builder::{BatchNormNames, GraphBuilder, PointwiseBuilder};

use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Added to the variance in batch norm.
pub const NORM_EPSILON: f32 = 1e-5;

/// Channels of [`TensorId::INPUT`].
pub const INPUT_CHANNELS: usize = 3;

/// A feature map: the input images, or the output of node `index - 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TensorId(pub usize);

impl TensorId {
    pub const INPUT: Self = Self(0);
}

/// An index into [`Graph::params`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParamId(pub usize);

#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    /// In topological order. Every node's output is read by a later node or by the head.
    pub nodes: Vec<Op>,
    pub head: Head,
    /// In the order of the flat parameter buffer, which has no gaps.
    pub params: Vec<ParamSpec>,
    /// In the order of the flat statistics buffer.
    pub statistics: Vec<StatisticSpec>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Conv2d(Conv2d),
    Pointwise(Pointwise),
    /// Padding counts as negative infinity. Ties go to the first pixel in row-major order.
    MaxPool2d {
        input: TensorId,
        window: Window,
    },
    /// He et al.'s parameter-free shortcut: every `stride`th pixel, with zero channels appended up to `out_channels`.
    Subsample {
        input: TensorId,
        stride: usize,
        out_channels: usize,
    },
}

/// The geometry of a convolution or a pooling window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub kernel_size: usize,
    pub stride: usize,
    /// Less than `kernel_size`.
    pub padding: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Conv2d {
    pub input: TensorId,
    /// `[in_channels, kernel_size, kernel_size, out_channels]`.
    pub weight: ParamId,
    pub window: Window,
    /// Follows the convolution with a 2x2 max-pool of stride 2, which drops an odd last row and column.
    pub fused_max_pool: bool,
}

/// `activation(affine(input) + residual)`. A parameter belongs to one node only.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pointwise {
    pub input: TensorId,
    pub affine: Affine,
    pub residual: Option<TensorId>,
    pub activation: Option<Activation>,
}

/// An element-wise non-linearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// The exact form, with the error function.
    Gelu,
    /// `max(x, 0)`.
    Relu,
}

/// A per-channel affine map.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Affine {
    Identity,
    Bias(ParamId),
    BatchNorm(BatchNorm),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchNorm {
    pub scale: Option<ParamId>,
    pub bias: ParamId,
    /// Offset in the flat statistics buffer of the channels' means. Their biased variances follow them.
    pub statistics_offset: usize,
    /// Normalises with the running statistics in training too, and reports them as the batch's.
    pub is_frozen: bool,
}

/// `logits = global_pool(input) * weight / divisor + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    pub input: TensorId,
    pub pool: PoolKind,
    /// `[features, classes]`.
    pub weight: ParamId,
    pub bias: Option<ParamId>,
    pub divisor: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    /// Ties go to the first pixel in row-major order.
    Max,
    Average,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ParamSpec {
    /// The tensor's name in stored files.
    pub name: String,
    pub shape: Vec<usize>,
    /// Offset in the flat parameter buffer.
    pub offset: usize,
    pub init: Init,
    pub role: ParamRole,
    /// Selects the random stream of `init`: the count of parameters and statistics declared earlier.
    pub random_stream: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    Constant(f32),
    /// Uniform between the negative and the positive of this limit.
    Uniform(f32),
    /// For a convolution: the first `in_channels` outputs copy their inputs, and the others are random.
    Dirac,
}

/// Selects a parameter's optimiser and learning rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParamRole {
    /// Never trained.
    Frozen,
    ConvWeight,
    /// The bias after a frozen first convolution. It trains only early in a run.
    StemBias,
    Bias,
    /// A batch norm's scale.
    Scale,
    /// The head's weight or bias.
    Head,
}

/// A batch norm's running mean or running variance.
#[derive(Clone, Debug, PartialEq)]
pub struct StatisticSpec {
    /// The tensor's name in stored files.
    pub name: String,
    /// Its part of the flat statistics buffer.
    pub range: Range<usize>,
    pub initial_value: f32,
}

/// The shape of one image's feature map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MapShape {
    pub channels: usize,
    pub spatial_size: usize,
}

impl ParamSpec {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.shape.iter().product::<usize>()
    }
}

impl MapShape {
    #[inline(always)]
    pub fn area(self) -> usize {
        self.spatial_size * self.spatial_size
    }
}

impl Window {
    /// The window of [`Conv2d::fused_max_pool`].
    pub const FUSED_MAX_POOL: Self = Self { kernel_size: 2, stride: 2, padding: 0 };

    /// With a padding of `kernel_size / 2`, so that an odd kernel divides the spatial size by `stride`, rounding up.
    pub const fn padded(kernel_size: usize, stride: usize) -> Self {
        Self { kernel_size, stride, padding: kernel_size / 2 }
    }

    pub fn compute_output_size(self, input_size: usize) -> usize {
        (input_size + 2 * self.padding).checked_sub(self.kernel_size).map_or(0, |span| span / self.stride + 1)
    }
}

impl Op {
    /// The feature maps that the operation reads.
    pub fn inputs(&self) -> impl Iterator<Item = TensorId> + use<> {
        let (input, residual) = match *self {
            Self::Pointwise(Pointwise { input, residual, .. }) => (input, residual),
            Self::Conv2d(Conv2d { input, .. }) | Self::MaxPool2d { input, .. } | Self::Subsample { input, .. } => {
                (input, None)
            }
        };
        std::iter::once(input).chain(residual)
    }

    /// The parameters that the operation reads.
    pub fn params(&self) -> impl Iterator<Item = ParamId> + use<> {
        let params = match *self {
            Self::Conv2d(Conv2d { weight, .. }) => [Some(weight), None],
            Self::Pointwise(Pointwise { affine: Affine::Bias(bias), .. }) => [Some(bias), None],
            Self::Pointwise(Pointwise { affine: Affine::BatchNorm(norm), .. }) => [norm.scale, Some(norm.bias)],
            _ => [None; 2],
        };
        params.into_iter().flatten()
    }
}

/// Which gradients a backward pass must compute.
#[derive(Clone, Debug, PartialEq)]
pub struct GradientMask {
    pub input: bool,
    /// By [`ParamId`]. The gradient of a parameter that is not required is unspecified.
    pub params: Vec<bool>,
}

impl Graph {
    pub fn param(&self, id: ParamId) -> &ParamSpec {
        &self.params[id.0]
    }

    /// The running mean and the running variance of `norm`.
    pub fn get_statistics(&self, norm: BatchNorm) -> [&StatisticSpec; 2] {
        let first = self.statistics.partition_point(|spec| spec.range.start < norm.statistics_offset);
        [&self.statistics[first], &self.statistics[first + 1]]
    }

    /// Each node with its output.
    pub fn list_nodes(&self) -> impl DoubleEndedIterator<Item = (TensorId, &Op)> {
        self.nodes.iter().enumerate().map(|(index, op)| (TensorId(index + 1), op))
    }

    /// The node whose output is `tensor`, or `None` for the input images.
    pub fn get_producer(&self, tensor: TensorId) -> Option<&Op> {
        tensor.0.checked_sub(1).map(|index| &self.nodes[index])
    }

    /// By [`TensorId`], how many operands read that feature map, the head's included.
    pub fn count_consumers(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len() + 1];
        self.nodes.iter().flat_map(Op::inputs).chain([self.head.input]).for_each(|input| counts[input.0] += 1);
        counts
    }

    /// The length of the flat parameter buffer.
    pub fn param_len(&self) -> usize {
        self.params.last().map_or(0, |param| param.range().end)
    }

    /// The length of the flat statistics buffer, which is at least 1 so that it can be allocated on any device.
    pub fn statistics_len(&self) -> usize {
        self.statistics.last().map_or(1, |statistic| statistic.range.end)
    }

    pub fn class_count(&self) -> usize {
        self.param(self.head.weight).shape[1]
    }

    /// Each feature map's shape, by [`TensorId`], for images of `input_size` pixels a side.
    pub fn infer_shapes(&self, input_size: usize) -> Vec<MapShape> {
        let mut shapes = vec![MapShape { channels: INPUT_CHANNELS, spatial_size: input_size }];
        for op in &self.nodes {
            shapes.push(match *op {
                Op::Conv2d(Conv2d { input, weight, window, fused_max_pool }) => MapShape {
                    channels: self.param(weight).shape[3],
                    spatial_size: window.compute_output_size(shapes[input.0].spatial_size) >> u32::from(fused_max_pool),
                },
                Op::Pointwise(Pointwise { input, .. }) => shapes[input.0],
                Op::MaxPool2d { input, window } => MapShape {
                    spatial_size: window.compute_output_size(shapes[input.0].spatial_size),
                    ..shapes[input.0]
                },
                Op::Subsample { input, stride, out_channels } => {
                    MapShape { channels: out_channels, spatial_size: shapes[input.0].spatial_size.div_ceil(stride) }
                }
            });
        }
        shapes
    }

    /// By [`TensorId`], whether a required gradient depends on that feature map's gradient.
    pub fn find_required_gradients(&self, mask: &GradientMask) -> Vec<bool> {
        let mut required = vec![mask.input];
        for op in &self.nodes {
            required.push(op.inputs().any(|input| required[input.0]) || op.params().any(|param| mask.params[param.0]));
        }
        required
    }
}
