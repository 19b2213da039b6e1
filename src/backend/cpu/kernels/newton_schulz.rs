//! Muon's Newton-Schulz iteration: `X <- X * F`, where `F = a + b * G + c * G^2` and `G = X^T * X`.
//!
//! The next `G` is also `F * G * F`. So for a tall `X`, several steps run on those small symmetric
//! matrices alone, and `X` is multiplied once by the product of their factors.

use super::buffer::Buffer;
use super::matrix::{Blocked, GemmTn, MAX_BLOCK_ROWS, interleave_rows, list_transposed_panels};
use super::profile::Stage;
use super::simd::Simd;
use super::weights::PackedWeights;
use crate::config::NEWTON_SCHULZ;
use rayon::prelude::*;
use std::cell::Cell;

const BLOCK_ROWS: usize = MAX_BLOCK_ROWS;
/// Distance between a row block's vectors of columns, spread over the cache's sets.
const STRIDE: usize = BLOCK_ROWS + 2;
/// Each step amplifies the rounding errors of `G` by `a^2`, about 12. f32 allows this many before `G` is recomputed.
const MAX_STEPS_PER_GRAM: usize = 3;

/// A `[rows, columns]` matrix as `[row block][vector of columns][STRIDE]`.
struct RowBlocks<S: Simd> {
    values: Vec<S::Stored>,
    rows: usize,
    columns: usize,
}

/// A symmetric matrix in f32, as the sums of a [`GemmTn`].
struct Symmetric<S: Simd> {
    values: Vec<S::Vector>,
    size: usize,
}

/// Moves the singular values of `matrix`, `[rows, columns]` in row-major order, which must be at most 1, towards 1.
pub fn orthogonalise<S: Simd>(s: S, matrix: &[f32], columns: usize, step_count: usize) -> Vec<f32> {
    let rows = matrix.len() / columns;
    let mut x = RowBlocks::from_fn(
        s,
        (rows, columns),
        #[inline(always)]
        |row, vector| s.load(&matrix[row * columns..][..columns], vector),
    );
    let steps_per_gram = if S::PACK == 1 && rows > columns { MAX_STEPS_PER_GRAM } else { 1 };
    for first_step in (0..step_count).step_by(steps_per_gram) {
        let mut gram = x.multiply_transposed(s, &x);
        let mut factor = gram.compute_factor(s);
        let mut product = None;
        for _ in 1..steps_per_gram.min(step_count - first_step) {
            gram = factor.multiply(s, &gram.multiply(s, &factor));
            let previous = std::mem::replace(&mut factor, gram.compute_factor(s));
            product = Some(product.as_ref().unwrap_or(&previous).multiply(s, &factor));
        }
        x = x.multiply(s, &product.unwrap_or(factor));
    }
    x.to_row_major(s)
}

impl<S: Simd> Symmetric<S> {
    #[inline(always)]
    fn get(&self, row: usize, vector: usize) -> S::Vector {
        self.values[vector * GemmTn::<S>::compute_sums_stride(self.size) + row]
    }

    /// The product with a matrix that commutes with this one, which is therefore symmetric.
    fn multiply(&self, s: S, other: &Self) -> Self {
        let [lhs, rhs] = [self, other].map(|matrix| {
            RowBlocks::from_fn(
                s,
                (self.size, self.size),
                #[inline(always)]
                |row, vector| matrix.get(row, vector),
            )
        });
        lhs.multiply_transposed(s, &rhs)
    }

    /// `a + b * self + c * self^2`.
    fn compute_factor(&self, s: S) -> Self {
        let ([a, b, c], mut factor) = (NEWTON_SCHULZ, self.multiply(s, self));
        let values = bytemuck::cast_slice_mut::<_, f32>(&mut factor.values);
        values
            .iter_mut()
            .zip(bytemuck::cast_slice::<_, f32>(&self.values))
            .for_each(|(square, value)| *square = b * value + c * *square);
        (0..self.size).for_each(|index| values[Self::compute_offset(self.size, index, index)] += a);
        factor
    }

    /// The offset of one element among the f32 values.
    fn compute_offset(size: usize, row: usize, column: usize) -> usize {
        (column / S::LANES * GemmTn::<S>::compute_sums_stride(size) + row) * S::LANES + column % S::LANES
    }

    /// Copies the upper triangle to the vectors that lie wholly below the diagonal.
    fn fill_lower_triangle(&mut self) {
        let values = bytemuck::cast_slice_mut::<_, f32>(&mut self.values);
        for first_column in (0..self.size).step_by(S::LANES) {
            for row in first_column + S::LANES..self.size {
                let [lower, upper] = [(row, first_column), (first_column, row)]
                    .map(|(row, column)| Self::compute_offset(self.size, row, column));
                (0..S::LANES).for_each(|lane| values[lower + lane] = values[upper + lane * S::LANES]);
            }
        }
    }
}

impl<S: Simd> RowBlocks<S> {
    fn zeroed(rows: usize, columns: usize) -> Self {
        Self {
            values: bytemuck::zeroed_vec(rows.div_ceil(BLOCK_ROWS) * S::count_vectors(columns) * STRIDE),
            rows,
            columns,
        }
    }

    fn block_len(&self) -> usize {
        S::count_vectors(self.columns) * STRIDE
    }

    fn count_block_rows(&self, index: usize) -> usize {
        BLOCK_ROWS.min(self.rows - index * BLOCK_ROWS)
    }

    fn get_block(&self, index: usize) -> Blocked<'_, S::Stored> {
        Blocked::new::<S>(
            &self.values[index * self.block_len()..],
            STRIDE,
            (self.count_block_rows(index), self.columns),
        )
    }

    fn from_fn(s: S, (rows, columns): (usize, usize), value: impl Fn(usize, usize) -> S::Vector + Sync) -> Self {
        let mut blocks = Self::zeroed(rows, columns);
        let block_len = blocks.block_len();
        blocks.values.par_chunks_mut(block_len).enumerate().for_each(|(index, block)| {
            Stage::Orthogonalise.run(
                s,
                #[inline(always)]
                || {
                    for (offset, row) in (index * BLOCK_ROWS..rows).take(BLOCK_ROWS).enumerate() {
                        for vector in 0..S::count_vectors(columns) {
                            block[vector * STRIDE + offset] = s.narrow(value(row, vector));
                        }
                    }
                },
            )
        });
        blocks
    }

    fn to_row_major(&self, s: S) -> Vec<f32> {
        let mut matrix = vec![0.0; self.rows * self.columns];
        let blocks = matrix.par_chunks_mut(BLOCK_ROWS * self.columns).zip(self.values.par_chunks(self.block_len()));
        blocks.for_each(|(rows, block)| {
            Stage::Orthogonalise.run(
                s,
                #[inline(always)]
                || {
                    for (offset, row) in rows.chunks_mut(self.columns).enumerate() {
                        for vector in 0..S::count_vectors(self.columns) {
                            s.store(row, vector, s.widen(block[vector * STRIDE + offset]));
                        }
                    }
                },
            )
        });
        matrix
    }

    /// Returns each block as an operand of a [`GemmTn`].
    fn interleave_blocks<'a>(&'a self, s: S, scratch: &'a mut Vec<Vec<S::Vector>>) -> Vec<Blocked<'a, S::Vector>> {
        scratch.resize(self.rows.div_ceil(BLOCK_ROWS), Vec::new());
        let interleave_block = |(index, words)| {
            Stage::Orthogonalise.run(
                s,
                #[inline(always)]
                || interleave_rows(s, self.get_block(index), words),
            )
        };
        scratch.par_iter_mut().enumerate().map(interleave_block).collect()
    }

    /// `self^T * other`, which must be symmetric: only its upper triangle is computed.
    fn multiply_transposed(&self, s: S, other: &Self) -> Symmetric<S> {
        let (size, mut lhs_scratch, mut rhs_scratch) = (self.columns, Vec::new(), Vec::new());
        let (lhs, rhs) = (self.interleave_blocks(s, &mut lhs_scratch), other.interleave_blocks(s, &mut rhs_scratch));
        let stride = GemmTn::<S>::compute_sums_stride(size);
        let mut product = Symmetric { values: bytemuck::zeroed_vec(S::count_vectors(size) * stride), size };
        let mut remaining = &mut product.values[..];
        let panels = list_transposed_panels::<S>(S::count_vectors(size));
        let tasks: Vec<_> =
            panels.filter_map(|panel| Some((remaining.split_off_mut(..panel.len() * stride)?, panel))).collect();
        tasks.into_par_iter().with_max_len(1).for_each(|(sums, panel)| {
            let row_count = size.min(panel.end * S::LANES);
            Stage::Orthogonalise.count(self.rows * row_count * panel.len() * S::LANES);
            Stage::Orthogonalise.run(s, || {
                for (&lhs, &rhs) in lhs.iter().zip(&rhs) {
                    GemmTn { lhs, rhs, overwrite: false }.add_panel_to(s, panel.clone(), row_count, sums);
                }
            });
        });
        product.fill_lower_triangle();
        product
    }

    fn multiply(&self, s: S, factor: &Symmetric<S>) -> Self {
        Stage::Orthogonalise.count(self.rows * self.columns * self.columns);
        let mut buffer = Buffer::default();
        let packed = PackedWeights::from_fn(
            s,
            1,
            (factor.size, factor.size),
            &mut buffer,
            #[inline(always)]
            |_, row, vector| factor.get(row, vector),
        );
        let mut product = Self::zeroed(self.rows, self.columns);
        product.values.par_chunks_mut(self.block_len()).enumerate().for_each(|(index, block)| {
            let (lhs, block) = ((self.get_block(index), self.block_len()), Cell::from_mut(block).as_slice_of_cells());
            Stage::Orthogonalise.run(s, || packed.multiply(s, lhs, 0, (block, STRIDE)))
        });
        product
    }
}
