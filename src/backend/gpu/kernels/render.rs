//! Renders augmented views of resident images, as the CPU's `batch` does.

use super::bounds::BoundsCheck;
use crate::dataset::augment::{AugmentParams, CropBox};
use crate::graph::INPUT_CHANNELS;
use cubecl::prelude::*;

/// One view's augmentation parameters, as the shader reads them.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct PackedView {
    buffer_index: u32,
    image_index: u32,
    /// `shift_y` and `shift_x`, as 16-bit fields biased by `SHIFT_BIAS`.
    shift: u32,
    /// Bit 0 mirrors, bit 1 pads with zeros instead of reflecting, bit 2 crops, and the upper half is the cutout's size.
    flags: u32,
    /// The cutout's top and left, as 16-bit fields.
    cutout_corner: u32,
    brightness: f32,
    contrast: f32,
    crop_start: [f32; 2],
    crop_length: [f32; 2],
}

const VIEW_LEN: usize = size_of::<PackedView>() / size_of::<u32>();
const SHIFT_BIAS: i32 = 1 << 15;

impl PackedView {
    pub fn new(augmentation: &AugmentParams, buffer_index: usize, image_index: usize, stored_size: usize) -> Self {
        let crop = augmentation.crop.unwrap_or(CropBox::whole(stored_size));
        let [shift_y, shift_x] = augmentation.shift.map(|shift| (shift + SHIFT_BIAS) as u32);
        let cutout = augmentation.cutout;
        Self {
            buffer_index: buffer_index as u32,
            image_index: image_index as u32,
            shift: shift_y | shift_x << 16,
            flags: u32::from(augmentation.mirror)
                | u32::from(augmentation.zero_padding) << 1
                | u32::from(augmentation.crop.is_some()) << 2
                | (cutout.size as u32) << 16,
            cutout_corner: cutout.top as u32 | (cutout.left as u32) << 16,
            brightness: augmentation.brightness,
            contrast: augmentation.contrast,
            crop_start: crop.start,
            crop_length: crop.length,
        }
    }
}

/// `normalized = byte * scale + offset`, for one color channel.
#[derive(CubeLaunch, CubeType)]
pub struct ChannelAffine {
    scale: f32,
    offset: f32,
}

/// Whether `coordinate + shift` is inside an image of `size`, and that coordinate reflected at the edges.
#[cube]
fn shift_coordinate(coordinate: usize, biased_shift: u32, size: usize) -> (bool, usize) {
    let (shifted, last) = (coordinate as i32 + biased_shift as i32 - SHIFT_BIAS, size as i32 - 1);
    (shifted >= 0 && shifted <= last, (last - (last - shifted.abs()).abs()) as usize)
}

/// The centre of pixel `index` of `size` in the stored image, given the bits of the crop's start and length.
#[cube]
fn locate_source(index: usize, crop_start: u32, crop_length: u32, size: usize, stored_size: usize) -> f32 {
    let length = f32::reinterpret(crop_length);
    // A GPU's division is inexact, even of equal numbers.
    let step = select(length == size as f32, 1f32, length / size as f32);
    ((index as f32 + 0.5) * step - 0.5 + f32::reinterpret(crop_start)).max(0.0).min((stored_size - 1) as f32)
}

/// `pixels` holds `[image][3][stored_size][stored_size]` bytes, four to a word. `batch` is
/// `[view][3][size][size]`, resized bilinearly. A thread takes one pixel of one view, if its image is in this buffer.
#[cube(launch)]
pub fn render_views(
    pixels: &[u32],
    views: &[u32],
    batch: &mut [f32],
    normalization: Sequence<ChannelAffine>,
    buffer_index: u32,
    stored_size: usize,
    size: usize,
    bounds: &mut BoundsCheck,
) {
    let (view_index, pixel) = (ABSOLUTE_POS / (size * size), ABSOLUTE_POS % (size * size));
    let view = (view_index * VIEW_LEN).min(views.len() - VIEW_LEN);
    if view_index * VIEW_LEN < views.len() && views[view] == buffer_index {
        let (shift, flags, cutout_corner) = (views[view + 2], views[view + 3], views[view + 4]);
        let (brightness, contrast) = (f32::reinterpret(views[view + 5]), f32::reinterpret(views[view + 6]));
        let source_y = locate_source(pixel / size, views[view + 7], views[view + 9], size, stored_size);
        let source_x = locate_source(pixel % size, views[view + 8], views[view + 10], size, stored_size);
        // Uncropped at the stored size, one sample has all the weight.
        let is_resized = size != stored_size || flags & 4 == 4;
        let last = stored_size - 1 - usize::cast_from(is_resized);
        let (top, left) = ((source_y as usize).min(last), (source_x as usize).min(last));
        let mut sums = Array::<f32>::new(INPUT_CHANNELS);
        #[unroll]
        for channel in 0..INPUT_CHANNELS {
            sums[channel] = 0f32;
        }
        for sample in 0..select(is_resized, 4usize, 1usize) {
            let (y, x) = (top + sample / 2, left + sample % 2);
            // Before the cutout's corner these differences wrap around, and are large.
            let is_cut =
                y as u32 - (cutout_corner & 0xffff) < flags >> 16 && x as u32 - (cutout_corner >> 16) < flags >> 16;
            let weight = (1.0 - (source_y - y as f32).abs()) * (1.0 - (source_x - x as f32).abs());
            let (is_row_inside, row) = shift_coordinate(y, shift & 0xffff, stored_size);
            let mirrored_x = select(flags & 1 == 1, stored_size - 1 - x, x);
            let (is_column_inside, column) = shift_coordinate(mirrored_x, shift >> 16, stored_size);
            let is_blank = is_cut || flags & 2 == 2 && !(is_row_inside && is_column_inside);
            #[unroll]
            for channel in 0..INPUT_CHANNELS {
                let plane = views[view + 1] as usize * INPUT_CHANNELS + channel;
                let index = (plane * stored_size + row) * stored_size + column;
                let byte = pixels[index / 4] >> (index % 4 * 8) as u32 & 255;
                let affine = normalization.index(channel);
                let value = (byte as f32 * affine.scale + affine.offset + brightness) * contrast;
                sums[channel] += select(is_blank, 0f32, weight * value);
            }
        }
        #[unroll]
        for channel in 0..INPUT_CHANNELS {
            batch[(view_index * INPUT_CHANNELS + channel) * size * size + pixel] = sums[channel];
        }
    }
    bounds.instrument_kernel();
}

/// The rectangle in which a batch is mixed. The ends are exclusive.
#[derive(CubeLaunch, CubeType)]
pub struct MixRegion {
    top: usize,
    bottom: usize,
    left: usize,
    right: usize,
}

/// `images` and `mixed` are `[image][3][size][size]`. A thread takes one value, and its partner is an image earlier.
#[cube(launch)]
pub fn mix_batch(
    images: &[f32],
    mixed: &mut [f32],
    region: MixRegion,
    partner_weight: f32,
    size: usize,
    bounds: &mut BoundsCheck,
) {
    if ABSOLUTE_POS < mixed.len() {
        let (y, x) = (ABSOLUTE_POS / size % size, ABSOLUTE_POS % size);
        let is_inside = y >= region.top && y < region.bottom && x >= region.left && x < region.right;
        let pixel = images[ABSOLUTE_POS];
        let partner = images[(ABSOLUTE_POS + mixed.len() - INPUT_CHANNELS * size * size) % mixed.len()];
        mixed[ABSOLUTE_POS] = select(is_inside, pixel + partner_weight * (partner - pixel), pixel);
    }
    bounds.instrument_kernel();
}
