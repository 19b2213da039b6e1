//! Stores a plane of outputs, through the 2x2 max-pool that can be fused with a convolution.
//! Ties go to the first pixel in row-major order.

use super::batch_norm::Sums;
use super::simd::{Mask, Simd};

/// For each lane, the row and the column of a 2x2 window's maximum.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ArgmaxMask {
    in_lower_row: Mask,
    in_right_column: Mask,
}

/// Stores `plane[y * row_stride + x]` in `output`, `[size][size]`. With `argmax`, of the same shape
/// as `output`, it pools first. Returns the sums of the stored values and of their squares.
#[inline(always)]
pub fn store_plane<S: Simd>(
    s: S,
    (plane, row_stride): (&[S::Vector], usize),
    size: usize,
    output: &mut [S::Stored],
    mut argmax: Option<&mut [ArgmaxMask]>,
) -> Sums<S> {
    let mut sums = Sums::zero();
    for (y, row) in output.chunks_exact_mut(size).enumerate() {
        if let Some(argmax) = &mut argmax {
            let upper = plane[2 * y * row_stride..].as_chunks().0;
            let lower = plane[(2 * y + 1) * row_stride..].as_chunks().0;
            let outputs = row.iter_mut().zip(&mut argmax[y * size..]);
            for ((stored, mask), (&[a, b], &[c, d])) in outputs.zip(upper.iter().zip(lower)) {
                let (top, bottom) = (s.max(a, b), s.max(c, d));
                let in_lower_row = s.greater(bottom, top);
                let in_right_column = in_lower_row & s.greater(d, c) | !in_lower_row & s.greater(b, a);
                *mask = ArgmaxMask { in_lower_row, in_right_column };
                store_pixel(s, s.max(top, bottom), stored, &mut sums);
            }
        } else {
            for (stored, &value) in row.iter_mut().zip(&plane[y * row_stride..]) {
                store_pixel(s, value, stored, &mut sums);
            }
        }
    }
    sums
}

/// The sums are of the rounded values, since those are what batch norm reads.
#[inline(always)]
fn store_pixel<S: Simd>(s: S, value: S::Vector, stored: &mut S::Stored, sums: &mut Sums<S>) {
    let rounded = s.narrow(value);
    sums.add(s, s.widen(rounded), s.widen(rounded));
    s.prefetch_next_page(stored);
    *stored = rounded;
}

/// The adjoint of [`store_plane`]: writes `get_gradient(y * size + x)` to the pixel of `plane` that was stored there.
#[inline(always)]
pub fn unpool_plane<S: Simd>(
    s: S,
    (plane, row_stride): (&mut [S::Vector], usize),
    size: usize,
    argmax: Option<&[ArgmaxMask]>,
    get_gradient: impl Fn(usize) -> S::Vector,
) {
    for y in 0..size {
        if let Some(argmax) = argmax {
            let (upper, lower) = plane[2 * y * row_stride..].split_at_mut(row_stride);
            let windows = upper.as_chunks_mut().0.iter_mut().zip(lower.as_chunks_mut().0);
            for (x, ((upper, lower), mask)) in windows.zip(&argmax[y * size..][..size]).enumerate() {
                let value = get_gradient(y * size + x);
                let (top, bottom) =
                    (s.select_or_zero(!mask.in_lower_row, value), s.select_or_zero(mask.in_lower_row, value));
                *upper = [s.select_or_zero(!mask.in_right_column, top), s.select_or_zero(mask.in_right_column, top)];
                *lower =
                    [s.select_or_zero(!mask.in_right_column, bottom), s.select_or_zero(mask.in_right_column, bottom)];
            }
        } else {
            for (x, pixel) in plane[y * row_stride..][..size].iter_mut().enumerate() {
                *pixel = get_gradient(y * size + x);
            }
        }
    }
}
