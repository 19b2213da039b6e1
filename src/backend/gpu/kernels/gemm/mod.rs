//! Tiled GEMMs: one main loop, with a [`TileLoader`] and an epilogue for each use, and an [`Mma`] for each precision.

pub mod batched;
pub mod conv;
pub mod simt;
pub mod tensor_core;
pub mod tile;
pub mod wgrad;

use super::pool::mask_by_argmax;
use super::vector::{Chunk, Vec4};
use cubecl::prelude::*;
use tile::{SharedTileLayout, TileConfig};

/// Multiplies the operand tiles in shared memory, with f32 accumulators.
#[cube]
pub trait Mma: Send + Sync + 'static {
    type Accumulators: CubeType;

    fn create_accumulators(#[comptime] tile: TileConfig) -> Self::Accumulators;

    /// Adds the product of the operand tiles that start at `shared[stage_offset]`.
    fn multiply_add<W: Numeric>(
        accumulators: &mut Self::Accumulators,
        shared: &[Chunk<W>],
        stage_offset: usize,
        #[comptime] tile: TileConfig,
    );

    /// Writes the tile to shared memory at the storage precision, row by row, [`TileConfig::output_stride`] apart.
    fn store_to_shared<W: Numeric>(
        accumulators: &Self::Accumulators,
        shared: &mut [Chunk<W>],
        #[comptime] tile: TileConfig,
    );

    /// Writes the tile to a buffer in f32.
    fn store_to_buffer(
        accumulators: &Self::Accumulators,
        buffer: &mut [Vec4],
        output: &OutputTile,
        #[comptime] tile: TileConfig,
    );
}

/// A tile's position in a row-major f32 matrix whose dimensions are multiples of 16.
#[derive(CubeType)]
pub struct OutputTile {
    /// In [`Vec4`]s.
    pub offset: usize,
    pub stride: usize,
    /// What remains of the matrix from the tile's corner.
    pub row_count: usize,
    pub column_count: usize,
}

/// One thread's chunks of both operand tiles, between their buffers and shared memory.
#[derive(CubeType)]
pub struct Prefetched<W: Numeric> {
    pub lhs: Array<Chunk<W>>,
    pub rhs: Array<Chunk<W>>,
    /// With [`TileConfig::unpools_rhs`]: the pooled values, which encode their argmax, and the window position to keep.
    pub rhs_pooled: Array<Chunk<W>>,
    pub rhs_position: u32,
}

/// Iterates over a GEMM's k dimension.
#[cube]
pub trait TileLoader: CubeType {
    /// Loads this thread's chunks of the next k-tile. Chunk `i` of an operand is at
    /// [`get_line`]`(i)` and [`get_line_position`]. Padding must make the product zero.
    fn load_next<W: Numeric>(
        this: &mut Self,
        lhs: &[Chunk<W>],
        rhs: &[Chunk<W>],
        rhs_pooled: &[Chunk<W>],
        prefetched: &mut Prefetched<W>,
        #[comptime] tile: TileConfig,
    );
}

/// The line of the tile that holds this thread's chunk number `index`.
#[cube]
pub fn get_line(#[comptime] index: usize, #[comptime] layout: SharedTileLayout) -> usize {
    UNIT_POS as usize / layout.line_len + comptime![index * layout.lines_per_pass]
}

/// The position of this thread's chunks in their lines.
#[cube]
pub fn get_line_position(#[comptime] layout: SharedTileLayout) -> usize {
    UNIT_POS as usize % layout.line_len
}

#[cube]
fn store_operand<W: Numeric>(
    chunks: &Array<Chunk<W>>,
    shared: &mut [Chunk<W>],
    stage_offset: usize,
    #[comptime] layout: SharedTileLayout,
) {
    let line = get_line(0usize, layout);
    let start = stage_offset + line * layout.stride + get_line_position(layout);
    #[unroll]
    for index in 0..comptime![layout.get_chunks_per_thread()] {
        let index_in_stage = start + comptime![layout.offset + index * layout.lines_per_pass * layout.stride];
        if comptime![layout.line_count >= layout.lines_per_pass] {
            shared[index_in_stage] = chunks[index];
        } else if line < layout.line_count {
            shared[index_in_stage] = chunks[index];
        }
    }
}

/// Accumulates `step_count` k-tiles. Each is loaded into registers while the one before is multiplied.
/// `shared` has [`TileConfig::get_shared_len`] chunks, and is free again on return.
/// `rhs_pooled` is read only with [`TileConfig::unpools_rhs`].
#[cube]
pub fn run_main_loop<M: Mma, L: TileLoader, W: Numeric>(
    loader: &mut L,
    lhs: &[Chunk<W>],
    rhs: &[Chunk<W>],
    rhs_pooled: &[Chunk<W>],
    shared: &mut [Chunk<W>],
    step_count: usize,
    #[comptime] tile: TileConfig,
) -> M::Accumulators {
    let (lhs_layout, rhs_layout) = comptime![(tile.get_lhs_layout(), tile.get_rhs_layout())];
    let mut prefetched = Prefetched::<W> {
        lhs: Array::new(comptime![lhs_layout.get_chunks_per_thread()]),
        rhs: Array::new(comptime![rhs_layout.get_chunks_per_thread()]),
        rhs_pooled: Array::new(comptime![rhs_layout.get_chunks_per_thread()]),
        rhs_position: 0u32,
    };
    let mut accumulators = M::create_accumulators(tile);
    let mut stage_offset = 0usize;
    // CubeCL's constant folding panics if `mask_by_argmax` can reach the initial zeros. That loader clamps its indices.
    if comptime![tile.unpools_rhs] {
        L::load_next::<W>(loader, lhs, rhs, rhs_pooled, &mut prefetched, tile);
    } else if step_count > 0 {
        L::load_next::<W>(loader, lhs, rhs, rhs_pooled, &mut prefetched, tile);
    }
    for step in 0..step_count {
        // Here and not in the loader, where it would wait for the loads before the multiplication.
        if comptime![tile.unpools_rhs] {
            #[unroll]
            for index in 0..comptime![rhs_layout.get_chunks_per_thread()] {
                let (gradient, pooled) = (prefetched.rhs[index], prefetched.rhs_pooled[index]);
                prefetched.rhs[index] = mask_by_argmax::<W>(gradient, pooled, prefetched.rhs_position, tile.storage);
            }
        }
        store_operand::<W>(&prefetched.lhs, shared, stage_offset, lhs_layout);
        store_operand::<W>(&prefetched.rhs, shared, stage_offset, rhs_layout);
        sync_cube();
        if step + 1 < step_count {
            L::load_next::<W>(loader, lhs, rhs, rhs_pooled, &mut prefetched, tile);
        }
        M::multiply_add::<W>(&mut accumulators, &*shared, stage_offset, tile);
        if comptime![tile.is_double_buffered] {
            stage_offset = comptime![tile.get_stage_len()].runtime() - stage_offset;
        } else {
            sync_cube();
        }
    }
    if comptime![tile.is_double_buffered] {
        sync_cube();
    }
    accumulators
}
