//! Launches the three GEMMs of a convolution.

use super::buffers::{bind, count_cubes};
use super::kernels::DivisorLaunch;
use super::kernels::gemm::conv::{ConvShapeLaunch, DgradFlagsLaunch, conv_dgrad, conv_fprop};
use super::kernels::gemm::simt::SimtMma;
use super::kernels::gemm::tensor_core::TensorCoreMma;
use super::kernels::gemm::tile::{Orientation, TileConfig};
use super::kernels::gemm::wgrad::{PARTIAL_ALIGNMENT, WgradShapeLaunch, conv_wgrad};
use super::kernels::vector::pad_channels;
use super::pass::{FeatureMap, PartialSums, Pass, PointwiseNode};
use super::tiles::FULL_WAVE;
use crate::graph::{Conv2d, MapShape, TensorId, Window};
use cubecl::prelude::*;
use cubecl::server::Handle;

/// A tile's set of taps has 32 bits.
const MAX_SKIPPABLE_TAPS: usize = 32;
/// Cubes that a split-K launch aims for, and the fewest k-tiles that repay a cube's epilogue.
const WGRAD_CUBE_COUNT: usize = 2 * FULL_WAVE;
const MIN_SPLIT_STEPS: usize = 8;

/// The `launch` function of a GEMM kernel, for the MMA that `tile` needs.
macro_rules! select_mma {
    ($kernel:ident, $tile:expr) => {
        if $tile.planes.is_some() { $kernel::launch::<TensorCoreMma> } else { $kernel::launch::<SimtMma> }
    };
}
pub(super) use select_mma;

/// A convolution node with the map that it produces.
#[derive(Clone, Copy)]
pub struct ConvNode {
    pub op: Conv2d,
    pub output: TensorId,
}

/// A GEMM's result, with per-channel sums if they were requested.
pub struct MapWithSums {
    pub map: FeatureMap,
    pub sums: Option<PartialSums>,
}

pub struct FpropEpilogue<'a> {
    pub pointwise: Option<PointwiseNode>,
    pub residual: Option<&'a FeatureMap>,
    pub computes_sums: bool,
    pub encodes_argmax: bool,
}

/// A pointwise node with the maps that its backward pass reads.
#[derive(Clone, Copy)]
pub struct PointwiseInputs<'a> {
    pub node: PointwiseNode,
    pub input: &'a FeatureMap,
    /// `None` unless the activation's derivative depends on it.
    pub residual: Option<&'a FeatureMap>,
    pub computes_sums: bool,
}

/// One implicit GEMM from the `source` map to the `output` map.
struct ConvGemm<'a> {
    pass: &'a Pass,
    window: Window,
    source: MapShape,
    output: MapShape,
    is_pooled: bool,
    tile: TileConfig,
}

impl<'a> ConvGemm<'a> {
    fn new(
        pass: &'a Pass,
        orientation: Orientation,
        window: Window,
        [source, output]: [MapShape; 2],
        is_pooled: bool,
    ) -> Self {
        let m = (output.spatial_size << u32::from(is_pooled)).pow(2) * pass.gpu.tile_batch_size;
        let tile = pass.gpu.select_tile(orientation, [m, pad_channels(output.channels)], FULL_WAVE);
        Self { pass, window, source, output, is_pooled, tile }
    }

    fn count_row_tiles(&self, shard: usize) -> usize {
        self.pass.count_rows(self.output, shard).div_ceil(self.tile.rows >> (2 * u32::from(self.is_pooled)))
    }

    fn allocate_sums(&self) -> PartialSums {
        self.pass.allocate_partial_sums(self.output.channels, |shard| self.count_row_tiles(shard))
    }

    fn count_cubes(&self, shard: usize) -> CubeCount {
        count_cubes(self.count_row_tiles(shard) * pad_channels(self.output.channels).div_ceil(self.tile.columns))
    }

    fn describe(&self, shard: usize) -> ConvShapeLaunch {
        let Window { kernel_size, stride, padding } = self.window;
        let can_skip_taps = !self.is_pooled
            && kernel_size.pow(2) <= MAX_SKIPPABLE_TAPS
            && pad_channels(self.source.channels).is_multiple_of(self.tile.depth);
        ConvShapeLaunch::new(
            DivisorLaunch::from_value(kernel_size),
            DivisorLaunch::from_value(stride),
            padding,
            self.source.spatial_size,
            DivisorLaunch::from_value(self.pass.count_chunks(self.source.channels)),
            DivisorLaunch::from_value(self.output.spatial_size),
            self.pass.count_chunks(self.output.channels),
            DivisorLaunch::from_value(self.pass.shards[shard].len()),
            self.is_pooled.into(),
            (0..kernel_size).step_by(stride).map(|tap| 1 << tap).sum(),
            can_skip_taps.into(),
        )
    }
}

#[derive(Clone, Copy)]
pub struct WgradMaps<'a> {
    pub input: &'a FeatureMap,
    pub grad_output: &'a FeatureMap,
    /// The fused pool's result, if `grad_output` is its gradient and so still pooled.
    pub pooled_output: Option<&'a FeatureMap>,
}

/// How a weight gradient is split along k.
#[derive(Clone, Copy)]
pub struct WgradPlan {
    tile: TileConfig,
    tile_count: usize,
    splits_per_shard: usize,
    /// Vectors in one partial result, and in all of them.
    pub split_len: usize,
    pub len: usize,
}

impl Pass {
    /// The shape of the convolution's own output, before any pooling, less what the pool drops.
    pub fn get_unpooled_shape(&self, ConvNode { op, output }: ConvNode) -> MapShape {
        let shape = self.shapes[output.0];
        MapShape { spatial_size: shape.spatial_size << u32::from(op.fused_max_pool), ..shape }
    }

    pub fn launch_fprop(&self, node: ConvNode, input: &FeatureMap, epilogue: FpropEpilogue) -> MapWithSums {
        let shapes = [self.shapes[node.op.input.0], self.shapes[node.output.0]];
        let gemm = ConvGemm::new(self, Orientation::Nn, node.op.window, shapes, node.op.fused_max_pool);
        let sums = epilogue.computes_sums.then(|| gemm.allocate_sums());
        let map = self.create_map(gemm.output, |shard, output| {
            let (partial_sums, groups) = self.bind_sums(sums.as_ref(), shard);
            let (args, config) = self.bind_pointwise(epilogue.pointwise, epilogue.residual.is_some());
            select_mma!(conv_fprop, gemm.tile)(
                &self.gpu.client,
                gemm.count_cubes(shard),
                CubeDim::new_1d(gemm.tile.thread_count as u32),
                bind(&input[shard]),
                bind(&self.packed.get_weight(node.output)),
                self.bind_optional(epilogue.residual, shard),
                bind(output),
                partial_sums,
                args,
                gemm.describe(shard),
                groups,
                epilogue.encodes_argmax.into(),
                self.gpu.bind_bounds_check(),
                gemm.tile,
                config,
                config.storage.word(),
            );
        });
        MapWithSums { map, sums }
    }

    /// The gradient of the convolution's input plus `grad_addend`, taken on through `pointwise` if that is given.
    pub fn launch_dgrad(
        &self,
        node: ConvNode,
        grad_output: &FeatureMap,
        grad_addend: Option<&FeatureMap>,
        pointwise: Option<PointwiseInputs>,
    ) -> MapWithSums {
        let shapes = [self.get_unpooled_shape(node), self.shapes[node.op.input.0]];
        let gemm = ConvGemm::new(self, Orientation::Nt, node.op.window, shapes, false);
        let sums = pointwise.is_some_and(|pointwise| pointwise.computes_sums).then(|| gemm.allocate_sums());
        let residual = pointwise.and_then(|pointwise| pointwise.residual);
        let map = self.create_map(gemm.output, |shard, gradient| {
            let (partial_sums, groups) = self.bind_sums(sums.as_ref(), shard);
            let (args, config) = self.bind_pointwise(pointwise.map(|pointwise| pointwise.node), residual.is_some());
            select_mma!(conv_dgrad, gemm.tile)(
                &self.gpu.client,
                gemm.count_cubes(shard),
                CubeDim::new_1d(gemm.tile.thread_count as u32),
                bind(&grad_output[shard]),
                bind(&self.packed.get_weight(node.output)),
                self.bind_optional(grad_addend, shard),
                self.bind_optional(pointwise.map(|pointwise| pointwise.input), shard),
                self.bind_optional(residual, shard),
                bind(gradient),
                partial_sums,
                args,
                gemm.describe(shard),
                groups,
                DgradFlagsLaunch::new(grad_addend.is_some().into(), pointwise.is_some().into()),
                self.gpu.bind_bounds_check(),
                gemm.tile,
                config,
                config.storage.word(),
            );
        });
        MapWithSums { map, sums }
    }

    pub fn plan_wgrad(&self, node: ConvNode) -> WgradPlan {
        let output = self.get_unpooled_shape(node);
        let m = node.op.window.kernel_size.pow(2) * pad_channels(self.shapes[node.op.input.0].channels);
        let n = pad_channels(output.channels);
        let tile = self.gpu.select_tile(Orientation::Tn, [m, n], 1);
        let tile_count = m.div_ceil(tile.rows) * n.div_ceil(tile.columns);
        let step_count = output.spatial_size.pow(2) * self.shards[0].len().div_ceil(tile.depth);
        let splits_per_shard =
            (WGRAD_CUBE_COUNT / (tile_count * self.shards.len())).min(step_count / MIN_SPLIT_STEPS).max(1);
        let split_len = m.next_multiple_of(PARTIAL_ALIGNMENT) * n.next_multiple_of(PARTIAL_ALIGNMENT) / 4;
        WgradPlan {
            tile,
            tile_count,
            splits_per_shard,
            split_len,
            len: split_len * splits_per_shard * self.shards.len(),
        }
    }

    /// Writes the weight gradient's partial results to `partials`, which holds `plan.len` vectors.
    pub fn launch_wgrad(&self, node: ConvNode, plan: WgradPlan, maps: WgradMaps, partials: &Handle) {
        let WgradMaps { input, grad_output, pooled_output } = maps;
        let Window { kernel_size, stride, padding } = node.op.window;
        let (input_shape, output_shape) = (self.shapes[node.op.input.0], self.get_unpooled_shape(node));
        for (shard, images) in self.shards.iter().enumerate() {
            let shape = WgradShapeLaunch::new(
                kernel_size,
                stride,
                padding,
                input_shape.spatial_size,
                self.count_chunks(input_shape.channels),
                output_shape.spatial_size,
                self.count_chunks(output_shape.channels),
                images.len(),
                plan.splits_per_shard,
                shard * plan.splits_per_shard * plan.split_len,
            );
            select_mma!(conv_wgrad, plan.tile)(
                &self.gpu.client,
                count_cubes(plan.tile_count * plan.splits_per_shard),
                CubeDim::new_1d(plan.tile.thread_count as u32),
                bind(&input[shard]),
                bind(&grad_output[shard]),
                self.bind_optional(pooled_output, shard),
                bind(partials),
                shape,
                self.gpu.bind_bounds_check(),
                TileConfig { unpools_rhs: pooled_output.is_some(), ..plan.tile },
                plan.tile.storage.word(),
            );
        }
    }
}
