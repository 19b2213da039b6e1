//! Max-pooling with any window, and subsampling. Input and output are stored feature maps.

use super::batch_norm::Sums;
use super::gradient::{GradInput, GradOutput};
use super::operand::Operand;
use super::planes::{PlaneTasks, map_planes};
use super::pool::store_plane;
use super::simd::{Mask, Simd};
use crate::graph::{MapShape, Window};

/// Each output pixel is the maximum of a window of `input`; output channels past the input's are zero.
/// A window of one pixel subsamples, or with a stride of 1 copies.
pub struct Resample<'a, S: Simd> {
    pub input: Operand<'a, S>,
    pub window: Window,
    pub output_shape: MapShape,
    pub batch_size: usize,
}

impl<S: Simd> Resample<'_, S> {
    /// Calls `visit` with the offsets in an input plane of the window at output `(y, x)`, in row-major order.
    #[inline(always)]
    fn visit_window(&self, y: usize, x: usize, mut visit: impl FnMut(usize)) {
        let (Window { kernel_size, stride, padding }, size) = (self.window, self.input.shape.spatial_size);
        let clip = move |output: usize| {
            (output * stride).saturating_sub(padding)..size.min(output * stride + kernel_size - padding)
        };
        let (rows, columns) = (clip(y), clip(x));
        // The common window has constant bounds, so that it is unrolled.
        if rows.len() == 3 && columns.len() == 3 {
            for index in 0..9 {
                visit((rows.start + index / 3) * size + columns.start + index % 3);
            }
            return;
        }
        for row in rows {
            for column in columns.clone() {
                visit(row * size + column);
            }
        }
    }

    /// Returns each task's sums of the outputs and of their squares.
    pub fn forward(&self, s: S, output: &mut [S::Stored]) -> Vec<Sums<S>> {
        let (input_shape, size) = (self.input.shape, self.output_shape.spatial_size);
        let is_copy = self.window.kernel_size == 1 && self.window.stride == 1;
        map_planes(
            s,
            PlaneTasks::new(self.batch_size, self.output_shape, input_shape.area() + size * size),
            output,
            #[inline(always)]
            |index, scratch, output| {
                let (inputs, outputs) = scratch.split_at_mut(input_shape.area());
                if index.vector >= S::count_vectors(input_shape.channels) {
                    outputs.fill(s.zero());
                } else if is_copy {
                    self.input.load_plane(s, index, outputs, size);
                } else {
                    self.input.load_plane(s, index, inputs, input_shape.spatial_size);
                    for y in 0..size {
                        for x in 0..size {
                            outputs[y * size + x] = self.find_maximum(s, inputs, y, x);
                        }
                    }
                }
                store_plane(s, (outputs, size), size, output, None)
            },
        )
    }

    #[inline(always)]
    fn find_maximum(&self, s: S, inputs: &[S::Vector], y: usize, x: usize) -> S::Vector {
        let mut maximum = s.splat(f32::NEG_INFINITY);
        self.visit_window(
            y,
            x,
            #[inline(always)]
            |offset| maximum = s.max(maximum, inputs[offset]),
        );
        maximum
    }

    /// Adds each output's gradient to the first maximum of its window. Returns each task's sums from `grad_input`.
    pub fn backward(
        &self,
        s: S,
        grad_output: &GradOutput<S>,
        grad_input: &GradInput<S>,
        output: &mut [S::Stored],
    ) -> Vec<Sums<S>> {
        let (input_shape, size) = (self.input.shape, self.output_shape.spatial_size);
        map_planes(
            s,
            PlaneTasks::new(self.batch_size, input_shape, 2 * input_shape.area() + size * size),
            output,
            #[inline(always)]
            |index, scratch, output| {
                let (inputs, scratch) = scratch.split_at_mut(input_shape.area());
                let (grad_inputs, grad_outputs) = scratch.split_at_mut(input_shape.area());
                self.input.load_plane(s, index, inputs, input_shape.spatial_size);
                grad_output.load_plane(s, index, None, grad_outputs, size);
                grad_inputs.fill(s.zero());
                for y in 0..size {
                    for x in 0..size {
                        let (maximum, mut unassigned) = (self.find_maximum(s, inputs, y, x), Mask::MAX);
                        let gradient = grad_outputs[y * size + x];
                        self.visit_window(
                            y,
                            x,
                            #[inline(always)]
                            |offset| {
                                let lanes = unassigned & !s.greater(maximum, inputs[offset]);
                                grad_inputs[offset] = s.add(grad_inputs[offset], s.select_or_zero(lanes, gradient));
                                unassigned &= !lanes;
                            },
                        );
                    }
                }
                grad_input.store_plane(s, index, (grad_inputs, input_shape.spatial_size), output)
            },
        )
    }
}
