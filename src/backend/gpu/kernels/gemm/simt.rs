//! f32 multiplication in registers, for any adapter. Each thread accumulates `THREAD_ROWS` rows of one [`Vec4`].

use super::super::vector::{Chunk, Vec4};
use super::tile::{SharedTileLayout, TileConfig, locate_in_stage};
use super::{Mma, OutputTile};
use cubecl::prelude::*;

pub const THREAD_ROWS: usize = 8;

/// The row and column of this thread's part of the tile.
#[cube]
fn locate_thread(#[comptime] tile: TileConfig) -> (usize, usize) {
    let width = comptime![tile.columns / 4];
    (UNIT_POS as usize / width * THREAD_ROWS, UNIT_POS as usize % width * 4)
}

/// A 4x4 block of the right operand, as a vector of columns for each k.
#[cube]
fn load_rhs_block<W: Numeric>(shared: &[Chunk<W>], start: usize, #[comptime] layout: SharedTileLayout) -> Array<Vec4> {
    let mut rows = Array::<Vec4>::new(4usize);
    #[unroll]
    for k in 0..4usize {
        let mut row = Vec4::cast_from(shared[start + comptime![k * layout.stride]]);
        if layout.is_k_major {
            #[unroll]
            for column in 0..4usize {
                row.insert(column, f32::cast_from(shared[start + comptime![column * layout.stride]].extract(k)));
            }
        }
        rows[k] = row;
    }
    rows
}

pub struct SimtMma;

#[cube]
impl Mma for SimtMma {
    type Accumulators = Array<Vec4>;

    fn create_accumulators(#[comptime] _tile: TileConfig) -> Array<Vec4> {
        let mut accumulators = Array::<Vec4>::new(THREAD_ROWS);
        #[unroll]
        for row in 0..THREAD_ROWS {
            accumulators[row] = Vec4::zeroed();
        }
        accumulators
    }

    fn multiply_add<W: Numeric>(
        accumulators: &mut Array<Vec4>,
        shared: &[Chunk<W>],
        stage_offset: usize,
        #[comptime] tile: TileConfig,
    ) {
        let (lhs, rhs) = comptime![(tile.get_lhs_layout(), tile.get_rhs_layout())];
        let (top, left) = locate_thread(tile);
        // Four steps along k at a time.
        for step in 0..comptime![tile.depth / 4].runtime() {
            let lhs_start = stage_offset + locate_in_stage(top, lhs) + step * comptime![lhs.get_distance(0, 4)];
            let rhs_start = stage_offset + locate_in_stage(left, rhs) + step * comptime![rhs.get_distance(0, 4)];
            let rhs_rows = load_rhs_block::<W>(shared, rhs_start, rhs);
            // A chunk of `lhs` is four steps of one row, or one step of four rows.
            #[unroll]
            for index in 0..THREAD_ROWS {
                let offset =
                    comptime![if lhs.is_k_major { index * lhs.stride } else { index % 4 * lhs.stride + index / 4 }];
                let chunk = Vec4::cast_from(shared[lhs_start + offset]);
                #[unroll]
                for lane in 0..4usize {
                    let (row, k) =
                        comptime![if lhs.is_k_major { (index, lane) } else { (index / 4 * 4 + lane, index % 4) }];
                    accumulators[row] += Vec4::new(chunk.extract(lane)) * rhs_rows[k];
                }
            }
        }
    }

    fn store_to_shared<W: Numeric>(accumulators: &Array<Vec4>, shared: &mut [Chunk<W>], #[comptime] tile: TileConfig) {
        let (top, left) = locate_thread(tile);
        #[unroll]
        for row in 0..THREAD_ROWS {
            shared[(top + row) * comptime![tile.get_output_stride()] + left / 4] = Vector::cast_from(accumulators[row]);
        }
    }

    fn store_to_buffer(
        accumulators: &Array<Vec4>,
        buffer: &mut [Vec4],
        output: &OutputTile,
        #[comptime] tile: TileConfig,
    ) {
        let (top, left) = locate_thread(tile);
        if top < output.row_count && left < output.column_count {
            #[unroll]
            for row in 0..THREAD_ROWS {
                buffer[output.offset + (top + row) * output.stride + left / 4] = accumulators[row];
            }
        }
    }
}
