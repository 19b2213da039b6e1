//! Covers a feature map with Winograd tiles, and moves planes to and from transformed matrices.
//!
//! Along each axis of a tile of stride 1, the first Winograd index contributes only to the first output,
//! and the last index only to the last. The grid therefore overhangs the map, and edge tiles skip those
//! indices: one tile of 8 outputs gives 6 of them from 8 indices instead of 10.

use super::algorithm::{Column, Gemm};
use super::matrix::pad_stride;
use super::simd::Simd;
use super::winograd::{Domain, TileShape, Transform, with_tile_constants};
use std::ops::Range;

/// The tiles of one feature map.
#[derive(Clone, Copy)]
pub struct TileGrid {
    pub tile: TileShape,
    pub tiles_per_side: usize,
    /// Whether the first tile of each axis begins one output before the map, and whether the last ends after it.
    skips_first: bool,
    skips_last: bool,
}

impl TileGrid {
    pub fn new(tile: TileShape, output_size: usize) -> Self {
        let tiles_per_side = output_size.div_ceil(tile.output_size);
        let unused_outputs = if tile.stride == 1 { tiles_per_side * tile.output_size - output_size } else { 0 };
        Self { tile, tiles_per_side, skips_first: unused_outputs >= 2, skips_last: unused_outputs >= 1 }
    }

    /// Unused outputs before the map's first.
    pub fn overhang(self) -> usize {
        self.skips_first.into()
    }

    /// Inputs along one side of the whole grid.
    pub fn input_size(self) -> usize {
        (self.tiles_per_side * self.tile.output_size - 1) * self.tile.stride + 3
    }

    /// The multiplications for one image and one pair of channels.
    pub fn count_products(self) -> usize {
        (0..self.tile.input_size()).map(|point| self.list_tiles(point).len()).sum::<usize>().pow(2)
    }

    /// The tiles along an axis that use one of its evaluation points.
    #[inline(always)]
    fn list_tiles(self, point: usize) -> Range<usize> {
        let is_last = point + 1 == self.tile.input_size();
        usize::from(point == 0 && self.skips_first)..self.tiles_per_side - usize::from(is_last && self.skips_last)
    }
}

/// The tiles of one job's images. A transformed matrix has the rows `[winograd_index][image][tile]`.
pub struct Tiling {
    grid: TileGrid,
    plane_size: usize,
    /// One for each Winograd index that any tile uses.
    pub gemms: Vec<Gemm>,
    /// `[image][tile][winograd_index]`: the offset of a row in bytes, or [`SKIPPED`].
    row_offsets: Vec<u32>,
    /// Rows in a transformed matrix.
    pub stride: usize,
}

const SKIPPED: u32 = u32::MAX;

impl Tiling {
    /// Tiles up to `image_count` images, each in a padded plane of `plane_size` by `plane_size` pixels.
    pub fn new<S: Simd>(grid: TileGrid, plane_size: usize, image_count: usize) -> Self {
        assert!(plane_size >= grid.input_size());
        let (point_count, tiles_per_side) = (grid.tile.input_size(), grid.tiles_per_side);
        let mut row_offsets = vec![SKIPPED; image_count * (tiles_per_side * point_count).pow(2)];
        let (mut gemms, mut first_row) = (Vec::new(), 0);
        for weight_index in 0..point_count * point_count {
            let (ys, xs) = (grid.list_tiles(weight_index / point_count), grid.list_tiles(weight_index % point_count));
            let (rows_per_image, mut row) = (ys.len() * xs.len(), first_row);
            if rows_per_image == 0 {
                continue;
            }
            for image in 0..image_count {
                for y in ys.clone() {
                    for x in xs.clone() {
                        let tile = (image * tiles_per_side + y) * tiles_per_side + x;
                        row_offsets[tile * point_count * point_count + weight_index] =
                            (row * size_of::<S::Stored>()) as u32;
                        row += 1;
                    }
                }
            }
            gemms.push(Gemm { weight_index, lhs_row: first_row, result_row: first_row, rows_per_image });
            first_row += pad_stride(row - first_row);
        }
        Self { grid, plane_size, gemms, row_offsets, stride: pad_stride(first_row) }
    }

    /// Transforms the tiles of a padded `plane` into `column`, or those of `column` into `plane`, as `T` directs.
    /// Input tiles overlap, so they are added to `plane`.
    #[inline(always)]
    pub fn transform<S: Simd, T: Transform>(&self, s: S, image: usize, plane: &mut [S::Vector], column: Column<S>) {
        assert!(plane.len() >= self.plane_size * self.plane_size && column.rows.len() >= self.stride);
        with_tile_constants!(S, self.grid.tile, |M, STRIDE| s.run(
            #[inline(always)]
            move || self.transform_tiles::<S, T, M, STRIDE>(s, image, plane, column)
        ))
    }

    #[inline(always)]
    fn transform_tiles<S: Simd, T: Transform, const M: usize, const STRIDE: usize>(
        &self,
        s: S,
        image: usize,
        plane: &mut [S::Vector],
        column: Column<S>,
    ) {
        let (size, count, point_count) =
            (self.plane_size, self.grid.tiles_per_side, TileShape::new(M, STRIDE).input_size());
        let (column, next_column) = (column.rows.as_ptr(), column.get_next_address());
        let step = if T::DOMAIN == Domain::Inputs { M * STRIDE } else { M };
        for y in 0..count {
            for x in 0..count {
                let tile_area = point_count * point_count;
                let rows = &self.row_offsets[((image * count + y) * count + x) * tile_area..][..tile_area];
                let corner = plane[(y * size + x) * step..].as_mut_ptr();
                if T::EVALUATES {
                    T::apply_2d::<S, M, STRIDE>(
                        s,
                        #[inline(always)]
                        // SAFETY: every tile lies within the `size` by `size` pixels that `plane` has.
                        |y, x| unsafe { *corner.add(y * size + x) },
                        #[inline(always)]
                        |i, j, value| {
                            let row = rows[i * point_count + j];
                            if row != SKIPPED {
                                // SAFETY: every other offset is that of a row below `stride`, which the column has.
                                let stored = unsafe { &*column.byte_add(row as usize) };
                                s.prefetch_for_write(next_column.wrapping_add(row as usize));
                                stored.set(s.narrow(value));
                            }
                        },
                    )
                } else {
                    T::apply_2d::<S, M, STRIDE>(
                        s,
                        #[inline(always)]
                        |i, j| match rows[i * point_count + j] {
                            SKIPPED => s.zero(),
                            row => {
                                // SAFETY: every other offset is that of a row below `stride`, which the column has.
                                let stored = unsafe { &*column.byte_add(row as usize) };
                                s.prefetch(next_column.wrapping_add(row as usize));
                                s.widen(stored.get())
                            }
                        },
                        #[inline(always)]
                        |y, x, value| {
                            // SAFETY: every tile lies within the `size` by `size` pixels that `plane` has.
                            let pixel = unsafe { &mut *corner.add(y * size + x) };
                            *pixel = if T::DOMAIN == Domain::Inputs { s.add(*pixel, value) } else { value };
                        },
                    )
                }
            }
        }
    }
}
