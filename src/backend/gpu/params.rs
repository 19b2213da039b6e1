//! Prepares a network's parameters for one pass, in one launch.

use super::Gpu;
use super::buffers::{bind, count_cubes, get_cube_dim, slice_buffer};
use super::kernels::CUBE_SIZE;
use super::kernels::batch_norm::{ABSENT, AffineLayoutLaunch};
use super::kernels::layout::{AffineShape, PackSource, PackTask, WeightShape, pack_params};
use super::kernels::pointwise::COEFFICIENT_COUNT;
use super::kernels::vector::pad_channels;
use crate::graph::{Affine, Graph, Op, ParamId, TensorId};
use cubecl::server::Handle;
use std::ops::Range;

pub struct PackedParams {
    /// Every convolution's weight at the storage precision.
    weights: Handle,
    /// Every pointwise node's coefficients. In training, batch norm replaces its own from the batch statistics.
    pub coefficients: Handle,
    /// By node, its vectors in `weights` or in `coefficients`.
    ranges: Vec<Range<usize>>,
    vector_bytes: usize,
}

impl PackedParams {
    pub fn new(gpu: &Gpu, graph: &Graph, params: &Handle, running_statistics: &Handle) -> Self {
        let vector_bytes = 4 * gpu.storage().element_bytes();
        let alignment = (gpu.client.properties().memory.alignment as usize).div_ceil(vector_bytes);
        let (mut weights_len, mut coefficients_len) = (0, 0);
        let (mut ranges, mut tasks) = (Vec::new(), Vec::new());
        for op in &graph.nodes {
            let (source, task_len, len, buffer_len) = match op {
                Op::Conv2d(conv) => {
                    let weight = describe_weight(graph, conv.weight);
                    let len =
                        weight.tap_count * pad_channels(weight.in_channels) * pad_channels(weight.out_channels) / 4;
                    (PackSource::Weight(weight), len, len, &mut weights_len)
                }
                Op::Pointwise(op) if let Some(affine) = describe_affine(graph, op.affine) => {
                    let len = pad_channels(affine.channels) / 4;
                    (PackSource::Affine(affine), len, len * COEFFICIENT_COUNT, &mut coefficients_len)
                }
                _ => {
                    ranges.push(0..0);
                    continue;
                }
            };
            ranges.push(*buffer_len..*buffer_len + len);
            tasks.push(PackTask { source, output_offset: *buffer_len, first: 0, end: task_len });
            *buffer_len += len.next_multiple_of(alignment);
        }
        let weights = gpu.allocate_stored(4 * weights_len.max(alignment));
        let coefficients = gpu.allocate_f32(4 * coefficients_len.max(alignment));
        if !tasks.is_empty() {
            let split = |task: &PackTask| {
                let task = *task;
                (0..task.end).step_by(CUBE_SIZE).map(move |first| PackTask { first, ..task })
            };
            let table = gpu.get_table("pack", &tasks, || tasks.iter().flat_map(split).collect());
            pack_params::launch(
                &gpu.client,
                count_cubes(table.row_count),
                get_cube_dim(),
                bind(params),
                bind(running_statistics),
                bind(&table.buffer),
                bind(&weights),
                bind(&coefficients),
                gpu.bind_bounds_check(),
                gpu.storage().element(),
            );
        }
        Self { weights, coefficients, ranges, vector_bytes }
    }

    /// The packed weight of the convolution that produces `output`.
    pub fn get_weight(&self, output: TensorId) -> Handle {
        let Range { start, end } = self.ranges[output.0 - 1];
        slice_buffer(&self.weights, start * self.vector_bytes..end * self.vector_bytes)
    }

    /// In vectors, for the pointwise node that produces `output`.
    pub fn get_coefficient_offset(&self, output: TensorId) -> usize {
        self.ranges[output.0 - 1].start
    }

    pub fn bind_affine(&self, affine: AffineShape, output: TensorId) -> AffineLayoutLaunch {
        let AffineShape { channels, scale_offset, bias_offset, statistics_offset } = affine;
        AffineLayoutLaunch::new(
            channels,
            scale_offset,
            bias_offset,
            statistics_offset,
            self.get_coefficient_offset(output),
        )
    }
}

pub fn describe_weight(graph: &Graph, weight: ParamId) -> WeightShape {
    let (param_offset, shape) = (graph.param(weight).offset, &graph.param(weight).shape);
    WeightShape { param_offset, tap_count: shape[1] * shape[2], in_channels: shape[0], out_channels: shape[3] }
}

/// `None` for the identity.
pub fn describe_affine(graph: &Graph, affine: Affine) -> Option<AffineShape> {
    let (scale, bias, statistics_offset) = match affine {
        Affine::Identity => return None,
        Affine::Bias(bias) => (None, graph.param(bias), ABSENT),
        Affine::BatchNorm(norm) => (norm.scale, graph.param(norm.bias), norm.statistics_offset),
    };
    let scale_offset = scale.map_or(ABSENT, |scale| graph.param(scale).offset);
    Some(AffineShape { channels: bias.shape[0], scale_offset, bias_offset: bias.offset, statistics_offset })
}
