//! GEMMs of many shapes in one launch, for Muon. Matrices are row-major and padded to whole tiles, and
//! a table row gives each cube its tile.

use super::super::bounds::BoundsCheck;
use super::super::layout::{TableRow, get_table_field};
use super::super::vector::{Chunk, Vec4, pack, unpack};
use super::tile::{SharedTileLayout, TileConfig};
use super::{Mma, Prefetched, TileLoader, get_line, get_line_position, run_main_loop};
use cubecl::prelude::*;

/// One output tile. Offsets are those of the tiles' corners. Offsets and `stride` are in chunks.
pub struct BatchedTask {
    pub lhs_offset: usize,
    pub rhs_offset: usize,
    pub output_offset: usize,
    /// The same in all three matrices.
    pub stride: usize,
    pub step_count: usize,
    pub is_on_diagonal: bool,
}

impl From<BatchedTask> for TableRow {
    fn from(
        BatchedTask { lhs_offset, rhs_offset, output_offset, stride, step_count, is_on_diagonal }: BatchedTask,
    ) -> Self {
        [lhs_offset, rhs_offset, output_offset, stride, step_count, is_on_diagonal.into(), 0, 0, 0]
    }
}

#[derive(CubeType)]
struct DenseLoader {
    lhs_offset: usize,
    rhs_offset: usize,
    stride: usize,
}

/// Returns the offset of the next k-tile.
#[cube]
fn load_operand<W: Numeric>(
    matrix: &[Chunk<W>],
    offset: usize,
    stride: usize,
    chunks: &mut Array<Chunk<W>>,
    #[comptime] layout: SharedTileLayout,
) -> usize {
    #[unroll]
    for index in 0..comptime![layout.get_chunks_per_thread()] {
        let line = get_line(index, layout).min(comptime![layout.line_count - 1].runtime());
        chunks[index] = matrix[offset + line * stride + get_line_position(layout)];
    }
    if layout.is_k_major { offset + layout.line_len } else { offset + layout.line_count * stride }
}

#[cube]
impl TileLoader for DenseLoader {
    fn load_next<W: Numeric>(
        this: &mut Self,
        lhs: &[Chunk<W>],
        rhs: &[Chunk<W>],
        _rhs_pooled: &[Chunk<W>],
        prefetched: &mut Prefetched<W>,
        #[comptime] tile: TileConfig,
    ) {
        let (lhs_layout, rhs_layout) = comptime![(tile.get_lhs_layout(), tile.get_rhs_layout())];
        this.lhs_offset = load_operand::<W>(lhs, this.lhs_offset, this.stride, &mut prefetched.lhs, lhs_layout);
        this.rhs_offset = load_operand::<W>(rhs, this.rhs_offset, this.stride, &mut prefetched.rhs, rhs_layout);
    }
}

/// `output = product * (lhs x rhs) + lhs_factor * lhs + identity * I`, where `lhs` has the layout of
/// `output`. With an `lhs_factor` of 0, `output` is the plain product.
#[derive(CubeLaunch, CubeType)]
pub struct Polynomial {
    product: f32,
    lhs_factor: f32,
    identity: f32,
}

/// The tile must be square.
#[cube(launch)]
pub fn batched_gemm<M: Mma, W: Numeric>(
    lhs: &[Chunk<W>],
    rhs: &[Chunk<W>],
    table: &[u32],
    output: &mut [Chunk<W>],
    polynomial: Polynomial,
    bounds: &mut BoundsCheck,
    #[comptime] tile: TileConfig,
    #[define(W)] _word: ElemType,
) {
    let stride = get_table_field(table, 3usize);
    let mut loader =
        DenseLoader { lhs_offset: get_table_field(table, 0usize), rhs_offset: get_table_field(table, 1usize), stride };
    let mut shared = Shared::<[Chunk<W>]>::new_aligned_slice(comptime![tile.get_shared_len()], 32usize);
    let step_count = get_table_field(table, 4usize);
    let accumulators = run_main_loop::<M, DenseLoader, W>(&mut loader, lhs, rhs, rhs, &mut shared, step_count, tile);
    M::store_to_shared::<W>(&accumulators, &mut shared, tile);
    sync_cube();

    let (width, storage) = comptime![(tile.get_output_width(), tile.storage)];
    let identity = select(get_table_field(table, 5usize) == 1, polynomial.identity, 0f32);
    let (output_offset, column) = (get_table_field(table, 2usize), UNIT_POS as usize % width);
    for row in
        range_stepped(UNIT_POS as usize / width, tile.rows.runtime(), comptime![tile.thread_count / width].runtime())
    {
        let index = output_offset + row * stride + column;
        let mut chunk = shared[row * comptime![tile.get_output_stride()] + column];
        if polynomial.lhs_factor != 0.0 {
            let addend = lhs[index];
            #[unroll]
            for part in 0..comptime![storage.part_count()] {
                let mut value = unpack::<W>(chunk, part, storage) * Vec4::new(polynomial.product)
                    + unpack::<W>(addend, part, storage) * Vec4::new(polynomial.lhs_factor);
                #[unroll]
                for lane in 0..4usize {
                    let is_diagonal = row == column * comptime![storage.chunk_len()] + comptime![4 * part + lane];
                    value.insert(lane, value.extract(lane) + select(is_diagonal, identity, 0f32));
                }
                chunk = pack::<W>(chunk, value, part, storage);
            }
        }
        output[index] = chunk;
    }
    bounds.instrument_kernel();
}
