//! Pooling: the 2x2 max-pool that convolutions fuse, and max-pools and subsampling of their own.
//!
//! A fused pool stores no index map. In training, the two lowest mantissa bits of each pooled value
//! hold its position in the window.

use super::bounds::BoundsCheck;
use super::vector::{Chunk, Four, Storage, Vec4, pack, unpack};
use cubecl::prelude::*;

pub const POOL_WINDOW_LEN: usize = 4;

type Bits = Vector<u32, Four>;

/// Of an f32, the lowest mantissa bit that `storage` keeps.
fn get_lowest_bit(storage: Storage) -> u32 {
    if storage == Storage::F32 { 0 } else { 13 }
}

/// The maximum of the four chunks at `shared[first + position * step]`. Ties go to the first.
#[cube]
pub fn max_pool_window<W: Numeric>(
    shared: &[Chunk<W>],
    first: usize,
    encode_argmax: bool,
    #[comptime] step: usize,
    #[comptime] storage: Storage,
) -> Chunk<W> {
    let lowest_bit = comptime![get_lowest_bit(storage)];
    // Subnormal values may be flushed to zero, which would lose the argmax.
    let smallest_normal = comptime![if storage == Storage::F32 { 0x0080_0000u32 } else { 0x3880_0000 }];
    let mut pooled = shared[first];
    #[unroll]
    for part in 0..comptime![storage.part_count()] {
        let mut maximum = unpack::<W>(pooled, part, storage);
        let mut argmax = Bits::zeroed();
        #[unroll]
        for position in 1..POOL_WINDOW_LEN {
            let value = unpack::<W>(shared[first + comptime![position * step]], part, storage);
            let is_greater = value.greater_than(&maximum);
            argmax = select_many(is_greater, Bits::new(comptime![(position as u32) << lowest_bit].runtime()), argmax);
            maximum = select_many(is_greater, value, maximum);
        }
        if encode_argmax {
            let bits = Bits::reinterpret(maximum);
            let magnitude = bits & Bits::new(comptime![!(1u32 << 31 | 3 << lowest_bit)].runtime());
            let sign = bits & Bits::new(1u32 << 31);
            maximum = Vec4::reinterpret(sign | magnitude.max(Bits::new(smallest_normal.runtime())) | argmax);
        }
        pooled = pack::<W>(pooled, maximum, part, storage);
    }
    pooled
}

/// `gradient` where the argmax encoded in `pooled` is `position`, and zero elsewhere.
#[cube]
pub fn mask_by_argmax<W: Numeric>(
    gradient: Chunk<W>,
    pooled: Chunk<W>,
    position: u32,
    #[comptime] storage: Storage,
) -> Chunk<W> {
    let lowest_bit = comptime![get_lowest_bit(storage)];
    let mut masked = gradient;
    #[unroll]
    for part in 0..comptime![storage.part_count()] {
        let bits = Bits::reinterpret(unpack::<W>(pooled, part, storage));
        let argmax = bits & Bits::new(comptime![3u32 << lowest_bit].runtime());
        let is_argmax = argmax.equal(&Bits::new(position << lowest_bit));
        let value = select_many(is_argmax, unpack::<W>(gradient, part, storage), Vec4::zeroed());
        masked = pack::<W>(masked, value, part, storage);
    }
    masked
}

/// The row of the window's first pixel in the unpooled map, for `row` of a pooled map of `spatial_size`.
#[cube]
pub fn get_unpooled_row(row: usize, spatial_size: usize, image_count: usize) -> usize {
    let pixel = row / image_count;
    row + (pixel + pixel / spatial_size * 2 * spatial_size) * image_count
}

/// A max-pool of any window. A window of one pixel subsamples. Channel counts are padded, and
/// output channels past `in_channels` are zero.
#[derive(CubeLaunch, CubeType)]
pub struct PoolShape {
    kernel_size: usize,
    stride: usize,
    padding: usize,
    input_size: usize,
    output_size: usize,
    image_count: usize,
    in_channels: usize,
    out_channels: usize,
}

#[cube]
impl PoolShape {
    /// The index in `input` of the first maximum of the window at (`y`, `x`).
    fn find_argmax<E: Float>(&self, input: &[E], y: usize, x: usize, image: usize, channel: usize) -> usize {
        let (top, left) = (y * self.stride, x * self.stride);
        let (first_y, first_x) = (top.max(self.padding) - self.padding, left.max(self.padding) - self.padding);
        let pixel_len = self.image_count * self.in_channels;
        let start = image * self.in_channels + channel;
        let mut argmax = (first_y * self.input_size + first_x) * pixel_len + start;
        for y in first_y..(top + self.kernel_size - self.padding).min(self.input_size) {
            for x in first_x..(left + self.kernel_size - self.padding).min(self.input_size) {
                let index = (y * self.input_size + x) * pixel_len + start;
                argmax = select(input[index] > input[argmax], index, argmax);
            }
        }
        argmax
    }

    /// The first output coordinate whose window covers input coordinate `position`.
    fn find_first_window(&self, position: usize) -> usize {
        ((position + self.padding + self.stride).max(self.kernel_size) - self.kernel_size) / self.stride
    }

    fn find_window_end(&self, position: usize) -> usize {
        ((position + self.padding) / self.stride + 1).min(self.output_size)
    }
}

/// A thread for each element of `output`.
#[cube(launch)]
pub fn max_pool_forward<E: Float>(
    input: &[E],
    output: &mut [E],
    shape: PoolShape,
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < output.len() {
        let (row, channel) = (ABSOLUTE_POS / shape.out_channels, ABSOLUTE_POS % shape.out_channels);
        let (pixel, image) = (row / shape.image_count, row % shape.image_count);
        let mut value = E::from_int(0);
        if channel < shape.in_channels {
            let (y, x) = (pixel / shape.output_size, pixel % shape.output_size);
            value = input[shape.find_argmax::<E>(input, y, x, image, channel)];
        }
        output[ABSOLUTE_POS] = value;
    }
    bounds.instrument_kernel();
}

/// A thread for each element of `grad_input`, which gathers from the windows whose argmax it is.
#[cube(launch)]
pub fn max_pool_backward<E: Float>(
    input: &[E],
    grad_output: &[E],
    grad_input: &mut [E],
    shape: PoolShape,
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < grad_input.len() {
        let (row, channel) = (ABSOLUTE_POS / shape.in_channels, ABSOLUTE_POS % shape.in_channels);
        let (pixel, image) = (row / shape.image_count, row % shape.image_count);
        let (input_y, input_x) = (pixel / shape.input_size, pixel % shape.input_size);
        let mut sum = 0f32;
        for y in shape.find_first_window(input_y)..shape.find_window_end(input_y) {
            for x in shape.find_first_window(input_x)..shape.find_window_end(input_x) {
                if shape.find_argmax::<E>(input, y, x, image, channel) == ABSOLUTE_POS {
                    let output_row = (y * shape.output_size + x) * shape.image_count + image;
                    sum += f32::cast_from(grad_output[output_row * shape.out_channels + channel]);
                }
            }
        }
        grad_input[ABSOLUTE_POS] = E::cast_from(sum);
    }
    bounds.instrument_kernel();
}
