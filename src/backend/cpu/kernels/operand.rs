//! A kernel's input feature map. Batch norm, a residual sum and the activation are applied on load,
//! a plane at a time, so their results need not be stored.

use super::activation::activate;
use super::batch_norm::{ChannelAffine, Sums};
use super::patches::Patches;
use super::planes::PlaneIndex;
use super::simd::Simd;
use crate::graph::{Activation, INPUT_CHANNELS, MapShape};

/// Rows of the input images that one row of the stem's 2x2 convolution reads.
const STEM_ROWS: usize = 2 * INPUT_CHANNELS;

pub struct Operand<'a, S: Simd> {
    pub source: Source<'a, S>,
    /// Applied to the value of `source`.
    pub activation: Option<Activation>,
    pub shape: MapShape,
}

pub enum Source<'a, S: Simd> {
    /// `[batch, 3, size, size]`.
    Images(&'a [f32]),
    Patches(&'a Patches<'a>),
    /// The 2x2 convolution of `images`, `[batch, 3, size + 1, size + 1]`, with `weight`, `[3, 2, 2, channels]`.
    Stem {
        images: &'a [f32],
        weight: &'a [f32],
        bias: &'a [f32],
    },
    /// `input + activation(residual)`, each after its affine map.
    Stored {
        input: AffineMap<'a, S>,
        residual: Option<(AffineMap<'a, S>, Option<Activation>)>,
    },
}

/// A stored feature map with a per-channel affine map.
#[derive(Clone, Copy)]
pub struct AffineMap<'a, S: Simd> {
    pub values: &'a [S::Stored],
    /// By vector of channels. Empty for the identity.
    pub affines: &'a [ChannelAffine<S>],
}

impl<S: Simd> AffineMap<'_, S> {
    #[inline(always)]
    pub fn get_plane(&self, index: PlaneIndex, shape: MapShape) -> (&[S::Stored], ChannelAffine<S>) {
        let affine = if self.affines.is_empty() { ChannelAffine::identity() } else { self.affines[index.vector] };
        (index.slice::<S, _>(self.values, shape), affine)
    }
}

/// The operand at one pixel. Inlining drops the fields that a caller ignores.
struct Pixel<S: Simd> {
    value: S::Vector,
    activation_derivative: S::Vector,
    xhat: S::Vector,
}

impl<S: Simd> Pixel<S> {
    #[inline(always)]
    fn new(s: S, activation: Option<Activation>, pre_activation: S::Vector, xhat: S::Vector) -> Self {
        let (value, activation_derivative) = match activation {
            Some(function) => activate(s, function, pre_activation),
            None => (pre_activation, s.splat(1.0)),
        };
        Self { value, activation_derivative, xhat }
    }
}

impl<S: Simd> Operand<'_, S> {
    /// Writes pixel `(y, x)` of one plane to `plane[y * row_stride + x]`.
    #[inline(never)]
    pub fn load_plane(&self, s: S, index: PlaneIndex, plane: &mut [S::Vector], row_stride: usize) {
        s.run(
            #[inline(always)]
            move || {
                self.visit_pixels(
                    s,
                    index,
                    #[inline(always)]
                    move |y, x, pixel| plane[y * row_stride + x] = pixel.value,
                )
            },
        );
    }

    /// Multiplies `grad_plane[y * row_stride + x]`, plus the content of `output` if `accumulate`, by the
    /// activation's derivative. Stores the product `dy` in `output`, `[y][x]`, unless that is empty.
    /// Returns the sums of `dy` and `dy * xhat`.
    #[inline(never)]
    pub fn activation_backward(
        &self,
        s: S,
        index: PlaneIndex,
        (grad_plane, row_stride): (&[S::Vector], usize),
        output: &mut [S::Stored],
        accumulate: bool,
    ) -> Sums<S> {
        s.run(
            #[inline(always)]
            move || {
                let (mut sums, size) = (Sums::zero(), self.shape.spatial_size);
                self.visit_pixels(
                    s,
                    index,
                    #[inline(always)]
                    |y, x, pixel| {
                        let stored = output.get_mut(y * size + x);
                        let mut gradient = grad_plane[y * row_stride + x];
                        if accumulate && let Some(partial) = &stored {
                            gradient = s.add(gradient, s.widen(**partial));
                        }
                        gradient = s.mul(gradient, pixel.activation_derivative);
                        sums.add(s, gradient, pixel.xhat);
                        if let Some(stored) = stored {
                            s.prefetch_next_page(stored);
                            *stored = s.narrow(gradient);
                        }
                    },
                );
                sums
            },
        )
    }

    #[inline(always)]
    fn visit_pixels(&self, s: S, index: PlaneIndex, visit: impl FnMut(usize, usize, Pixel<S>)) {
        // One loop for each activation, with no branch on it inside.
        match self.activation {
            Some(Activation::Silu) => self.visit_pixels_with(s, Some(Activation::Silu), index, visit),
            Some(Activation::Gelu) => self.visit_pixels_with(s, Some(Activation::Gelu), index, visit),
            Some(Activation::Relu) => self.visit_pixels_with(s, Some(Activation::Relu), index, visit),
            None => self.visit_pixels_with(s, None, index, visit),
        }
    }

    #[inline(always)]
    fn visit_pixels_with(
        &self,
        s: S,
        activation: Option<Activation>,
        index: PlaneIndex,
        mut visit: impl FnMut(usize, usize, Pixel<S>),
    ) {
        let (size, area) = (self.shape.spatial_size, self.shape.area());
        match &self.source {
            Source::Images(_) | Source::Patches(_) if activation.is_some() => {
                unreachable!("raw images have no activation")
            }
            Source::Patches(patches) => patches.visit_pixels(
                s,
                index,
                size,
                #[inline(always)]
                |y, x, value| visit(y, x, Pixel::new(s, None, value, s.zero())),
            ),
            Source::Images(images) => {
                let pixels = &images[index.image * INPUT_CHANNELS * area..][..INPUT_CHANNELS * area];
                for y in 0..size {
                    for x in 0..size {
                        let colours: [f32; INPUT_CHANNELS] = std::array::from_fn(|c| pixels[c * area + y * size + x]);
                        visit(y, x, Pixel::new(s, activation, s.load(&colours, 0), s.zero()));
                    }
                }
            }
            Source::Stem { images, weight, bias } => {
                let image_size = size + 1;
                let image_len = INPUT_CHANNELS * image_size * image_size;
                let pixels = &images[index.image * image_len..][..image_len];
                let bias = s.load(bias, index.vector);
                let mut weights = [s.zero(); 2 * STEM_ROWS];
                for (vector, row) in weights.iter_mut().zip(weight.chunks(self.shape.channels)) {
                    *vector = s.load(row, index.vector);
                }
                for y in 0..size {
                    let rows: [&[f32]; STEM_ROWS] = std::array::from_fn(|row| {
                        &pixels[(row / 2 * image_size + y + row % 2) * image_size..][..image_size]
                    });
                    for x in 0..size {
                        // Two accumulators halve the latency of the chain of multiply-adds.
                        let (mut left, mut right) = (bias, s.zero());
                        for (row, weights) in rows.iter().zip(weights.as_chunks::<2>().0) {
                            left = s.scale_add(row[x], weights[0], left);
                            right = s.scale_add(row[x + 1], weights[1], right);
                        }
                        visit(y, x, Pixel::new(s, activation, s.add(left, right), s.zero()));
                    }
                }
            }
            Source::Stored { input, residual: None } => {
                let (values, affine) = input.get_plane(index, self.shape);
                for y in 0..size {
                    for (x, value) in values[y * size..][..size].iter().enumerate() {
                        s.prefetch_next_page(value);
                        let xhat = affine.normalise(s, *value);
                        visit(y, x, Pixel::new(s, activation, affine.scale_and_shift(s, xhat), xhat));
                    }
                }
            }
            Source::Stored { input, residual: Some((residual, residual_activation)) } => {
                let (values, affine) = input.get_plane(index, self.shape);
                let (residuals, residual_affine) = residual.get_plane(index, self.shape);
                for y in 0..size {
                    for (x, (value, residual)) in
                        values[y * size..][..size].iter().zip(&residuals[y * size..]).enumerate()
                    {
                        s.prefetch_next_page(value);
                        s.prefetch_next_page(residual);
                        let residual = residual_affine.scale_and_shift(s, residual_affine.normalise(s, *residual));
                        let residual = Pixel::new(s, *residual_activation, residual, s.zero()).value;
                        let xhat = affine.normalise(s, *value);
                        visit(y, x, Pixel::new(s, activation, s.add(affine.scale_and_shift(s, xhat), residual), xhat));
                    }
                }
            }
        }
    }
}
