//! Chooses GEMM tiles by shape.

use super::Gpu;
use super::kernels::gemm::simt::THREAD_ROWS;
use super::kernels::gemm::tile::{Orientation, PlaneGrid, TileConfig};

/// Cubes that occupy a large GPU once over.
pub const FULL_WAVE: usize = 132;

/// A tensor core tile, in fragments and in planes.
struct TileShape {
    fragments: [usize; 2],
    planes: [usize; 2],
}

/// Each plane accumulates at most 4x4 fragments.
const TENSOR_CORE_TILES: [TileShape; 8] = [
    TileShape { fragments: [8, 8], planes: [2, 2] },
    TileShape { fragments: [16, 4], planes: [4, 1] },
    TileShape { fragments: [8, 4], planes: [2, 2] },
    TileShape { fragments: [4, 4], planes: [2, 2] },
    TileShape { fragments: [16, 2], planes: [4, 1] },
    TileShape { fragments: [4, 2], planes: [2, 2] },
    TileShape { fragments: [16, 1], planes: [4, 1] },
    TileShape { fragments: [4, 1], planes: [4, 1] },
];
/// Rows and columns, in f32.
const SIMT_TILES: [[usize; 2]; 4] = [[128, 64], [64, 64], [128, 32], [128, 16]];

/// Loading an operand element costs about as much as this many multiply-adds.
const LOAD_COST: usize = 32;
/// The side of Muon's tiles, in fragments and in f32 elements.
const SQUARE_FRAGMENTS: usize = 4;
const SQUARE_SIMT_SIZE: usize = 64;

impl Gpu {
    /// Every tile that fits the adapter's shared memory.
    fn list_tiles(&self, orientation: Orientation) -> Vec<TileConfig> {
        let storage = self.storage();
        let create_tile = |[rows, columns]: [usize; 2], depth, thread_count, planes| TileConfig {
            orientation,
            rows,
            columns,
            depth,
            is_double_buffered: false,
            unpools_rhs: false,
            thread_count,
            storage,
            planes,
        };
        let tiles: Vec<_> = match self.mma {
            None => SIMT_TILES.map(|size| create_tile(size, 16, size[0] / THREAD_ROWS * size[1] / 4, None)).into(),
            Some(mma) => TENSOR_CORE_TILES
                .map(|TileShape { fragments, planes: [rows, columns] }| {
                    let size = [fragments[0] * mma.m, fragments[1] * mma.n];
                    create_tile(size, 32, rows * columns * mma.plane_size, Some(PlaneGrid { mma, rows, columns }))
                })
                .into(),
        };
        let max_bytes = self.client.properties().hardware.max_shared_memory_size;
        let fits = |tile: &TileConfig| tile.get_shared_bytes() <= max_bytes;
        let prefer_double_buffering =
            |tile| Some(TileConfig { is_double_buffered: true, ..tile }).filter(fits).unwrap_or(tile);
        tiles.into_iter().filter(fits).map(prefer_double_buffering).collect()
    }

    /// The tile with the least estimated time for an `m` by `n` result, if fewer than `min_cube_count`
    /// cubes take as long as that many.
    pub(super) fn select_tile(
        &self,
        orientation: Orientation,
        [m, n]: [usize; 2],
        min_cube_count: usize,
    ) -> TileConfig {
        let estimate_cost = |&TileConfig { rows, columns, .. }: &TileConfig| {
            let cube_count = (m.div_ceil(rows) * n.div_ceil(columns)).max(min_cube_count);
            cube_count * (rows * columns + LOAD_COST * (rows + columns))
        };
        self.list_tiles(orientation).into_iter().min_by_key(estimate_cost).expect("the smallest tile needs 12 kB")
    }

    /// The tile of the batched GEMM, which is square.
    pub(super) fn select_square_tile(&self, orientation: Orientation) -> TileConfig {
        let tiles = self.list_tiles(orientation).into_iter().filter(|tile| tile.rows == tile.columns);
        let size = self.mma.map_or(SQUARE_SIMT_SIZE, |mma| SQUARE_FRAGMENTS * mma.m.max(mma.n));
        tiles.min_by_key(|tile| tile.rows.abs_diff(size)).expect("a square tile fits")
    }
}
