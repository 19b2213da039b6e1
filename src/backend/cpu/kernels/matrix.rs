//! Matrix layouts, and the two GEMMs that all kernels are built from: `A * B` and `A^T * B`.
//!
//! *Blocked* matrices hold operands and results, as `[vector of columns][row]`. The right-hand operand
//! of `A * B` is in *panels*, each `[row][vector]` with the microkernel's `NR` columns.

use super::microkernel::{CACHE_LINE, TileOperands, TransposedTileOperands, count_block_words};
use super::simd::Simd;
use bytemuck::Zeroable;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

/// Rows of the microkernel's tile in `A * B`.
pub const MR: usize = 6;
/// Its rows in `A^T * B`, which divide a vector so that `A` needs no packing.
const TRANSPOSED_MR: usize = 4;
/// Rows of a matrix that a GEMM takes at a time: a panel of them fits the L1 cache.
pub const MAX_BLOCK_ROWS: usize = 32 * MR;

/// The smallest stride of at least `row_count` rows that is two more than a multiple of four: whole
/// cache lines, spread over the cache's sets.
pub fn pad_stride(row_count: usize) -> usize {
    (row_count + 2).next_multiple_of(4) - 2
}

/// The vectors of columns in each panel of a matrix that is `vector_count` vectors wide.
#[inline(always)]
pub fn list_panels<S: Simd>(vector_count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..vector_count).step_by(S::NR_VECTORS).map(move |start| start..vector_count.min(start + S::NR_VECTORS))
}

/// The same for `A^T * B`. The widths are even, since a narrow tile cannot hide the FMA latency.
pub fn list_transposed_panels<S: Simd>(vector_count: usize) -> impl Iterator<Item = Range<usize>> {
    let count = vector_count.div_ceil(S::TRANSPOSED_NR_VECTORS);
    (0..count).map(move |panel| panel * vector_count / count..(panel + 1) * vector_count / count)
}

/// Some rows of a blocked matrix of vectors `T`.
#[derive(Clone, Copy)]
pub struct Blocked<'a, T> {
    start: *const T,
    /// Distance from one vector of columns to the next.
    stride: usize,
    rows: usize,
    columns: usize,
    values: PhantomData<&'a [T]>,
}

// SAFETY: a view only reads. Other threads cannot reach one of cells, by the contract of `from_cells`.
unsafe impl<T: Sync> Send for Blocked<'_, T> {}
// SAFETY: likewise.
unsafe impl<T: Sync> Sync for Blocked<'_, T> {}

impl<'a, T> Blocked<'a, T> {
    /// `values` starts at the first of the rows. An odd count must be followed by one row of padding.
    #[inline(always)]
    pub fn new<S: Simd>(values: &'a [T], stride: usize, shape: (usize, usize)) -> Self {
        Self::from_pointer::<S>(values, stride, shape)
    }

    /// # Safety
    ///
    /// The result must stay on this thread.
    #[inline(always)]
    pub unsafe fn from_cells<S: Simd>(values: &'a [Cell<T>], stride: usize, shape: (usize, usize)) -> Self {
        Self::from_pointer::<S>(std::ptr::from_ref(values) as *const [T], stride, shape)
    }

    /// Divides the rows evenly into blocks that stay in the cache. Returns each with its first row.
    #[inline(always)]
    pub fn split_rows(self) -> impl Iterator<Item = (usize, Self)> {
        let block_rows = match self.rows > MAX_BLOCK_ROWS {
            true => self.rows.div_ceil(self.rows.div_ceil(MAX_BLOCK_ROWS)).next_multiple_of(MR),
            false => MAX_BLOCK_ROWS,
        };
        let next_row = move |row: &usize| Some(row + block_rows).filter(|&row| row < self.rows);
        std::iter::successors(Some(0), next_row).map(move |row| {
            (row, Self { start: self.start.wrapping_add(row), rows: block_rows.min(self.rows - row), ..self })
        })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    fn from_pointer<S: Simd>(values: *const [T], stride: usize, (rows, columns): (usize, usize)) -> Self {
        assert!(columns > 0 && (S::count_vectors(columns) - 1) * stride + rows.next_multiple_of(2) <= values.len());
        Self { start: values.cast(), stride, rows, columns, values: PhantomData }
    }
}

/// Returns `matrix` with each `PACK` rows interleaved into one row of words. Only a `PACK` of 2 uses `scratch`.
#[inline(always)]
pub fn interleave_rows<'a, S: Simd>(
    s: S,
    matrix: Blocked<'a, S::Stored>,
    scratch: &'a mut Vec<S::Vector>,
) -> Blocked<'a, S::Vector> {
    let Blocked { start, stride, rows, columns, .. } = matrix;
    if S::PACK == 1 {
        return Blocked { start: start.cast(), stride, rows, columns, values: PhantomData };
    }
    let word_stride = pad_stride(rows.div_ceil(2));
    scratch.resize(S::count_vectors(columns) * word_stride, S::Vector::zeroed());
    for (vector, words) in scratch.chunks_mut(word_stride).enumerate() {
        for (index, word) in words[..rows.div_ceil(2)].iter_mut().enumerate() {
            // SAFETY: `matrix` has this vector of columns, and its rows are padded to an even count.
            let [first, second] = unsafe { *start.add(vector * stride + 2 * index).cast::<[S::Stored; 2]>() };
            s.prefetch(start.wrapping_add((vector + 1) * stride + 2 * index).cast());
            *word = s.interleave(first, if 2 * index + 1 < rows { second } else { S::Stored::zeroed() });
        }
    }
    Blocked::new::<S>(scratch, word_stride, (rows.div_ceil(2), columns))
}

/// Calls `$function::<$simd, WIDTH>` with the instruction set enabled, for a run-time `$width` of at most `$max_width`.
macro_rules! call_with_width {
    ($s:ident: $simd:ty, $width:expr, $max_width:expr, $function:ident $arguments:tt) => {
        call_with_width!($s, $simd, $width, $max_width, $function, $arguments, 1 2 3 4)
    };
    ($s:ident, $simd:ty, $width:expr, $max_width:expr, $function:ident, $arguments:tt, $($value:literal)*) => {
        match $width {
            $($value if const { $value <= $max_width } => $s.run(#[inline(always)] || $function::<$simd, $value> $arguments),)*
            width => unreachable!("a panel of {width} vectors is wider than the microkernel's tile"),
        }
    };
}

/// One panel of the right-hand operand of `A * B`.
#[derive(Clone, Copy)]
pub struct Panel<'a, S: Simd> {
    /// `[word row][width]`.
    pub words: &'a [S::Vector],
    pub width: usize,
    /// What to prefetch: the panel that the caller multiplies next, and an offset in bytes from the left-hand operand.
    pub next_words: *const S::Vector,
    pub lhs_prefetch_offset: usize,
}

/// Writes `lhs * panel`, with its rows padded to an even count, to a blocked `product` whose vectors of
/// columns are `stride` apart.
#[inline(always)]
pub fn multiply_panel<S: Simd>(
    s: S,
    lhs: Blocked<S::Stored>,
    panel: Panel<S>,
    product: &[Cell<S::Stored>],
    stride: usize,
) {
    call_with_width!(s: S, panel.width, S::NR_VECTORS, multiply_rows(s, lhs, panel, product, stride))
}

#[inline(always)]
fn multiply_rows<S: Simd, const WIDTH: usize>(
    s: S,
    lhs: Blocked<S::Stored>,
    panel: Panel<S>,
    product: &[Cell<S::Stored>],
    stride: usize,
) {
    let (rows, depth, block_len) =
        (lhs.rows.next_multiple_of(2), lhs.columns.div_ceil(S::PACK), count_block_words::<S>());
    assert!(depth * WIDTH <= panel.words.len() && (WIDTH - 1) * stride + rows <= product.len());
    let (mut row, mut prefetched_bytes) = (0, 0);
    while row < rows {
        let start = lhs.start.wrapping_add(row);
        // Tiles share the prefetching of the next panel, at two cache lines for each block.
        let next_words = match prefetched_bytes < size_of_val(panel.words) {
            true => panel.next_words.cast::<u8>().wrapping_add(prefetched_bytes),
            false => panel.words.as_ptr().cast(),
        };
        prefetched_bytes += depth / block_len * 2 * CACHE_LINE;
        let operands = TileOperands::<S> {
            lhs: start.cast(),
            block_stride: lhs.stride * block_len,
            rhs: panel.words.as_ptr(),
            depth,
            prefetch_address: next_words,
            lhs_prefetch_offset: panel.lhs_prefetch_offset,
        };
        let product = product.as_ptr().cast::<S::Stored>().cast_mut().wrapping_add(row);
        // SAFETY: `lhs` has `rows` rows of `depth` words, no tile passes them, and the assertion covers the other two.
        row += unsafe {
            // Two rows cannot hide the FMA latency, so eight are split as four and four.
            match rows - row {
                2 => store_tile::<S, 2, WIDTH>(s, operands, product, stride),
                4 | 8 => store_tile::<S, 4, WIDTH>(s, operands, product, stride),
                _ => store_tile::<S, MR, WIDTH>(s, operands, product, stride),
            }
        };
    }
}

/// Prefetches `WIDTH` columns of `ROWS` values that will be written.
#[inline(always)]
fn prefetch_tile<S: Simd, T, const ROWS: usize, const WIDTH: usize>(s: S, start: *const T, stride: usize) {
    for vector in 0..WIDTH {
        for line in 0..(ROWS * size_of::<T>()).div_ceil(CACHE_LINE) {
            s.prefetch_for_write(start.wrapping_add(vector * stride).cast::<u8>().wrapping_add(line * CACHE_LINE));
        }
    }
}

/// Returns `ROWS`.
///
/// # Safety
///
/// That of [`TileOperands::multiply`], and `product` must be writable at `vector * stride + row` throughout the tile.
#[inline(always)]
unsafe fn store_tile<S: Simd, const ROWS: usize, const WIDTH: usize>(
    s: S,
    operands: TileOperands<S>,
    product: *mut S::Stored,
    stride: usize,
) -> usize {
    prefetch_tile::<S, _, ROWS, WIDTH>(s, product.wrapping_add(ROWS), stride);
    // SAFETY: the caller guarantees both the reads and the writes.
    unsafe {
        let tile = operands.multiply::<ROWS, WIDTH>(s);
        for vector in 0..WIDTH {
            for row in 0..ROWS {
                *product.add(vector * stride + row) = s.narrow(tile[vector][row]);
            }
        }
    }
    ROWS
}

/// `lhs^T * rhs`, of two results of [`interleave_rows`].
#[derive(Clone, Copy)]
pub struct GemmTn<'a, S: Simd> {
    pub lhs: Blocked<'a, S::Vector>,
    pub rhs: Blocked<'a, S::Vector>,
    /// Whether the product replaces the sums instead of being added to them.
    pub overwrite: bool,
}

impl<S: Simd> GemmTn<'_, S> {
    /// The stride of the blocked sums.
    pub fn compute_sums_stride(lhs_columns: usize) -> usize {
        pad_stride(lhs_columns.next_multiple_of(TRANSPOSED_MR))
    }

    /// Adds the whole product to `sums`.
    #[inline(always)]
    pub fn add_to(self, s: S, sums: &mut [S::Vector]) {
        let stride = Self::compute_sums_stride(self.lhs.columns);
        for ((first_row, lhs), (_, rhs)) in self.lhs.split_rows().zip(self.rhs.split_rows()) {
            let block = Self { lhs, rhs, overwrite: self.overwrite && first_row == 0 };
            for panel in list_transposed_panels::<S>(S::count_vectors(rhs.columns)) {
                block.add_panel_to(s, panel.clone(), lhs.columns, &mut sums[panel.start * stride..]);
            }
        }
    }

    /// Adds at least `row_count` rows of one of [`list_transposed_panels`] to `sums`, which starts at that panel.
    #[inline(always)]
    pub fn add_panel_to(self, s: S, panel: Range<usize>, row_count: usize, sums: &mut [S::Vector]) {
        assert!(self.lhs.rows == self.rhs.rows && panel.end <= S::count_vectors(self.rhs.columns));
        call_with_width!(s: S, panel.len(), S::TRANSPOSED_NR_VECTORS, accumulate_rows(s, self, panel.start, row_count, sums))
    }
}

#[inline(always)]
fn accumulate_rows<S: Simd, const WIDTH: usize>(
    s: S,
    GemmTn { lhs, rhs, overwrite }: GemmTn<S>,
    first_vector: usize,
    row_count: usize,
    sums: &mut [S::Vector],
) {
    let (stride, panel) =
        (GemmTn::<S>::compute_sums_stride(lhs.columns), rhs.start.wrapping_add(first_vector * rhs.stride));
    let (sums, tiles_per_vector) = (&mut sums[..WIDTH * stride], S::LANES / TRANSPOSED_MR);
    for tile in 0..row_count.min(lhs.columns).div_ceil(TRANSPOSED_MR) {
        let (row, column) = (tile * TRANSPOSED_MR, lhs.start.wrapping_add(tile / tiles_per_vector * lhs.stride));
        let operands = TransposedTileOperands::<S> {
            lhs: column.cast::<f32>().wrapping_add(row % S::LANES),
            rhs: panel,
            rhs_stride: rhs.stride,
            depth: lhs.rows,
            // Tiles take turns to prefetch the next vector of `lhs`, and one of the next panel of `rhs`.
            prefetch_address: match tile % 2 {
                0 => panel.wrapping_add((WIDTH + tile / 2 % WIDTH) * rhs.stride),
                _ => column.wrapping_add(lhs.stride),
            },
        };
        let next_row = if row + 2 * TRANSPOSED_MR < lhs.columns { row } else { row + (WIDTH - 1) * stride };
        prefetch_tile::<S, _, TRANSPOSED_MR, WIDTH>(
            s,
            sums.as_ptr().wrapping_add(next_row + 2 * TRANSPOSED_MR),
            stride,
        );
        // SAFETY: the tile's rows lie in one of the vectors of `lhs`, and `add_panel_to` checked those of `rhs`.
        let product = unsafe { operands.multiply::<TRANSPOSED_MR, WIDTH>(s) };
        for vector in 0..WIDTH {
            let totals = &mut sums[vector * stride + row..][..TRANSPOSED_MR];
            for r in 0..TRANSPOSED_MR {
                totals[r] = if overwrite { product[vector][r] } else { s.add(totals[r], product[vector][r]) };
            }
        }
    }
}

/// The FLOP rate of `A * B` on one thread, with its operands in the L1 cache.
pub fn measure_peak_flops<S: Simd>(s: S) -> f64 {
    let (rows, depth, repeat_count) = (4 * MR, 96, 400);
    let (stride, columns) = (pad_stride(rows), depth * S::PACK);
    let values = vec![S::Stored::zeroed(); S::count_vectors(columns) * stride];
    let words = vec![S::Vector::zeroed(); depth * S::NR_VECTORS];
    let panel = Panel { words: &words, width: S::NR_VECTORS, next_words: words.as_ptr(), lhs_prefetch_offset: 0 };
    let product = vec![Cell::new(S::Stored::zeroed()); S::NR_VECTORS * stride];
    let flops = 2 * repeat_count * rows * columns * S::NR_VECTORS * S::LANES;
    let measure_rate = |_| {
        let start = std::time::Instant::now();
        for _ in 0..repeat_count {
            let lhs = Blocked::new::<S>(std::hint::black_box(&values), stride, (rows, columns));
            multiply_panel(s, lhs, panel, std::hint::black_box(&product), stride);
        }
        flops as f64 / start.elapsed().as_secs_f64()
    };
    (0..20).map(measure_rate).fold(0.0, f64::max)
}
