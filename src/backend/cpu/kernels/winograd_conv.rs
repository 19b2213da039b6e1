//! 3x3 convolution with a stride of 1 or 2, by Winograd's F(m x m, 3x3): a GEMM
//! for each Winograd index, with a row for each tile.

use super::algorithm::{Algorithm, Column, ConvLayout, ConvShape, GemmBatch};
use super::buffer::Buffer;
use super::job_plan::{JobPlan, TARGET_THREAD_COUNT};
use super::matrix::{GemmTn, pad_stride};
use super::profile::Stage;
use super::simd::Simd;
use super::tiling::{TileGrid, Tiling};
use super::weights::{PackedWeights, WeightShape};
use super::winograd::{
    InputAdjoint, InputTransform, MAX_TILE_AREA, OutputAdjoint, OutputTransform, TileShape, Transform, WeightAdjoint,
    WeightTransform, with_tile_constants,
};
use crate::graph::Window;
use bytemuck::Zeroable;
use rayon::prelude::*;

/// Costs in multiply-adds of a GEMM, measured with AVX2: of transforming one value of a tile, and one weight.
const TILE_VALUE_COST: usize = 10;
const WEIGHT_VALUE_COST: usize = 32;
/// Tiles in a job, which are the rows of its GEMMs: enough to amortise streaming the weights.
const MIN_JOB_TILES: usize = 32;
const MAX_JOB_TILES: usize = 64;
const MIN_COOPERATIVE_TILES: usize = 96;
const MAX_COOPERATIVE_TILES: usize = 256;
/// Tiles in one transform task of a cooperative job.
const TASK_TILES: usize = 4;

/// The tiles with the least estimated cost, or `None` if none fit the window.
pub fn choose_grid<S: Simd>(shape: ConvShape) -> Option<TileGrid> {
    let Window { kernel_size, stride, .. } = shape.window;
    let is_usable = |tile: &TileShape| (kernel_size, stride) == (3, tile.stride) && tile.is_accurate::<S>();
    let grids = TileShape::ALL.into_iter().filter(is_usable).map(|tile| TileGrid::new(tile, shape.unpooled_size()));
    let [in_channels, out_channels] = [shape.input, shape.output].map(|map| map.channels.next_multiple_of(S::LANES));
    grids.min_by_key(|grid| {
        let tile_area = grid.tile.input_size().pow(2);
        let transforms = grid.tiles_per_side.pow(2) * tile_area * (in_channels + out_channels) * TILE_VALUE_COST;
        let image_cost = grid.count_products() * in_channels * out_channels + transforms;
        image_cost + tile_area * in_channels * out_channels * WEIGHT_VALUE_COST / shape.planned_batch_size
    })
}

/// Threads cooperate on a job if its weights would not stay in the cache, or if the batch has too few jobs.
fn plan_jobs(shape: ConvShape, tiles_per_image: usize) -> JobPlan {
    let job_tiles = shape.batch_size.saturating_mul(tiles_per_image) / TARGET_THREAD_COUNT;
    let min_width: usize = if job_tiles < MIN_JOB_TILES { 64 } else { 128 };
    if shape.input.channels * shape.output.channels >= min_width.pow(2) {
        let images_per_task = TASK_TILES.div_ceil(tiles_per_image);
        let job_tiles = (TARGET_THREAD_COUNT * tiles_per_image).clamp(MIN_COOPERATIVE_TILES, MAX_COOPERATIVE_TILES);
        JobPlan::cooperative(shape.batch_size, job_tiles.div_ceil(tiles_per_image), images_per_task)
    } else {
        JobPlan::independent(shape.batch_size, job_tiles.clamp(MIN_JOB_TILES, MAX_JOB_TILES) / tiles_per_image)
    }
}

pub struct Winograd {
    tile: TileShape,
    tiling: Tiling,
    /// By Winograd index: the index of its GEMM, if any tile uses it.
    gemm_indices: [Option<u8>; MAX_TILE_AREA],
    weight_shape: WeightShape,
    layout: ConvLayout,
}

impl Winograd {
    /// Returns `None` for a window that the algorithm does not cover.
    pub fn new<S: Simd>(shape: ConvShape) -> Option<Self> {
        let grid = choose_grid::<S>(shape)?;
        let jobs = plan_jobs(shape, grid.tiles_per_side.pow(2));
        let margin = grid.overhang() + shape.window.padding;
        let plane_size = grid.input_size().max(margin + shape.input.spatial_size);
        let tiling = Tiling::new::<S>(grid, plane_size, jobs.images_per_job);
        let mut gemm_indices = [None; MAX_TILE_AREA];
        (0..).zip(&tiling.gemms).for_each(|(index, gemm)| gemm_indices[gemm.weight_index] = Some(index));
        let make_batch = |lhs_columns| GemmBatch {
            gemms: tiling.gemms.clone(),
            lhs_stride: tiling.stride,
            lhs_columns,
            result_stride: tiling.stride,
        };
        let layout = ConvLayout {
            jobs,
            plane_size,
            input_offset: margin * (plane_size + 1),
            output_offset: grid.overhang() * (plane_size + 1),
            fprop: make_batch(shape.input.channels),
            dgrad: make_batch(shape.output.channels),
        };
        Some(Self { tile: grid.tile, tiling, gemm_indices, weight_shape: shape.weight_shape(), layout })
    }

    /// Packs an `[in_channels, out_channels]` matrix for each GEMM, or its transpose.
    fn pack_weights<'a, S: Simd>(
        &self,
        s: S,
        weight: &[f32],
        is_transposed: bool,
        buffer: &'a mut Buffer,
    ) -> PackedWeights<'a, S> {
        let WeightShape { in_channels, out_channels, .. } = self.weight_shape;
        PackedWeights::new(
            s,
            self.tiling.gemms.len(),
            if is_transposed { (out_channels, in_channels) } else { (in_channels, out_channels) },
            buffer,
            #[inline(always)]
            |panel, words, matrix_stride| {
                let kernels = self.weight_shape.copy_panel(s, weight, panel.clone(), is_transposed);
                with_tile_constants!(S, self.tile, |M, STRIDE| {
                    self.pack_panel::<S, M, STRIDE>(s, kernels.as_chunks().0, panel.len(), words, matrix_stride)
                })
            },
        )
    }

    /// `kernels` is `[row][width]`.
    #[inline(always)]
    fn pack_panel<S: Simd, const M: usize, const STRIDE: usize>(
        &self,
        s: S,
        kernels: &[[S::Vector; 9]],
        width: usize,
        words: &mut [S::Vector],
        matrix_stride: usize,
    ) {
        let point_count = TileShape::new(M, STRIDE).input_size();
        let zeros = [s.zero(); 9];
        // The first of the `PACK` rows of a word.
        let mut first_row = [S::Stored::zeroed(); MAX_TILE_AREA];
        for word_row in 0..kernels.len().div_ceil(width * S::PACK) {
            for vector in 0..width {
                for half in 0..S::PACK {
                    let kernel = kernels.get((word_row * S::PACK + half) * width + vector).unwrap_or(&zeros);
                    WeightTransform::apply_2d::<S, M, STRIDE>(
                        s,
                        #[inline(always)]
                        |y, x| kernel[y * 3 + x],
                        #[inline(always)]
                        |i, j, value| {
                            let (index, value) = (i * point_count + j, s.narrow(value));
                            if half + 1 < S::PACK {
                                first_row[index] = value;
                            } else if let Some(gemm) = self.gemm_indices[index] {
                                let word = &mut words[usize::from(gemm) * matrix_stride + word_row * width + vector];
                                s.prefetch_for_write(std::ptr::from_ref(word).wrapping_add(4).cast());
                                *word = s.interleave(if S::PACK == 1 { value } else { first_row[index] }, value);
                            }
                        },
                    );
                }
            }
        }
    }

    /// Writes `grad_weight`, the kernels of the input channels from `first_channel` on.
    #[inline(always)]
    fn reduce_channels<S: Simd, const M: usize, const STRIDE: usize>(
        &self,
        s: S,
        chains: &[&[&[S::Vector]]],
        first_channel: usize,
        grad_weight: &mut [f32],
    ) {
        let WeightShape { in_channels, out_channels, .. } = self.weight_shape;
        let (stride, point_count) =
            (GemmTn::<S>::compute_sums_stride(in_channels), TileShape::new(M, STRIDE).input_size());
        // Rows of `grad_weight` can share a cache set, so they are staged with a padded stride.
        let (vector_count, staged_stride) =
            (S::count_vectors(out_channels), pad_stride(S::count_vectors(out_channels)));
        let mut staged = bytemuck::zeroed_vec(grad_weight.len() / out_channels * staged_stride);
        for vector in 0..vector_count {
            for (channel, kernel) in (first_channel..).zip(staged.chunks_mut(9 * staged_stride)) {
                WeightAdjoint::apply_2d::<S, M, STRIDE>(
                    s,
                    #[inline(always)]
                    |i, j| {
                        let mut total = s.zero();
                        if let Some(gemm) = self.gemm_indices[i * point_count + j] {
                            for chain in chains {
                                let sum = &chain[usize::from(gemm)][vector * stride + channel];
                                s.prefetch(std::ptr::from_ref(sum).wrapping_add(stride).cast());
                                total = s.add(total, *sum);
                            }
                        }
                        total
                    },
                    #[inline(always)]
                    |y, x, value| kernel[(y * 3 + x) * staged_stride + vector] = value,
                );
            }
        }
        for (row, staged) in grad_weight.chunks_mut(out_channels).zip(staged.chunks(staged_stride)) {
            row.copy_from_slice(&bytemuck::cast_slice(staged)[..out_channels]);
        }
    }
}

impl<S: Simd> Algorithm<S> for Winograd {
    fn layout(&self) -> &ConvLayout {
        &self.layout
    }

    #[inline(always)]
    fn transform_input(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.tiling.transform::<S, InputTransform>(s, image, plane, column);
    }

    #[inline(always)]
    fn transform_grad_output(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.tiling.transform::<S, OutputAdjoint>(s, image, plane, column);
    }

    #[inline(always)]
    fn gather_output(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.tiling.transform::<S, OutputTransform>(s, image, plane, column);
    }

    #[inline(always)]
    fn gather_grad_input(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.tiling.transform::<S, InputAdjoint>(s, image, plane, column);
    }

    fn pack_fprop_weights<'a>(&self, s: S, weight: &[f32], buffer: &'a mut Buffer) -> PackedWeights<'a, S> {
        self.pack_weights(s, weight, false, buffer)
    }

    fn pack_dgrad_weights<'a>(&self, s: S, weight: &[f32], buffer: &'a mut Buffer) -> PackedWeights<'a, S> {
        self.pack_weights(s, weight, true, buffer)
    }

    fn reduce_grad_weight(&self, s: S, chains: &[&[&[S::Vector]]], grad_weight: &mut [f32]) {
        const TASK_CHANNELS: usize = 8;
        let tasks = grad_weight.par_chunks_mut(TASK_CHANNELS * 9 * self.weight_shape.out_channels);
        tasks.enumerate().for_each(|(task, grad_weight)| {
            Stage::WeightTransforms.run(
                s,
                #[inline(always)]
                || {
                    with_tile_constants!(S, self.tile, |M, STRIDE| {
                        self.reduce_channels::<S, M, STRIDE>(s, chains, task * TASK_CHANNELS, grad_weight)
                    })
                },
            )
        });
    }
}
