//! A convolution weight's gradient, as a split-K implicit GEMM.
//!
//! m runs over the taps and input channels, n over the output channels, and k over the output
//! pixels and the images. A k-tile is a run of images at one pixel.

use super::super::bounds::BoundsCheck;
use super::super::get_cube_index;
use super::super::pointwise::load_if;
use super::super::vector::{Chunk, Vec4};
use super::tile::TileConfig;
use super::{Mma, OutputTile, Prefetched, TileLoader, get_line, get_line_position, run_main_loop};
use cubecl::prelude::*;

/// Both dimensions of a partial result are padded to this, so that fragments are stored whole.
pub const PARTIAL_ALIGNMENT: usize = 16;

/// Channels are counted in chunks.
#[derive(CubeLaunch, CubeType)]
pub struct WgradShape {
    kernel_size: usize,
    stride: usize,
    padding: usize,
    input_size: usize,
    in_channels: usize,
    output_size: usize,
    out_channels: usize,
    image_count: usize,
    split_count: usize,
    /// Where this launch's first partial result starts, in [`Vec4`]s.
    partial_offset: usize,
}

#[cube]
impl WgradShape {
    /// Along one axis, the output coordinates at which some tap in `first_tap..=last_tap` may read a real pixel.
    fn find_output_range(&self, first_tap: usize, last_tap: usize) -> (usize, usize) {
        let end = ((self.input_size + self.padding).max(first_tap) - first_tap).div_ceil(self.stride);
        let end = end.min(self.output_size);
        ((self.padding.max(last_tap) - last_tap).div_ceil(self.stride).min(end), end)
    }
}

#[derive(CubeType)]
struct WgradLoader {
    stride: usize,
    input_size: usize,
    in_channels: usize,
    output_size: usize,
    out_channels: usize,
    image_count: usize,
    /// This thread's tap less the padding, which may wrap around, and its channels in both operands.
    tap_y: usize,
    tap_x: usize,
    in_channel: usize,
    out_channel: usize,
    first_x: usize,
    end_x: usize,
    /// The next k-tile.
    y: usize,
    x: usize,
    image: usize,
}

#[cube]
impl TileLoader for WgradLoader {
    fn load_next<W: Numeric>(
        this: &mut Self,
        input: &[Chunk<W>],
        grad_output: &[Chunk<W>],
        pooled_output: &[Chunk<W>],
        prefetched: &mut Prefetched<W>,
        #[comptime] tile: TileConfig,
    ) {
        let (lhs, rhs) = comptime![(tile.get_lhs_layout(), tile.get_rhs_layout())];
        let (input_y, input_x) = (this.y * this.stride + this.tap_y, this.x * this.stride + this.tap_x);
        let image_end = select(input_y < this.input_size && input_x < this.input_size, this.image_count, 0usize);
        let input_row = (input_y * this.input_size + input_x) * this.image_count;
        #[unroll]
        for index in 0..comptime![lhs.get_chunks_per_thread()] {
            let image = this.image + get_line(index, lhs);
            let offset = (input_row + image) * this.in_channels + this.in_channel;
            prefetched.lhs[index] = load_if::<W>(image < image_end, input, offset);
        }
        // Past the last image or channel, the clamped index reads values that meet zeros or make unused columns.
        let shift = comptime![usize::from(tile.unpools_rhs)].runtime();
        let output_row =
            ((this.y >> shift) * (this.output_size >> shift) + (this.x >> shift)) * this.image_count + this.image;
        prefetched.rhs_position = (this.y % 2 * 2 + this.x % 2) as u32;
        #[unroll]
        for index in 0..comptime![rhs.get_chunks_per_thread()] {
            let offset = (output_row + get_line(index, rhs)) * this.out_channels + this.out_channel;
            let offset = offset.min(grad_output.len() - 1);
            prefetched.rhs[index] = grad_output[offset];
            if comptime![tile.unpools_rhs] {
                prefetched.rhs_pooled[index] = pooled_output[offset];
            }
        }

        let ends_pixel = this.image + tile.depth >= this.image_count;
        let ends_row = ends_pixel && this.x + 1 == this.end_x;
        this.image = select(ends_pixel, 0usize, this.image + tile.depth);
        this.x = select(ends_row, this.first_x, this.x + usize::cast_from(ends_pixel));
        this.y += usize::cast_from(ends_row);
    }
}

/// Writes `split_count` partial results, each `[tap][in_channel][out_channel]`, to `partials`. With
/// [`TileConfig::unpools_rhs`], `grad_output` and `pooled_output` have half of `shape.output_size`.
#[cube(launch)]
pub fn conv_wgrad<M: Mma, W: Numeric>(
    input: &[Chunk<W>],
    grad_output: &[Chunk<W>],
    pooled_output: &[Chunk<W>],
    partials: &mut [Vec4],
    shape: WgradShape,
    bounds: &mut BoundsCheck,
    #[comptime] tile: TileConfig,
    #[define(W)] _word: ElemType,
) {
    let (lhs, rhs, chunk_len) = comptime![(tile.get_lhs_layout(), tile.get_rhs_layout(), tile.storage.chunk_len())];
    let (kernel_size, in_channels) = (shape.kernel_size, shape.in_channels);
    let row_chunks = kernel_size * kernel_size * in_channels;
    let (row_tiles, column_tiles) = (row_chunks.div_ceil(lhs.line_len), shape.out_channels.div_ceil(rhs.line_len));
    // Spare cubes repeat the last split, which keeps barriers in uniform control flow.
    let split = (get_cube_index() / (row_tiles * column_tiles)).min(shape.split_count - 1);
    let first_row = get_cube_index() / column_tiles % row_tiles * lhs.line_len;
    let first_column = get_cube_index() % column_tiles * rhs.line_len;

    // The tile skips the pixels at which all its taps read padding.
    let (first_tap, last_tap) =
        (first_row / in_channels, ((first_row + lhs.line_len).min(row_chunks) - 1) / in_channels);
    let is_one_row = first_tap / kernel_size == last_tap / kernel_size;
    let (first_y, end_y) = shape.find_output_range(first_tap / kernel_size, last_tap / kernel_size);
    let (first_x, end_x) = shape.find_output_range(
        select(is_one_row, first_tap % kernel_size, 0usize),
        select(is_one_row, last_tap % kernel_size, kernel_size - 1),
    );
    let pixel_steps = shape.image_count.div_ceil(tile.depth);
    let total_steps = (end_y - first_y) * (end_x - first_x) * pixel_steps;
    let split_steps = total_steps.div_ceil(shape.split_count);
    let first_step = (split * split_steps).min(total_steps);
    let (first_pixel, width) = (first_step / pixel_steps, (end_x - first_x).max(1));

    // A thread past the last row repeats that row, whose extra results are padding.
    let row = (first_row + get_line_position(lhs)).min(row_chunks - 1);
    let mut loader = WgradLoader {
        stride: shape.stride,
        input_size: shape.input_size,
        in_channels,
        output_size: shape.output_size,
        out_channels: shape.out_channels,
        image_count: shape.image_count,
        tap_y: row / in_channels / kernel_size - shape.padding,
        tap_x: row / in_channels % kernel_size - shape.padding,
        in_channel: row % in_channels,
        out_channel: first_column + get_line_position(rhs),
        first_x,
        end_x,
        y: first_y + first_pixel / width,
        x: first_x + first_pixel % width,
        image: first_step % pixel_steps * tile.depth,
    };
    let mut shared = Shared::<[Chunk<W>]>::new_aligned_slice(comptime![tile.get_operands_len()], 32usize);
    let step_count = split_steps.min(total_steps - first_step);
    let accumulators = run_main_loop::<M, WgradLoader, W>(
        &mut loader,
        input,
        grad_output,
        pooled_output,
        &mut shared,
        step_count,
        tile,
    );

    let row_count = (row_chunks * chunk_len).div_ceil(PARTIAL_ALIGNMENT) * PARTIAL_ALIGNMENT;
    let column_count = (shape.out_channels * chunk_len).div_ceil(PARTIAL_ALIGNMENT) * PARTIAL_ALIGNMENT;
    let (top, left) = (first_row * chunk_len, first_column * chunk_len);
    let output = OutputTile {
        offset: shape.partial_offset + ((split * row_count + top) * (column_count / 4) + left / 4),
        stride: column_count / 4,
        row_count: row_count - top,
        column_count: column_count - left,
    };
    M::store_to_buffer(&accumulators, partials, &output, tile);
    bounds.instrument_kernel();
}
