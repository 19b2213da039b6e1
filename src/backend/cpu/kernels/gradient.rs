//! The two ends of a backward kernel: the gradient that it reads, and the gradient that it writes.

use super::batch_norm::Sums;
use super::operand::{AffineMap, Operand};
use super::planes::{PlaneIndex, PlaneTasks, map_planes};
use super::pool::{ArgmaxMask, unpool_plane};
use super::simd::Simd;
use crate::graph::MapShape;

/// The gradient of a kernel's output.
pub struct GradOutput<'a, S: Simd> {
    /// With `batch_norm`, the gradient of that batch norm's output instead.
    pub values: &'a [S::Stored],
    pub batch_norm: Option<BatchNormBackward<'a, S>>,
    pub shape: MapShape,
}

/// `dx = inv_std * scale * (dy - mean(dy) - xhat * mean(dy * xhat))`, applied on load.
pub struct BatchNormBackward<'a, S: Simd> {
    pub input: AffineMap<'a, S>,
    /// The means of `dy` and `dy * xhat` over the batch, by vector of channels.
    pub means: &'a [Sums<S>],
}

/// Where a kernel writes the gradient of its input.
pub struct GradInput<'a, S: Simd> {
    /// Given if this kernel completes the gradient of a pointwise operation, which it then takes through the activation.
    pub activation: Option<Operand<'a, S>>,
    /// Whether the destination already holds another consumer's term.
    pub accumulate: bool,
    pub shape: MapShape,
}

impl<S: Simd> GradOutput<'_, S> {
    /// Writes one plane to `plane[y * row_stride + x]`, through a 2x2 max-pool if its `argmax` masks are given.
    #[inline(never)]
    pub fn load_plane(
        &self,
        s: S,
        index: PlaneIndex,
        argmax: Option<&[ArgmaxMask]>,
        plane: &mut [S::Vector],
        row_stride: usize,
    ) {
        let (gradient, size) = (index.slice::<S, _>(self.values, self.shape), self.shape.spatial_size);
        let argmax = argmax.map(|masks| index.slice::<S, _>(masks, self.shape));
        s.run(
            #[inline(always)]
            move || match &self.batch_norm {
                None => unpool_plane(
                    s,
                    (plane, row_stride),
                    size,
                    argmax,
                    #[inline(always)]
                    move |pixel| s.widen(gradient[pixel]),
                ),
                Some(BatchNormBackward { input, means }) => {
                    let ((inputs, affine), means) = (input.get_plane(index, self.shape), means[index.vector]);
                    let factor = s.mul(affine.inv_std, affine.scale);
                    unpool_plane(
                        s,
                        (plane, row_stride),
                        size,
                        argmax,
                        #[inline(always)]
                        move |pixel| {
                            s.prefetch_next_page(&inputs[pixel]);
                            s.prefetch_next_page(&gradient[pixel]);
                            let projection =
                                s.mul_add(affine.normalise(s, inputs[pixel]), means.sum_products, means.sum);
                            s.mul(factor, s.sub(s.widen(gradient[pixel]), projection))
                        },
                    );
                }
            },
        );
    }

    /// The backward kernel of the identity. Returns the sums of [`GradInput::store_plane`].
    pub fn copy_to(
        &self,
        s: S,
        batch_size: usize,
        grad_input: &GradInput<S>,
        output: &mut [S::Stored],
    ) -> Vec<Sums<S>> {
        let size = self.shape.spatial_size;
        map_planes(
            s,
            PlaneTasks::new(batch_size, self.shape, size * size),
            output,
            #[inline(always)]
            |index, plane, output| {
                self.load_plane(s, index, None, plane, size);
                grad_input.store_plane(s, index, (plane, size), output)
            },
        )
    }
}

impl<S: Simd> GradInput<'_, S> {
    /// Writes or adds `plane[y * row_stride + x]` to `output`, `[y][x]`. With an activation, returns the sums
    /// of [`Operand::activation_backward`].
    #[inline(always)]
    pub fn store_plane(
        &self,
        s: S,
        index: PlaneIndex,
        (plane, row_stride): (&[S::Vector], usize),
        output: &mut [S::Stored],
    ) -> Sums<S> {
        if let Some(operand) = &self.activation {
            return operand.activation_backward(s, index, (plane, row_stride), output, self.accumulate);
        }
        for (y, row) in output.chunks_exact_mut(self.shape.spatial_size).enumerate() {
            for (stored, &term) in row.iter_mut().zip(&plane[y * row_stride..]) {
                *stored = s.narrow(if self.accumulate { s.add(term, s.widen(*stored)) } else { term });
            }
        }
        Sums::zero()
    }
}
