//! Convolution weights, `[in_channels, kernel_area, out_channels]`, as the right-hand operands of GEMMs.

use super::buffer::Buffer;
use super::matrix::{Blocked, MR, Panel, list_panels, multiply_panel, pad_stride};
use super::microkernel::CACHE_LINE;
use super::profile::Stage;
use super::simd::Simd;
use bytemuck::Zeroable;
use rayon::prelude::*;
use std::cell::Cell;
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct WeightShape {
    pub in_channels: usize,
    pub kernel_area: usize,
    pub out_channels: usize,
}

impl WeightShape {
    /// One vector of output channels of `weight`.
    #[inline(always)]
    pub fn load<S: Simd>(
        self,
        s: S,
        weight: &[f32],
        in_channel: usize,
        kernel_index: usize,
        vector: usize,
    ) -> S::Vector {
        s.load(
            &weight[(in_channel * self.kernel_area + kernel_index) * self.out_channels..][..self.out_channels],
            vector,
        )
    }

    /// One vector of input channels of `weight`.
    #[inline(always)]
    pub fn load_transposed<S: Simd>(
        self,
        weight: &[f32],
        out_channel: usize,
        kernel_index: usize,
        vector: usize,
    ) -> S::Vector {
        let (row_len, mut result) = (self.kernel_area * self.out_channels, [S::Vector::zeroed()]);
        let first = vector * S::LANES * row_len + kernel_index * self.out_channels + out_channel;
        let lanes = bytemuck::cast_slice_mut(&mut result);
        for lane in 0..S::LANES {
            lanes[lane] = weight.get(first + lane * row_len).copied().unwrap_or(0.0);
        }
        result[0]
    }

    /// Returns one `panel` of the weights as `[row][vector][kernel_index]`. Its columns are the output
    /// channels, or if `is_transposed` the input channels.
    #[inline(always)]
    pub fn copy_panel<S: Simd>(self, s: S, weight: &[f32], panel: Range<usize>, is_transposed: bool) -> Vec<S::Vector> {
        let (rows, row_len) =
            (if is_transposed { self.out_channels } else { self.in_channels }, panel.len() * self.kernel_area);
        let mut copy = bytemuck::zeroed_vec(rows * row_len);
        if is_transposed {
            let (lanes, channel_len) = (bytemuck::cast_slice_mut::<_, f32>(&mut copy), self.kernel_area * rows);
            // This many rows of the copy stay in the L1 cache while every channel is written to them.
            const BLOCK_ROWS: usize = 32;
            for first_row in (0..rows).step_by(BLOCK_ROWS) {
                let channels = weight.chunks(channel_len).skip(panel.start * S::LANES).take(panel.len() * S::LANES);
                for (column, channel) in channels.enumerate() {
                    for kernel_index in 0..self.kernel_area {
                        let offset = first_row * row_len + column / S::LANES * self.kernel_area + kernel_index;
                        let values = &channel[kernel_index * rows + first_row..][..BLOCK_ROWS.min(rows - first_row)];
                        s.prefetch(values.as_ptr().wrapping_add(channel_len).cast());
                        s.prefetch(values.as_ptr().wrapping_add(channel_len + BLOCK_ROWS / 2).cast());
                        let lanes = &mut lanes[offset * S::LANES + column % S::LANES..];
                        for (row, &value) in values.iter().enumerate() {
                            lanes[row * row_len * S::LANES] = value;
                        }
                    }
                }
            }
        } else {
            for (row, copy) in copy.chunks_mut(row_len).enumerate() {
                for kernel_index in 0..self.kernel_area {
                    let later =
                        ((row + 2) * self.kernel_area + kernel_index) * self.out_channels + panel.start * S::LANES;
                    for (offset, vector) in panel.clone().enumerate() {
                        s.prefetch(weight.as_ptr().wrapping_add(later + offset * S::LANES).cast());
                        copy[offset * self.kernel_area + kernel_index] =
                            self.load(s, weight, row, kernel_index, vector);
                    }
                }
            }
        }
        copy
    }
}

/// `matrix_count` matrices of one shape, as `[panel][matrix][word row][vector]`.
pub struct PackedWeights<'a, S: Simd> {
    words: &'a [S::Vector],
    matrix_count: usize,
    matrix_stride: usize,
    depth: usize,
    vector_count: usize,
}

impl<'a, S: Simd> PackedWeights<'a, S> {
    /// Calls `pack_panel(vectors, words, matrix_stride)`, which must be `#[inline(always)]`, to fill
    /// each panel of the `[rows, columns]` matrices.
    pub fn new(
        s: S,
        matrix_count: usize,
        (rows, columns): (usize, usize),
        buffer: &'a mut Buffer,
        pack_panel: impl Fn(Range<usize>, &mut [S::Vector], usize) + Sync,
    ) -> Self {
        let (depth, vector_count) = (rows.div_ceil(S::PACK), S::count_vectors(columns));
        let (matrix_stride, panels) =
            (pad_stride(depth * S::NR_VECTORS), Vec::from_iter(list_panels::<S>(vector_count)));
        let words = buffer.reserve::<S::Vector>(panels.len() * matrix_count * matrix_stride);
        words.par_chunks_mut(matrix_count * matrix_stride).zip(panels).for_each(|(words, panel)| {
            Stage::WeightTransforms.run(
                s,
                #[inline(always)]
                || pack_panel(panel, words, matrix_stride),
            )
        });
        Self { words, matrix_count, matrix_stride, depth, vector_count }
    }

    /// Packs the values of `load(matrix, row, vector)`, which must be `#[inline(always)]`.
    pub fn from_fn(
        s: S,
        matrix_count: usize,
        (rows, columns): (usize, usize),
        buffer: &'a mut Buffer,
        load: impl Fn(usize, usize, usize) -> S::Vector + Sync,
    ) -> Self {
        Self::new(
            s,
            matrix_count,
            (rows, columns),
            buffer,
            #[inline(always)]
            |panel, words, matrix_stride| {
                for (matrix, words) in words.chunks_mut(matrix_stride).enumerate() {
                    for (row, words) in (0..rows).step_by(S::PACK).zip(words.chunks_mut(panel.len())) {
                        for (vector, word) in panel.clone().zip(words) {
                            let has_second = S::PACK == 2 && row + 1 < rows;
                            let second = if has_second { load(matrix, row + 1, vector) } else { s.zero() };
                            *word = s.interleave(s.narrow(load(matrix, row, vector)), s.narrow(second));
                        }
                    }
                }
            },
        )
    }

    /// Writes `lhs` times one matrix to a blocked `product` whose vectors of columns are `stride` apart.
    /// Prefetches the next matrix, and the next left-hand operand from `next_lhs_offset` rows further on.
    pub fn multiply(
        &self,
        s: S,
        (lhs, next_lhs_offset): (Blocked<S::Stored>, usize),
        matrix: usize,
        (product, stride): (&[Cell<S::Stored>], usize),
    ) {
        for (first_row, block) in lhs.split_rows() {
            let is_last = first_row + block.rows() == lhs.rows();
            let next_offset = if is_last { next_lhs_offset.saturating_sub(first_row) } else { block.rows() };
            self.multiply_block(s, (block, next_offset), matrix, (&product[first_row..], stride));
        }
    }

    fn multiply_block(
        &self,
        s: S,
        (lhs, next_lhs_offset): (Blocked<S::Stored>, usize),
        matrix: usize,
        (product, stride): (&[Cell<S::Stored>], usize),
    ) {
        let panel_count = self.vector_count.div_ceil(S::NR_VECTORS);
        let compute_offset = |panel: usize, matrix: usize| (panel * self.matrix_count + matrix) * self.matrix_stride;
        for (index, vectors) in list_panels::<S>(self.vector_count).enumerate() {
            let remaining_count = panel_count - 1 - index;
            let next_offset =
                if remaining_count > 0 { compute_offset(index + 1, matrix) } else { compute_offset(0, matrix + 1) };
            // The last panels each prefetch one of the cache lines that a tile's rows span.
            let next_lhs_bytes = next_lhs_offset * size_of::<S::Stored>() + remaining_count * CACHE_LINE;
            let panel = Panel {
                words: &self.words[compute_offset(index, matrix)..][..self.depth * vectors.len()],
                width: vectors.len(),
                next_words: self.words.as_ptr().wrapping_add(next_offset),
                lhs_prefetch_offset: if remaining_count * CACHE_LINE < MR * size_of::<S::Stored>() {
                    next_lhs_bytes
                } else {
                    0
                },
            };
            multiply_panel(s, lhs, panel, &product[vectors.start * stride..], stride);
        }
    }
}
