//! What a convolution algorithm provides: a layout of GEMMs, and the transforms to and from it.
//!
//! *Transformed* matrices are [`Blocked`], with a column for each channel; the algorithm defines their rows.

use super::buffer::Buffer;
use super::job_plan::JobPlan;
use super::matrix::Blocked;
use super::profile::Stage;
use super::simd::Simd;
use super::weights::{PackedWeights, WeightShape};
use crate::graph::{Conv2d, MapShape, Window};
use std::cell::Cell;
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct ConvShape {
    pub batch_size: usize,
    /// The batch size to choose an algorithm for. In inference it is fixed, so that no result depends on the batch.
    pub planned_batch_size: usize,
    pub input: MapShape,
    /// After the fused max-pool, if there is one.
    pub output: MapShape,
    pub window: Window,
    pub fused_max_pool: bool,
}

impl ConvShape {
    pub fn new(conv: &Conv2d, [input, output]: [MapShape; 2], batch_size: usize) -> Self {
        let Conv2d { window, fused_max_pool, .. } = *conv;
        Self { batch_size, planned_batch_size: batch_size, input, output, window, fused_max_pool }
    }

    /// The spatial size before pooling, without an odd last row and column that the pool drops.
    pub fn unpooled_size(&self) -> usize {
        self.output.spatial_size << u32::from(self.fused_max_pool)
    }

    pub fn weight_shape(&self) -> WeightShape {
        let (in_channels, out_channels) = (self.input.channels, self.output.channels);
        WeightShape { in_channels, kernel_area: self.window.kernel_size.pow(2), out_channels }
    }
}

/// One GEMM: some rows of a transformed matrix times one matrix of weights.
#[derive(Clone, Copy)]
pub struct Gemm {
    /// The Winograd index or kernel index of the weights.
    pub weight_index: usize,
    pub lhs_row: usize,
    pub result_row: usize,
    pub rows_per_image: usize,
}

/// The GEMMs of one direction. A stride is the distance between vectors of columns.
#[derive(Clone)]
pub struct GemmBatch {
    pub gemms: Vec<Gemm>,
    pub lhs_stride: usize,
    pub lhs_columns: usize,
    pub result_stride: usize,
}

/// An algorithm's memory layout for one convolution.
pub struct ConvLayout {
    pub jobs: JobPlan,
    /// The spatial size of the padded plane that the transforms read and write.
    pub plane_size: usize,
    /// Offsets in that plane of input pixel (0, 0) and of output pixel (0, 0).
    pub input_offset: usize,
    pub output_offset: usize,
    /// From transformed inputs to transformed outputs.
    pub fprop: GemmBatch,
    /// From the transformed output gradient to the transformed input gradient. The weight gradient pairs the same rows.
    pub dgrad: GemmBatch,
}

/// One vector of a transformed matrix's columns.
#[derive(Clone, Copy)]
pub struct Column<'a, S: Simd> {
    pub rows: &'a [Cell<S::Stored>],
    /// From a row of this plane to the same row of the plane that is transformed next.
    pub next_offset: isize,
}

impl<S: Simd> Column<'_, S> {
    /// Where the next plane's rows would start, for prefetching.
    #[inline(always)]
    pub fn get_next_address(self) -> *const u8 {
        self.rows.as_ptr().wrapping_offset(self.next_offset).cast()
    }
}

/// A way to express a convolution as GEMMs. A transform moves one padded plane of the job's `image`th
/// image to or from that image's rows of `column`, touches no other rows, and must be `#[inline(always)]`.
/// The GEMMs of a [`GemmBatch`] have disjoint result rows.
pub trait Algorithm<S: Simd>: Sync {
    fn layout(&self) -> &ConvLayout;

    fn transform_input(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>);
    fn transform_grad_output(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>);
    fn gather_output(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>);
    /// Adds to `plane`.
    fn gather_grad_input(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>);

    /// These two return a matrix for each GEMM.
    fn pack_fprop_weights<'a>(&self, s: S, weight: &[f32], buffer: &'a mut Buffer) -> PackedWeights<'a, S>;
    fn pack_dgrad_weights<'a>(&self, s: S, weight: &[f32], buffer: &'a mut Buffer) -> PackedWeights<'a, S>;
    /// `chains` is `[chain][dgrad GEMM]`, each the `[in_channels, out_channels]` sums of a [`GemmTn`](super::matrix::GemmTn).
    fn reduce_grad_weight(&self, s: S, chains: &[&[&[S::Vector]]], grad_weight: &mut [f32]);
}

impl GemmBatch {
    pub fn count_rows(&self, gemms: Range<usize>, image_count: usize) -> usize {
        self.gemms[gemms].iter().map(|gemm| gemm.rows_per_image * image_count).sum()
    }

    /// Runs the GEMMs at the indices `gemms` on the rows of `image_count` images.
    pub fn run<S: Simd>(
        &self,
        s: S,
        stage: Stage,
        (gemms, image_count): (Range<usize>, usize),
        matrix: &[Cell<S::Stored>],
        weights: &PackedWeights<S>,
        result: &[Cell<S::Stored>],
    ) {
        let result_columns = result.len() / self.result_stride * S::LANES;
        stage.count(self.count_rows(gemms.clone(), image_count) * self.lhs_columns * result_columns);
        stage.run(s, || {
            for index in gemms {
                let Gemm { lhs_row, result_row, rows_per_image, .. } = self.gemms[index];
                let shape = (rows_per_image * image_count, self.lhs_columns);
                // SAFETY: `multiply` runs on this thread.
                let lhs = unsafe { Blocked::from_cells::<S>(&matrix[lhs_row..], self.lhs_stride, shape) };
                let next_lhs_offset = self.gemms.get(index + 1).map_or(0, |next| next.lhs_row - lhs_row);
                weights.multiply(s, (lhs, next_lhs_offset), index, (&result[result_row..], self.result_stride));
            }
        });
    }
}
