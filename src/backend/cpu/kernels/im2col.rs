//! Convolution with any window, by im2col. A column of the transformed input is
//! `[kernel_index][image][y][x]` over output pixels; a column of the transformed output is `[image][y][x]`.

use super::algorithm::{Algorithm, Column, ConvLayout, ConvShape, Gemm, GemmBatch};
use super::buffer::Buffer;
use super::job_plan::JobPlan;
use super::matrix::{GemmTn, pad_stride};
use super::profile::Stage;
use super::simd::Simd;
use super::weights::{PackedWeights, WeightShape};
use crate::graph::Window;
use rayon::prelude::*;

/// Output pixels in a job: the row count of its GEMMs.
const JOB_PIXELS: usize = 256;

pub struct Im2col {
    window: Window,
    output_size: usize,
    weight_shape: WeightShape,
    layout: ConvLayout,
}

impl Im2col {
    pub fn new<S: Simd>(shape: ConvShape) -> Self {
        let (window, output_size, weight_shape) = (shape.window, shape.unpooled_size(), shape.weight_shape());
        let rows_per_image = output_size * output_size;
        let jobs = JobPlan::independent(shape.batch_size, JOB_PIXELS / rows_per_image);
        let stride = pad_stride(jobs.images_per_job * rows_per_image);
        let make_gemm = |index| Gemm { weight_index: index, lhs_row: 0, result_row: index * stride, rows_per_image };
        let plane_size = shape.input.spatial_size + 2 * window.padding;
        let layout = ConvLayout {
            jobs,
            plane_size,
            input_offset: window.padding * (plane_size + 1),
            output_offset: 0,
            // One GEMM, which reads the same memory as `[vector][kernel_index]` vectors of columns.
            fprop: GemmBatch {
                gemms: vec![make_gemm(0)],
                lhs_stride: stride,
                lhs_columns: S::count_vectors(weight_shape.in_channels) * weight_shape.kernel_area * S::LANES,
                result_stride: stride,
            },
            dgrad: GemmBatch {
                gemms: (0..weight_shape.kernel_area).map(make_gemm).collect(),
                lhs_stride: stride,
                lhs_columns: weight_shape.out_channels,
                result_stride: weight_shape.kernel_area * stride,
            },
        };
        Self { window, output_size, weight_shape, layout }
    }

    /// Calls `visit(offset in the plane, row in the column)` for each pixel that `window` reads for one image.
    #[inline(always)]
    fn visit_pixels(&self, window: Window, image: usize, mut visit: impl FnMut(usize, usize)) {
        let (size, plane_size) = (self.output_size, self.layout.plane_size);
        for kernel_index in 0..window.kernel_size * window.kernel_size {
            let corner = kernel_index / window.kernel_size * plane_size + kernel_index % window.kernel_size;
            let first_row = kernel_index * self.layout.dgrad.lhs_stride + image * size * size;
            for y in 0..size {
                for x in 0..size {
                    visit(corner + (y * plane_size + x) * window.stride, first_row + y * size + x);
                }
            }
        }
    }

    #[inline(always)]
    fn scatter<S: Simd>(&self, s: S, window: Window, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.visit_pixels(
            window,
            image,
            #[inline(always)]
            |offset, row| column.rows[row].set(s.narrow(plane[offset])),
        );
    }
}

impl<S: Simd> Algorithm<S> for Im2col {
    fn layout(&self) -> &ConvLayout {
        &self.layout
    }

    #[inline(always)]
    fn transform_input(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.scatter(s, self.window, image, plane, column);
    }

    #[inline(always)]
    fn transform_grad_output(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.scatter(s, Window::padded(1, 1), image, plane, column);
    }

    #[inline(always)]
    fn gather_output(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.visit_pixels(
            Window::padded(1, 1),
            image,
            #[inline(always)]
            |offset, row| plane[offset] = s.widen(column.rows[row].get()),
        );
    }

    #[inline(always)]
    fn gather_grad_input(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        self.visit_pixels(
            self.window,
            image,
            #[inline(always)]
            |offset, row| plane[offset] = s.add(plane[offset], s.widen(column.rows[row].get())),
        );
    }

    fn pack_fprop_weights<'a>(&self, s: S, weight: &[f32], buffer: &'a mut Buffer) -> PackedWeights<'a, S> {
        let shape = self.weight_shape;
        PackedWeights::from_fn(
            s,
            1,
            (self.layout.fprop.lhs_columns, shape.out_channels),
            buffer,
            #[inline(always)]
            |_, row, vector| {
                let in_channel = row / S::LANES / shape.kernel_area * S::LANES + row % S::LANES;
                let kernel_index = row / S::LANES % shape.kernel_area;
                if in_channel < shape.in_channels {
                    shape.load(s, weight, in_channel, kernel_index, vector)
                } else {
                    s.zero()
                }
            },
        )
    }

    fn pack_dgrad_weights<'a>(&self, s: S, weight: &[f32], buffer: &'a mut Buffer) -> PackedWeights<'a, S> {
        let shape = self.weight_shape;
        PackedWeights::from_fn(
            s,
            shape.kernel_area,
            (shape.out_channels, shape.in_channels),
            buffer,
            #[inline(always)]
            |kernel_index, row, vector| shape.load_transposed::<S>(weight, row, kernel_index, vector),
        )
    }

    fn reduce_grad_weight(&self, s: S, chains: &[&[&[S::Vector]]], grad_weight: &mut [f32]) {
        let WeightShape { in_channels, kernel_area, out_channels } = self.weight_shape;
        let (rows, vector_count) = (GemmTn::<S>::compute_sums_stride(in_channels), S::count_vectors(out_channels));
        grad_weight.par_chunks_mut(kernel_area * out_channels).enumerate().for_each(|(row, kernel)| {
            Stage::WeightTransforms.run(
                s,
                #[inline(always)]
                || {
                    for (kernel_index, gradient) in kernel.chunks_mut(out_channels).enumerate() {
                        for vector in 0..vector_count {
                            let (index, mut total) = (vector * rows + row, s.zero());
                            for chain in chains {
                                total = s.add(total, chain[kernel_index][index]);
                            }
                            s.store(gradient, vector, total);
                        }
                    }
                },
            )
        });
    }
}
