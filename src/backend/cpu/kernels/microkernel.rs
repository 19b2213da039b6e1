//! The microkernels of the two GEMMs: a tile of accumulators in registers, as in BLIS. Operands are
//! 32-bit words, and a result is `[vector][row]`.

use super::simd::Simd;

pub const CACHE_LINE: usize = 64;

/// The words in one stored vector.
#[inline(always)]
pub const fn count_block_words<S: Simd>() -> usize {
    S::LANES / S::PACK
}

/// Adds the outer product of `get_lhs(row)` and `get_rhs(vector)` to `tile`.
#[inline(always)]
fn add_outer_product<S: Simd, const ROWS: usize, const WIDTH: usize>(
    s: S,
    tile: &mut [[S::Vector; ROWS]; WIDTH],
    get_lhs: impl Fn(usize) -> f32,
    get_rhs: impl Fn(usize) -> S::Vector,
) {
    let mut rhs = [s.zero(); WIDTH];
    for vector in 0..WIDTH {
        rhs[vector] = get_rhs(vector);
    }
    for row in 0..ROWS {
        let lhs = s.splat(get_lhs(row));
        for vector in 0..WIDTH {
            tile[vector][row] = s.dot(tile[vector][row], lhs, rhs[vector]);
        }
    }
}

/// One tile of `A * B`. With `block` for [`count_block_words`], word `k` of row `r` is
/// `lhs[k / block * block_stride + r * block + k % block]`.
pub struct TileOperands<S: Simd> {
    pub lhs: *const f32,
    pub block_stride: usize,
    /// `[depth][WIDTH]`.
    pub rhs: *const S::Vector,
    pub depth: usize,
    /// Each block prefetches the next two cache lines from here, and one at this many bytes from its part of `lhs`.
    pub prefetch_address: *const u8,
    pub lhs_prefetch_offset: usize,
}

impl<S: Simd> TileOperands<S> {
    /// # Safety
    ///
    /// Both operands must be readable for each `k < depth`, `r < ROWS` and vector below `WIDTH`.
    #[inline(always)]
    pub unsafe fn multiply<const ROWS: usize, const WIDTH: usize>(self, s: S) -> [[S::Vector; ROWS]; WIDTH] {
        let Self { mut lhs, block_stride, mut rhs, depth, mut prefetch_address, lhs_prefetch_offset } = self;
        let (block_len, mut tile) = (count_block_words::<S>(), [[s.zero(); ROWS]; WIDTH]);
        macro_rules! accumulate {
            ($count:expr) => {
                for k in 0..$count {
                    add_outer_product(
                        s,
                        &mut tile,
                        // SAFETY: `lhs` is at the start of a block, whose first `$count` words are below `depth`.
                        |row| unsafe { *lhs.add(row * block_len + k) },
                        // SAFETY: likewise for `rhs`.
                        |vector| unsafe { *rhs.add(k * WIDTH + vector) },
                    );
                }
            };
        }
        for _ in 0..depth / block_len {
            s.prefetch(prefetch_address);
            s.prefetch(prefetch_address.wrapping_add(CACHE_LINE));
            s.prefetch(lhs.cast::<u8>().wrapping_add(lhs_prefetch_offset));
            accumulate!(block_len);
            prefetch_address = prefetch_address.wrapping_add(2 * CACHE_LINE);
            (lhs, rhs) = (lhs.wrapping_add(block_stride), rhs.wrapping_add(block_len * WIDTH));
        }
        accumulate!(depth % block_len);
        tile
    }
}

/// One tile of `A^T * B`. Row `k` of `A` is `lhs[k * LANES + r]`, and of `B` is `rhs[vector * rhs_stride + k]`.
pub struct TransposedTileOperands<S: Simd> {
    pub lhs: *const f32,
    pub rhs: *const S::Vector,
    pub rhs_stride: usize,
    pub depth: usize,
    /// `depth` vectors to prefetch.
    pub prefetch_address: *const S::Vector,
}

impl<S: Simd> TransposedTileOperands<S> {
    /// # Safety
    ///
    /// Both operands must be readable for each `k < depth`, `r < ROWS` and vector below `WIDTH`.
    #[inline(always)]
    pub unsafe fn multiply<const ROWS: usize, const WIDTH: usize>(self, s: S) -> [[S::Vector; ROWS]; WIDTH] {
        let mut tile = [[s.zero(); ROWS]; WIDTH];
        // Not unrolled: on AVX2 the tile needs every register, and an unrolled loop spills.
        for k in 0..self.depth {
            s.prefetch(self.prefetch_address.wrapping_add(k).cast());
            add_outer_product(
                s,
                &mut tile,
                // SAFETY: the caller guarantees it.
                |row| unsafe { *self.lhs.add(k * S::LANES + row) },
                // SAFETY: likewise.
                |vector| unsafe { *self.rhs.add(vector * self.rhs_stride + k) },
            );
        }
        tile
    }
}
