//! Conversions between the layouts of stored tensors and those of the GEMMs.
//!
//! Weights are stored as `[in_channel][tap][out_channel]` in f32, and packed as
//! `[tap][in_channel][out_channel]` with padded channels. Kernels that cover many tensors in one
//! launch read a table with a row of `u32` fields for each cube.

use super::batch_norm::AffineLayout;
use super::bounds::BoundsCheck;
use super::gemm::wgrad::PARTIAL_ALIGNMENT;
use super::reduce::sum_strided;
use super::vector::{CHANNEL_ALIGNMENT, Four, Vec4, count_remaining, load_unaligned, store_unaligned};
use super::{CUBE_SIZE, get_cube_index};
use crate::graph::INPUT_CHANNELS;
use cubecl::prelude::*;

/// Fields in a table row.
pub const TABLE_ROW_LEN: usize = 9;
pub type TableRow = [usize; TABLE_ROW_LEN];

/// Field `index` of this cube's table row. Spare cubes get the last row.
#[cube]
pub fn get_table_field(table: &[u32], #[comptime] index: usize) -> usize {
    table[(get_cube_index() * TABLE_ROW_LEN).min(table.len() - TABLE_ROW_LEN) + index] as usize
}

#[cube]
pub fn has_table_row(table: &[u32]) -> bool {
    get_cube_index() * TABLE_ROW_LEN < table.len()
}

/// One convolution's weight. In a table row it takes the first four fields.
#[derive(Clone, Copy, Hash)]
pub struct WeightShape {
    pub param_offset: usize,
    pub tap_count: usize,
    pub in_channels: usize,
    pub out_channels: usize,
}

/// For [`Vec4`] number `vector` of the packed weight that this cube's row describes, with output channels padded to
/// `alignment`: the offset of its first element in the flat buffer, and how many of its elements are not padding.
#[cube]
fn locate_weight(table: &[u32], vector: usize, #[comptime] alignment: usize) -> (usize, usize) {
    let (tap_count, in_channels) = (get_table_field(table, 1usize), get_table_field(table, 2usize));
    let out_channels = get_table_field(table, 3usize);
    let row_len = out_channels.div_ceil(alignment) * alignment;
    let tap_len = in_channels.div_ceil(CHANNEL_ALIGNMENT) * CHANNEL_ALIGNMENT;
    let (row, out_channel) = (vector * 4 / row_len, vector * 4 % row_len);
    let (tap, in_channel) = (row / tap_len, row % tap_len);
    let offset = get_table_field(table, 0usize) + (in_channel * tap_count + tap) * out_channels + out_channel;
    (offset, select(in_channel < in_channels && tap < tap_count, count_remaining(out_channels, out_channel), 0usize))
}

/// The work of one cube of [`pack_params`], on `CUBE_SIZE` [`Vec4`]s from number `first` on, before number `end`.
#[derive(Clone, Copy, Hash)]
pub struct PackTask {
    pub source: PackSource,
    /// In [`Vec4`]s, in the packed weights or in the coefficients.
    pub output_offset: usize,
    pub first: usize,
    pub end: usize,
}

/// The fields are those of [`AffineLayout`].
#[derive(Clone, Copy, Hash)]
pub struct AffineShape {
    pub channels: usize,
    pub scale_offset: usize,
    pub bias_offset: usize,
    pub statistics_offset: usize,
}

#[derive(Clone, Copy, Hash)]
pub enum PackSource {
    Weight(WeightShape),
    Affine(AffineShape),
}

impl From<PackTask> for TableRow {
    fn from(PackTask { source, output_offset, first, end }: PackTask) -> Self {
        match source {
            PackSource::Weight(WeightShape { param_offset, tap_count, in_channels, out_channels }) => {
                [param_offset, tap_count, in_channels, out_channels, output_offset, first, end, 1, 0]
            }
            PackSource::Affine(AffineShape { channels, scale_offset, bias_offset, statistics_offset }) => {
                [channels, scale_offset, bias_offset, statistics_offset, output_offset, first, end, 0, 0]
            }
        }
    }
}

/// Packs convolution weights, and folds biases and running statistics into pointwise coefficients.
#[cube(launch)]
pub fn pack_params<E: Float>(
    params: &[f32],
    running_statistics: &[f32],
    table: &[u32],
    packed_weights: &mut [Vector<E, Four>],
    coefficients: &mut [Vec4],
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    let (output_offset, vector) = (get_table_field(table, 4usize), get_table_field(table, 5usize) + UNIT_POS as usize);
    if has_table_row(table) && vector < get_table_field(table, 6usize) {
        if get_table_field(table, 7usize) == 1 {
            let (offset, valid_count) = locate_weight(table, vector, CHANNEL_ALIGNMENT);
            packed_weights[output_offset + vector] = Vector::cast_from(load_unaligned(params, offset, valid_count));
        } else {
            let layout = AffineLayout {
                channels: get_table_field(table, 0usize),
                scale_offset: get_table_field(table, 1usize),
                bias_offset: get_table_field(table, 2usize),
                statistics_offset: get_table_field(table, 3usize),
                coefficient_offset: output_offset,
            };
            let (mean, inverse_std) = layout.load_statistics(running_statistics, vector);
            layout.store_coefficients(coefficients, params, vector, mean, inverse_std);
        }
    }
    bounds.instrument_kernel();
}

/// [`Vec4`]s that a cube of [`reduce_wgrad`] computes; the rest of its threads share the splits.
pub const WGRAD_REDUCE_WIDTH: usize = 64;

/// The work of one cube of [`reduce_wgrad`]. Offsets are in [`Vec4`]s.
#[derive(Clone, Copy, Hash)]
pub struct WgradReduceTask {
    pub weight: WeightShape,
    /// The weight's splits lie in `partial_start..partial_end`, `split_len` apart.
    pub partial_start: usize,
    pub partial_end: usize,
    pub split_len: usize,
    pub first: usize,
}

impl From<WgradReduceTask> for TableRow {
    fn from(WgradReduceTask { weight, partial_start, partial_end, split_len, first }: WgradReduceTask) -> Self {
        let WeightShape { param_offset, tap_count, in_channels, out_channels } = weight;
        [param_offset, tap_count, in_channels, out_channels, partial_start, partial_end, split_len, first, 0]
    }
}

/// Adds the split-K partial results of weight gradients, which have the packed layout, into the flat gradient.
#[cube(launch)]
pub fn reduce_wgrad(partials: &[Vec4], table: &[u32], grad_params: &mut [f32], bounds: &mut BoundsCheck) {
    let (thread, split_len) = (UNIT_POS as usize, get_table_field(table, 6usize));
    let vector = get_table_field(table, 7usize) + thread % WGRAD_REDUCE_WIDTH;
    let (offset, valid_count) = locate_weight(table, vector, PARTIAL_ALIGNMENT);
    let start = get_table_field(table, 4usize) + thread / WGRAD_REDUCE_WIDTH * split_len + vector;
    let end = select(valid_count > 0, get_table_field(table, 5usize), 0usize);
    let mut shared = Shared::<[Vec4]>::new_slice(CUBE_SIZE);
    shared[thread] = sum_strided(partials, start, end, CUBE_SIZE / WGRAD_REDUCE_WIDTH * split_len);
    sync_cube();
    if has_table_row(table) && thread < WGRAD_REDUCE_WIDTH {
        store_unaligned(grad_params, offset, valid_count, sum_strided(&shared, thread, CUBE_SIZE, WGRAD_REDUCE_WIDTH));
    }
    bounds.instrument_kernel();
}

/// One shard's images, which are `first_image..first_image + image_count` of a `[batch][3][y][x]` tensor.
#[derive(CubeLaunch, CubeType)]
pub struct ImageRange {
    first_image: usize,
    image_count: usize,
    pixel_count: usize,
}

/// Consecutive threads take this many pixels of an image, which coalesces the accesses on both sides.
pub const PIXEL_RUN: usize = 8;

#[cube]
impl ImageRange {
    /// Whether this thread has a row, its first [`Vec4`] in the map, and its red value's index in the images.
    fn locate_row(&self) -> (bool, usize, usize) {
        let run = ABSOLUTE_POS / PIXEL_RUN;
        let (pixel, image) = (run / self.image_count * PIXEL_RUN + ABSOLUTE_POS % PIXEL_RUN, run % self.image_count);
        let vector = (pixel * self.image_count + image) * (CHANNEL_ALIGNMENT / 4);
        (pixel < self.pixel_count, vector, (self.first_image + image) * INPUT_CHANNELS * self.pixel_count + pixel)
    }
}

#[cube(launch)]
pub fn images_to_map<E: Float>(
    images: &[f32],
    map: &mut [Vector<E, Four>],
    range: ImageRange,
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    let (in_bounds, vector, offset) = range.locate_row();
    if in_bounds {
        let mut pixel = Vec4::zeroed();
        #[unroll]
        for channel in 0..INPUT_CHANNELS {
            pixel.insert(channel, images[offset + channel * range.pixel_count]);
        }
        map[vector] = Vector::cast_from(pixel);
        map[vector + 1] = Vector::zeroed();
    }
    bounds.instrument_kernel();
}

#[cube(launch)]
pub fn map_to_images<E: Float>(
    map: &[Vector<E, Four>],
    images: &mut [f32],
    range: ImageRange,
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    let (in_bounds, vector, offset) = range.locate_row();
    if in_bounds {
        let pixel = Vec4::cast_from(map[vector]);
        #[unroll]
        for channel in 0..INPUT_CHANNELS {
            images[offset + channel * range.pixel_count] = pixel.extract(channel);
        }
    }
    bounds.instrument_kernel();
}
