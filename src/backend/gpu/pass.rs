//! What the forward and backward passes over one batch share: shapes, shards, parameters and launch geometry.
//!
//! A batch is cut into shards whose feature maps each fit one buffer. Shards share their batch statistics.

use super::Gpu;
use super::buffers::bind;
use super::kernels::CUBE_SIZE;
use super::kernels::head::{GlobalPoolShapeLaunch, LinearLayoutLaunch};
use super::kernels::layout::{ImageRangeLaunch, PIXEL_RUN};
use super::kernels::pointwise::{MapGridLaunch, PointwiseArgsLaunch, PointwiseConfig, SumGroupsLaunch};
use super::kernels::pool::PoolShapeLaunch;
use super::kernels::vector::pad_channels;
use super::params::PackedParams;
use crate::graph::{Activation, Affine, Graph, MapShape, Op, Pointwise, PoolKind, TensorId, Window};
use cubecl::prelude::CubeCount;
use cubecl::server::Handle;
use std::ops::Range;
use std::sync::Arc;

/// Chunks that each thread of a pass over a map should get, and the most cubes that share a map's rows.
const CHUNKS_PER_THREAD: usize = 2;
const MAX_ROW_GROUPS: usize = 2048;

/// A buffer for each shard.
pub type FeatureMap = Vec<Handle>;

pub struct Pass {
    pub gpu: Arc<Gpu>,
    pub graph: Arc<Graph>,
    /// By [`TensorId`].
    pub shapes: Vec<MapShape>,
    /// Each shard's images. The first is the longest.
    pub shards: Vec<Range<usize>>,
    pub params: Handle,
    pub packed: PackedParams,
}

/// Per-channel sums over groups of a map's rows, as `[channel / 4][group][2]` vectors.
#[derive(Clone)]
pub struct PartialSums {
    pub buffer: Handle,
    /// Each shard's first group, and then the number of groups.
    group_starts: Vec<usize>,
}

impl PartialSums {
    pub fn group_count(&self) -> usize {
        self.group_starts[self.group_starts.len() - 1]
    }
}

/// A pointwise node with the map that it produces.
#[derive(Clone, Copy)]
pub struct PointwiseNode {
    pub op: Pointwise,
    pub output: TensorId,
}

impl Pass {
    pub fn batch_size(&self) -> usize {
        self.shards[self.shards.len() - 1].end
    }

    pub fn get_producer(&self, tensor: TensorId) -> Option<&Op> {
        Some(&self.graph.nodes[tensor.0.checked_sub(1)?])
    }

    /// The outputs of the nodes that read `tensor`, once for each use and in their order. The head is not a node.
    pub fn find_consumers(&self, tensor: TensorId) -> impl Iterator<Item = TensorId> {
        let uses = (1..).zip(&self.graph.nodes).flat_map(|(output, op)| op.inputs().map(move |input| (input, output)));
        uses.filter(move |&(input, _)| input == tensor).map(|(_, output)| TensorId(output))
    }

    pub fn find_pointwise(&self, output: TensorId) -> Option<PointwiseNode> {
        match self.get_producer(output)? {
            &Op::Pointwise(op) => Some(PointwiseNode { op, output }),
            _ => None,
        }
    }

    /// The pointwise node whose input is `tensor`, if nothing else reads that.
    pub fn find_sole_pointwise_consumer(&self, tensor: TensorId) -> Option<PointwiseNode> {
        let mut consumers = self.find_consumers(tensor);
        let node = self.find_pointwise(consumers.next()?)?;
        (node.op.input == tensor && consumers.next().is_none() && self.graph.head.input != tensor).then_some(node)
    }

    pub fn count_rows(&self, shape: MapShape, shard: usize) -> usize {
        shape.spatial_size.pow(2) * self.shards[shard].len()
    }

    pub fn count_elements(&self, shape: MapShape, shard: usize) -> usize {
        self.count_rows(shape, shard) * pad_channels(shape.channels)
    }

    pub fn count_chunks(&self, channels: usize) -> usize {
        pad_channels(channels) / self.gpu.storage().chunk_len()
    }

    /// Allocates a map, and calls `launch` with each shard's index and buffer.
    pub fn create_map(&self, shape: MapShape, mut launch: impl FnMut(usize, &Handle)) -> FeatureMap {
        let create_shard = |shard| {
            let buffer = self.gpu.allocate_stored(self.count_elements(shape, shard));
            launch(shard, &buffer);
            buffer
        };
        (0..self.shards.len()).map(create_shard).collect()
    }

    /// Binds one shard of an optional map.
    pub fn bind_optional(&self, map: Option<&FeatureMap>, shard: usize) -> cubecl::prelude::BufferArg {
        bind(map.map_or(&self.gpu.unused_input, |map| &map[shard]))
    }

    /// `count_groups` gives each shard's number of groups.
    pub fn allocate_partial_sums(&self, channels: usize, count_groups: impl Fn(usize) -> usize) -> PartialSums {
        let mut group_starts = vec![0];
        (0..self.shards.len()).for_each(|shard| group_starts.push(group_starts[shard] + count_groups(shard)));
        let buffer = self.gpu.allocate_f32(2 * pad_channels(channels) * group_starts[self.shards.len()]);
        PartialSums { buffer, group_starts }
    }

    /// Binds the buffer and one shard's groups of optional partial sums.
    pub fn bind_sums(&self, sums: Option<&PartialSums>, shard: usize) -> (cubecl::prelude::BufferArg, SumGroupsLaunch) {
        match sums {
            Some(sums) => (bind(&sums.buffer), SumGroupsLaunch::new(sums.group_starts[shard], sums.group_count())),
            None => (bind(&self.gpu.unused_output), SumGroupsLaunch::new(0, 0)),
        }
    }

    fn get_grid_width(&self, shape: MapShape) -> usize {
        self.count_chunks(shape.channels).next_power_of_two().min(CUBE_SIZE / 4)
    }

    /// Cubes that share the rows of one shard's map in [`create_grid`](Self::create_grid).
    pub fn count_row_groups(&self, shape: MapShape, shard: usize) -> usize {
        let chunk_count = self.count_rows(shape, shard) * self.get_grid_width(shape);
        chunk_count.div_ceil(CHUNKS_PER_THREAD * CUBE_SIZE).min(MAX_ROW_GROUPS)
    }

    pub fn create_grid(&self, shape: MapShape, shard: usize) -> (CubeCount, MapGridLaunch) {
        let (column_count, width) = (self.count_chunks(shape.channels), self.get_grid_width(shape));
        let cubes =
            CubeCount::Static(column_count.div_ceil(width) as u32, self.count_row_groups(shape, shard) as u32, 1);
        (cubes, MapGridLaunch::new(self.count_rows(shape, shard), column_count, width))
    }

    /// The arguments of a pointwise node, or of the identity. `reads_residual` is false where the residual has no effect.
    pub fn bind_pointwise(
        &self,
        node: Option<PointwiseNode>,
        reads_residual: bool,
    ) -> (PointwiseArgsLaunch, PointwiseConfig) {
        let activation = node.and_then(|node| node.op.activation);
        // Without an activation any variant serves, so take one that the network compiles anyway.
        let find_activation = |op: &Op| if let Op::Pointwise(op) = op { op.activation } else { None };
        let compiled = activation.or_else(|| self.graph.nodes.iter().find_map(find_activation));
        let args = PointwiseArgsLaunch::new(
            bind(&self.packed.coefficients),
            node.map_or(0, |node| self.packed.get_coefficient_offset(node.output)),
            node.is_some_and(|node| node.op.affine != Affine::Identity).into(),
            reads_residual.into(),
            activation.is_some().into(),
        );
        (args, PointwiseConfig { storage: self.gpu.storage(), activation: compiled.unwrap_or(Activation::Relu) })
    }

    /// The number of threads and the arguments for converting one shard's images.
    pub fn describe_images(&self, shard: usize) -> (usize, ImageRangeLaunch) {
        let (images, pixel_count) = (&self.shards[shard], self.shapes[0].spatial_size.pow(2));
        let thread_count = pixel_count.next_multiple_of(PIXEL_RUN) * images.len();
        (thread_count, ImageRangeLaunch::new(images.start, images.len(), pixel_count))
    }

    /// For a max-pool or subsampling node from `input` to `output`.
    pub fn describe_pool(&self, [input, output]: [TensorId; 2], window: Window, shard: usize) -> PoolShapeLaunch {
        let (Window { kernel_size, stride, padding }, input, output) =
            (window, self.shapes[input.0], self.shapes[output.0]);
        PoolShapeLaunch::new(
            kernel_size,
            stride,
            padding,
            input.spatial_size,
            output.spatial_size,
            self.shards[shard].len(),
            pad_channels(input.channels),
            pad_channels(output.channels),
        )
    }

    /// The number of threads and the arguments for one shard's global pool.
    pub fn describe_global_pool(&self, shard: usize) -> (usize, GlobalPoolShapeLaunch) {
        let (head, images) = (self.graph.head, &self.shards[shard]);
        let MapShape { channels, spatial_size } = self.shapes[head.input.0];
        let (padded, is_max) = (pad_channels(channels), head.pool == PoolKind::Max);
        let shape = GlobalPoolShapeLaunch::new(
            images.start,
            images.len(),
            channels,
            padded,
            spatial_size.pow(2),
            is_max.into(),
        );
        (images.len() * padded, shape)
    }

    pub fn describe_linear(&self) -> LinearLayoutLaunch {
        let (graph, head) = (&self.graph, self.graph.head);
        LinearLayoutLaunch::new(
            graph.param(head.weight).offset,
            head.bias.map_or(0, |bias| graph.param(bias).offset),
            head.bias.is_some().into(),
            self.shapes[head.input.0].channels,
            graph.class_count(),
            head.divisor.recip(),
        )
    }
}

/// Subsampling is a max-pool with a window of one pixel.
pub fn create_subsample_window(stride: usize) -> Window {
    Window { kernel_size: 1, stride, padding: 0 }
}
