//! A convolution of the input images with a large kernel, as a 1x1 convolution of their patches.
//!
//! im2col would spend a whole vector on the three colours of each tap. Here a vector is one row of
//! the window in one colour, so it is a single load. Its lanes past the kernel meet zero weights.

use super::algorithm::ConvShape;
use super::conv::Convolution;
use super::operand::{Operand, Source};
use super::planes::PlaneIndex;
use super::simd::Simd;
use crate::graph::{INPUT_CHANNELS, MapShape, Window};

/// Smaller kernels have Winograd tiles, or few taps.
const MIN_KERNEL_SIZE: usize = 4;

pub struct Patches<'a> {
    /// `[batch, 3, image_size, image_size]`.
    images: &'a [f32],
    image_size: usize,
    window: Window,
    /// `[3 * kernel_size, LANES, out_channels]`.
    padded_weight: Vec<f32>,
}

impl<'a> Patches<'a> {
    /// Returns `None` unless `conv` reads the images with a kernel that suits this form.
    pub fn new<S: Simd>(conv: &Convolution<'a, S>) -> Option<Self> {
        let (Source::Images(images), ConvShape { input, output, window, .. }) = (&conv.input.source, conv.shape) else {
            return None;
        };
        if !(MIN_KERNEL_SIZE..=S::LANES).contains(&window.kernel_size) {
            return None;
        }
        let mut padded_weight = vec![0.0; INPUT_CHANNELS * window.kernel_size * S::LANES * output.channels];
        let rows = conv.weight.chunks(window.kernel_size * output.channels);
        for (padded, row) in padded_weight.chunks_mut(S::LANES * output.channels).zip(rows) {
            padded[..row.len()].copy_from_slice(row);
        }
        Some(Self { images, image_size: input.spatial_size, window, padded_weight })
    }

    /// The equivalent of the convolution that this was made from. It has no input gradient.
    pub fn to_pointwise<S: Simd>(&self, conv: &Convolution<S>) -> Convolution<'_, S> {
        let channels = INPUT_CHANNELS * self.window.kernel_size * S::LANES;
        let shape = MapShape { channels, spatial_size: conv.shape.unpooled_size() };
        Convolution {
            s: conv.s,
            shape: ConvShape { input: shape, window: Window::padded(1, 1), ..conv.shape },
            input: Operand { source: Source::Patches(self), activation: None, shape },
            weight: &self.padded_weight,
        }
    }

    /// Writes the kernel's part of `padded`, the weight gradient of [`to_pointwise`](Self::to_pointwise), to `grad_weight`.
    pub fn unpad_gradient(&self, padded: &[f32], grad_weight: &mut [f32]) {
        let row_count = INPUT_CHANNELS * self.window.kernel_size;
        for (row, padded) in
            grad_weight.chunks_mut(grad_weight.len() / row_count).zip(padded.chunks(padded.len() / row_count))
        {
            row.copy_from_slice(&padded[..row.len()]);
        }
    }

    /// Calls `visit(y, x, value)` for the `size` by `size` pixels of one plane.
    #[inline(always)]
    pub fn visit_pixels<S: Simd>(
        &self,
        s: S,
        index: PlaneIndex,
        size: usize,
        mut visit: impl FnMut(usize, usize, S::Vector),
    ) {
        let (Window { kernel_size, stride, padding }, image_size) = (self.window, self.image_size);
        let colour = index.image * INPUT_CHANNELS + index.vector / kernel_size;
        let pixels = &self.images[colour * image_size * image_size..][..image_size * image_size];
        let mut padded_row = vec![0.0; image_size + 2 * padding + S::LANES];
        for y in 0..size {
            let interior = &mut padded_row[padding..][..image_size];
            match (y * stride + index.vector % kernel_size).checked_sub(padding) {
                Some(row) if row < image_size => interior.copy_from_slice(&pixels[row * image_size..][..image_size]),
                _ => interior.fill(0.0),
            }
            for x in 0..size {
                visit(y, x, s.load(&padded_row[x * stride..][..S::LANES], 0));
            }
        }
    }
}
