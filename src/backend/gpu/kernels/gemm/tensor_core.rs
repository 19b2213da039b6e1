//! f16 MMA on cooperative matrices. The planes form a grid over the tile, and each accumulates a grid of fragments.

use super::super::vector::{Chunk, Vec4};
use super::tile::{PlaneGrid, SharedTileLayout, TileConfig, locate_in_stage};
use super::{Mma, OutputTile};
use cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

/// The fragment shape that the adapter multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MmaConfig {
    pub m: usize,
    pub n: usize,
    k: usize,
    /// Threads reserved for a plane.
    pub plane_size: usize,
    /// Whether planes may be smaller than `plane_size`. The spare ones then only load.
    has_spare_planes: bool,
}

impl MmaConfig {
    /// The largest shape with f16 operands and f32 accumulators that can be rounded to f16.
    pub fn find(client: &Client) -> Option<Self> {
        let hardware = &client.properties().hardware;
        let plane_size = (hardware.plane_size_max as usize).max(32);
        let has_spare_planes = (hardware.plane_size_min as usize) < plane_size;
        let find_shapes = |accumulator: ElemType| {
            let types = (f16::cube_type(), f16::cube_type(), accumulator);
            let shapes = client.features().matmul.cmma.iter();
            shapes
                .filter(move |shape| (shape.a_type, shape.b_type, shape.cd_type) == types)
                .map(|shape| [shape.m, shape.n, shape.k].map(|dimension| dimension as usize))
        };
        find_shapes(f32::cube_type())
            .filter(|shape| plane_size <= 64 && shape.iter().all(|dimension| [8, 16].contains(dimension)))
            .filter(|shape| find_shapes(f16::cube_type()).any(|rounded| rounded == *shape))
            .max_by_key(|shape| shape.iter().product::<usize>())
            .map(|[m, n, k]| Self { m, n, k, plane_size, has_spare_planes })
    }
}

/// The fragments of one plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct FragmentGrid {
    planes: PlaneGrid,
    rows: usize,
    columns: usize,
}

impl FragmentGrid {
    fn new(tile: TileConfig) -> Self {
        let planes = tile.planes.expect("a tile for tensor cores has a plane grid");
        Self {
            planes,
            rows: tile.rows / planes.rows / planes.mma.m,
            columns: tile.columns / planes.columns / planes.mma.n,
        }
    }
}

/// One plane's part of the tile.
#[derive(CubeType)]
pub struct PlaneTile {
    fragments: Sequence<Matrix<f32>>,
    /// False in a spare plane.
    is_active: bool,
    top: usize,
    left: usize,
}

/// Lets bounds checking see the last element of a fragment, which has no index of its own. Otherwise dead code.
#[cube]
fn touch<T: CubePrimitive>(values: &[T], index: usize) {
    let _last = values[index];
}

#[cube]
fn load_fragment<W: Numeric>(
    shared: &[Chunk<W>],
    start: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: SharedTileLayout,
    #[comptime] mma: MmaConfig,
) -> Matrix<f16> {
    let is_row_major = comptime![layout.is_k_major == (ident == MatrixIdent::A)];
    let order = comptime![if is_row_major { MatrixLayout::RowMajor } else { MatrixLayout::ColMajor }];
    let mut fragment = Matrix::<f16>::from_value(ident, mma.m, mma.n, mma.k, order, f16::from_int(0));
    cmma::load(&mut fragment, &shared[start..shared.len()], comptime![4 * layout.stride as u32]);
    let extent = comptime![if ident == MatrixIdent::A { mma.m } else { mma.n }];
    touch(shared, start + comptime![layout.get_distance(extent - 1, mma.k - 1)]);
    fragment
}

pub struct TensorCoreMma;

#[cube]
impl Mma for TensorCoreMma {
    type Accumulators = PlaneTile;

    fn create_accumulators(#[comptime] tile: TileConfig) -> PlaneTile {
        let grid = comptime![FragmentGrid::new(tile)];
        let mma = comptime![grid.planes.mma];
        let mut fragments = Sequence::<Matrix<f32>>::new();
        #[unroll]
        for _ in 0..comptime![grid.rows * grid.columns] {
            let order = MatrixLayout::Undefined;
            fragments.push(Matrix::<f32>::from_value(MatrixIdent::Accumulator, mma.m, mma.n, mma.k, order, 0.0));
        }
        // CubeCL emits invalid SPIR-V for `PLANE_POS`, `PLANE_DIM` and any plane operation on a constant. So this
        // takes planes to be runs of consecutive threads, and the self-test fails on an adapter where they are not.
        let plane_size = if mma.has_spare_planes {
            (plane_max(UNIT_POS) - plane_min(UNIT_POS) + 1) as usize
        } else {
            mma.plane_size.runtime()
        };
        let (plane, planes) = (UNIT_POS as usize / plane_size, comptime![grid.planes]);
        PlaneTile {
            fragments,
            is_active: if mma.has_spare_planes {
                plane < comptime![planes.rows * planes.columns]
            } else {
                true.runtime()
            },
            top: plane / planes.columns * comptime![grid.rows * mma.m],
            left: plane % planes.columns * comptime![grid.columns * mma.n],
        }
    }

    fn multiply_add<W: Numeric>(
        accumulators: &mut PlaneTile,
        shared: &[Chunk<W>],
        stage_offset: usize,
        #[comptime] tile: TileConfig,
    ) {
        let (lhs, rhs, grid) = comptime![(tile.get_lhs_layout(), tile.get_rhs_layout(), FragmentGrid::new(tile))];
        let mma = comptime![grid.planes.mma];
        let (is_active, top, left) = (accumulators.is_active, accumulators.top, accumulators.left);
        let (lhs_start, rhs_start) =
            (stage_offset + locate_in_stage(top, lhs), stage_offset + locate_in_stage(left, rhs));
        if is_active {
            // Unrolling the many steps of small fragments only lengthens compilation.
            let is_unrolled = comptime![mma.k == 16];
            #[unroll(is_unrolled)]
            for step in 0..comptime![tile.depth / mma.k] {
                let lhs_start = lhs_start + step * comptime![lhs.get_distance(0, mma.k)];
                let rhs_start = rhs_start + step * comptime![rhs.get_distance(0, mma.k)];
                let mut rhs_fragments = Sequence::<Matrix<f16>>::new();
                #[unroll]
                for column in 0..grid.columns {
                    let start = rhs_start + comptime![rhs.get_distance(column * mma.n, 0)];
                    rhs_fragments.push(load_fragment::<W>(shared, start, MatrixIdent::B, rhs, mma));
                }
                #[unroll]
                for row in 0..grid.rows {
                    let start = lhs_start + comptime![lhs.get_distance(row * mma.m, 0)];
                    let lhs_fragment = load_fragment::<W>(shared, start, MatrixIdent::A, lhs, mma);
                    #[unroll]
                    for column in 0..grid.columns {
                        let accumulator = accumulators.fragments.index(comptime![row * grid.columns + column]);
                        cmma::execute(&lhs_fragment, rhs_fragments.index(column), accumulator, accumulator);
                    }
                }
            }
        }
    }

    fn store_to_shared<W: Numeric>(accumulators: &PlaneTile, shared: &mut [Chunk<W>], #[comptime] tile: TileConfig) {
        let (grid, stride) = comptime![(FragmentGrid::new(tile), tile.get_output_stride())];
        let (mma, chunk_len) = comptime![(grid.planes.mma, tile.storage.chunk_len())];
        let (is_active, top, left) = (accumulators.is_active, accumulators.top, accumulators.left);
        let (corner, end) = (top * stride + left / chunk_len, shared.len());
        if is_active {
            #[unroll]
            for index in 0..comptime![grid.rows * grid.columns] {
                let (row, column) = comptime![(index / grid.columns * mma.m, index % grid.columns * mma.n)];
                let start = corner + comptime![row * stride + column / chunk_len];
                let rounded = cmma::cast::<f32, f16, cmma::Plane>(accumulators.fragments.index(index));
                cmma::store(&mut shared[start..end], &rounded, comptime![4 * stride as u32], MatrixLayout::RowMajor);
                touch(&*shared, start + comptime![(mma.m - 1) * stride + (mma.n - 1) / chunk_len]);
            }
        }
    }

    fn store_to_buffer(
        accumulators: &PlaneTile,
        buffer: &mut [Vec4],
        output: &OutputTile,
        #[comptime] tile: TileConfig,
    ) {
        let grid = comptime![FragmentGrid::new(tile)];
        let mma = comptime![grid.planes.mma];
        let (is_active, top, left) = (accumulators.is_active, accumulators.top, accumulators.left);
        let end = buffer.len();
        #[unroll]
        for index in 0..comptime![grid.rows * grid.columns] {
            let row = top + comptime![index / grid.columns * mma.m];
            let column = left + comptime![index % grid.columns * mma.n];
            if is_active && row < output.row_count && column < output.column_count {
                let (start, stride) = (output.offset + row * output.stride + column / 4, 4 * output.stride as u32);
                cmma::store(
                    &mut buffer[start..end],
                    accumulators.fragments.index(index),
                    stride,
                    MatrixLayout::RowMajor,
                );
                touch(&*buffer, start + comptime![mma.m - 1] * output.stride + comptime![mma.n / 4 - 1]);
            }
        }
    }
}
