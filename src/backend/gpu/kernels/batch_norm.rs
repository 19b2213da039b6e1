//! Batch norm's per-channel arithmetic, and the gradient of its input.
//!
//! `partial_sums` is `[channel / 4][group][2]`. The reductions take one cube for each four channels.

use super::bounds::BoundsCheck;
use super::pointwise::{COEFFICIENT_COUNT, MapGrid, load_if};
use super::pool::{POOL_WINDOW_LEN, get_unpooled_row, mask_by_argmax};
use super::reduce::{sum_over_cube, sum_strided};
use super::vector::{Chunk, Storage, Vec4, count_remaining, load_unaligned, pack, store_unaligned, unpack};
use super::{CUBE_SIZE, get_cube_index};
use crate::config::NORM_EPSILON;
use cubecl::prelude::*;

/// An offset that stands for a tensor that does not exist.
pub const ABSENT: usize = u32::MAX as usize;

/// Where an affine map's tensors are in the flat buffers.
#[derive(CubeLaunch, CubeType)]
pub struct AffineLayout {
    pub channels: usize,
    /// May be [`ABSENT`].
    pub scale_offset: usize,
    pub bias_offset: usize,
    /// [`ABSENT`] for a plain bias.
    pub statistics_offset: usize,
    pub coefficient_offset: usize,
}

#[cube]
impl AffineLayout {
    /// Channels `4 * vector..4 * vector + 4` of the per-channel tensor at `offset`, or `default` if that is absent.
    pub fn load(&self, values: &[f32], offset: usize, vector: usize, default: f32) -> Vec4 {
        let valid_count = select(offset == ABSENT, 0usize, count_remaining(self.channels, 4 * vector));
        load_unaligned(values, offset + 4 * vector, valid_count) + Vec4::new(select(offset == ABSENT, default, 0f32))
    }

    fn store(&self, values: &mut [f32], offset: usize, vector: usize, value: Vec4) {
        let valid_count = select(offset == ABSENT, 0usize, count_remaining(self.channels, 4 * vector));
        store_unaligned(values, offset + 4 * vector, valid_count, value);
    }

    /// The mean and the inverse standard deviation; 0 and 1 for a plain bias.
    pub fn load_statistics(&self, statistics: &[f32], vector: usize) -> (Vec4, Vec4) {
        let offset = self.statistics_offset;
        let variance_offset = select(offset == ABSENT, offset, offset + self.channels);
        let variance = self.load(statistics, variance_offset, vector, comptime![1.0 - NORM_EPSILON].runtime());
        (self.load(statistics, offset, vector, 0f32), compute_inverse_std(variance))
    }

    pub fn store_coefficients(
        &self,
        coefficients: &mut [Vec4],
        params: &[f32],
        vector: usize,
        mean: Vec4,
        inverse_std: Vec4,
    ) {
        let scale = self.load(params, self.scale_offset, vector, 1f32) * inverse_std;
        let start = self.coefficient_offset + vector * COEFFICIENT_COUNT;
        coefficients[start] = scale;
        coefficients[start + 1] = self.load(params, self.bias_offset, vector, 0f32) - mean * scale;
        coefficients[start + 2] = mean;
    }
}

#[cube]
fn compute_inverse_std(variance: Vec4) -> Vec4 {
    (variance + Vec4::new(NORM_EPSILON)).inverse_sqrt()
}

/// The totals of both partial sums of this cube's channels.
#[cube]
fn reduce_partial_sums(partial_sums: &[Vec4], group_count: usize) -> (Vec4, Vec4) {
    let (start, len) = (get_cube_index() * 2 * group_count, 2 * group_count);
    let first = sum_strided(partial_sums, start + 2 * UNIT_POS as usize, start + len, 2 * CUBE_SIZE);
    let second = sum_strided(partial_sums, start + 2 * UNIT_POS as usize + 1, start + len, 2 * CUBE_SIZE);
    (sum_over_cube(first), sum_over_cube(second))
}

/// From sums of `x` and `x * x` over `1 / inverse_count` rows: the batch statistics and the forward coefficients.
#[cube(launch)]
pub fn batch_norm_statistics(
    partial_sums: &[Vec4],
    params: &[f32],
    statistics: &mut [f32],
    coefficients: &mut [Vec4],
    layout: AffineLayout,
    group_count: usize,
    inverse_count: f32,
    bounds: &mut BoundsCheck,
) {
    let (sum, sum_squares) = reduce_partial_sums(partial_sums, group_count);
    if UNIT_POS == 0 {
        let (vector, mean) = (get_cube_index(), sum * Vec4::new(inverse_count));
        let variance = (sum_squares * Vec4::new(inverse_count) - mean * mean).max(Vec4::zeroed());
        layout.store(statistics, layout.statistics_offset, vector, mean);
        layout.store(statistics, layout.statistics_offset + layout.channels, vector, variance);
        layout.store_coefficients(coefficients, params, vector, mean, compute_inverse_std(variance));
    }
    bounds.instrument_kernel();
}

/// From sums of `dy` and `dy * (x - mean)`: the gradients of the scale and the bias, and the
/// `grad_coefficients`, `[channel / 4][a, b, c]`, with which the input's gradient is `a * dy + b * x + c`.
#[cube(launch)]
pub fn affine_backward(
    partial_sums: &[Vec4],
    params: &[f32],
    statistics: &[f32],
    grad_params: &mut [f32],
    grad_coefficients: &mut [Vec4],
    layout: AffineLayout,
    group_count: usize,
    inverse_count: f32,
    bounds: &mut BoundsCheck,
) {
    let (sum_dy, sum_dy_centered) = reduce_partial_sums(partial_sums, group_count);
    if UNIT_POS == 0 {
        let vector = get_cube_index();
        let (mean, inverse_std) = layout.load_statistics(statistics, vector);
        let sum_dy_xhat = sum_dy_centered * inverse_std;
        layout.store(grad_params, layout.bias_offset, vector, sum_dy);
        layout.store(grad_params, layout.scale_offset, vector, sum_dy_xhat);
        let scale = layout.load(params, layout.scale_offset, vector, 1f32) * inverse_std;
        let mean_factor = scale * Vec4::new(-inverse_count);
        let input_factor = mean_factor * sum_dy_xhat * inverse_std;
        grad_coefficients[vector * COEFFICIENT_COUNT] = scale;
        grad_coefficients[vector * COEFFICIENT_COUNT + 1] = input_factor;
        grad_coefficients[vector * COEFFICIENT_COUNT + 2] = mean_factor * sum_dy - input_factor * mean;
    }
    bounds.instrument_kernel();
}

/// The optional stages of [`batch_norm_backward`].
#[derive(CubeLaunch, CubeType)]
pub struct BackwardStages {
    normalize: u32,
    accumulate: u32,
    unpool: u32,
}

/// `grad_input = a * gradient + b * input + c + grad_addend`. Without `normalize` that is
/// `gradient + grad_addend`. With `unpool`, `input` is the result of a fused max-pool, and each value
/// goes to its argmax in a `grad_input` of twice `spatial_size`; the other maps have `spatial_size`.
#[cube(launch)]
pub fn batch_norm_backward<W: Numeric>(
    gradient: &[Chunk<W>],
    input: &[Chunk<W>],
    grad_addend: &[Chunk<W>],
    grad_coefficients: &[Vec4],
    grad_input: &mut [Chunk<W>],
    grid: MapGrid,
    stages: BackwardStages,
    spatial_size: usize,
    image_count: usize,
    bounds: &mut BoundsCheck,
    #[comptime] storage: Storage,
    #[define(W)] _word: ElemType,
) {
    let (column, len) = (grid.get_column(), comptime![storage.part_count() * COEFFICIENT_COUNT]);
    let mut coefficients = Array::<Vec4>::new(len);
    if stages.normalize == 1 {
        #[unroll]
        for index in 0..len {
            coefficients[index] = grad_coefficients[column * len + index];
        }
    }
    for row in range_stepped(grid.get_first_row(), grid.row_count, grid.get_row_step()) {
        let index = row * grid.column_count + column;
        let (x, addend) = (input[index], load_if::<W>(stages.accumulate == 1, grad_addend, index));
        let mut chunk = gradient[index];
        #[unroll]
        for part in 0..comptime![storage.part_count()] {
            let start = comptime![part * COEFFICIENT_COUNT];
            let mut value = unpack::<W>(chunk, part, storage);
            if stages.normalize == 1 {
                let offset = coefficients[comptime![start + 1]] * unpack::<W>(x, part, storage);
                value = coefficients[start] * value + (offset + coefficients[comptime![start + 2]]);
            }
            chunk = pack::<W>(chunk, value + unpack::<W>(addend, part, storage), part, storage);
        }
        if stages.unpool == 1 {
            let corner = get_unpooled_row(row, spatial_size, image_count);
            #[unroll]
            for position in 0..POOL_WINDOW_LEN {
                let row = corner + (comptime![position / 2 * 2] * spatial_size + comptime![position % 2]) * image_count;
                grad_input[row * grid.column_count + column] =
                    mask_by_argmax::<W>(chunk, x, comptime![position as u32].runtime(), storage);
            }
        } else {
            grad_input[index] = chunk;
        }
    }
    bounds.instrument_kernel();
}
