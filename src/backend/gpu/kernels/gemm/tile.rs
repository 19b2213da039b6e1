//! Tile shapes, and their layout in shared memory.

use super::super::vector::Storage;
use super::tensor_core::MmaConfig;
use cubecl::prelude::*;

/// Which operands are contiguous along k in their buffers. Tiles keep that orientation in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Orientation {
    /// `lhs` is `[m][k]` and `rhs` is `[k][n]`.
    Nn,
    /// `lhs` is `[m][k]` and `rhs` is `[n][k]`.
    Nt,
    /// `lhs` is `[k][m]` and `rhs` is `[k][n]`.
    Tn,
}

/// What is fixed when a GEMM is compiled. All dimensions are powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileConfig {
    pub orientation: Orientation,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub is_double_buffered: bool,
    /// Whether the right operand is the gradient of a fused max-pool's result, which is unpooled as it is loaded.
    pub unpools_rhs: bool,
    pub thread_count: usize,
    pub storage: Storage,
    /// With tensor cores: their shape, and the planes down and across the tile.
    pub planes: Option<PlaneGrid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlaneGrid {
    pub mma: MmaConfig,
    pub rows: usize,
    pub columns: usize,
}

/// An operand tile in shared memory. A *line* is contiguous in the operand's buffer. Lengths are in chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedTileLayout {
    pub offset: usize,
    pub line_count: usize,
    pub line_len: usize,
    pub stride: usize,
    /// Lines that the cube's threads load at a time.
    pub lines_per_pass: usize,
    pub is_k_major: bool,
    pub chunk_len: usize,
}

impl TileConfig {
    fn get_layout(self, extent: usize, is_k_major: bool, offset: usize) -> SharedTileLayout {
        let chunk_len = self.storage.chunk_len();
        let (line_count, line_len) =
            if is_k_major { (extent, self.depth / chunk_len) } else { (self.depth, extent / chunk_len) };
        // A spare chunk after each line avoids bank conflicts.
        let (stride, lines_per_pass) = (line_len + 1, self.thread_count / line_len);
        SharedTileLayout { offset, line_count, line_len, stride, lines_per_pass, is_k_major, chunk_len }
    }

    pub fn get_lhs_layout(self) -> SharedTileLayout {
        self.get_layout(self.rows, self.orientation != Orientation::Tn, 0)
    }

    pub fn get_rhs_layout(self) -> SharedTileLayout {
        self.get_layout(self.columns, self.orientation == Orientation::Nt, self.get_lhs_layout().get_end())
    }

    /// Chunks in both operand tiles.
    pub fn get_stage_len(self) -> usize {
        self.get_rhs_layout().get_end()
    }

    /// Chunks in the operand tiles of every stage.
    pub fn get_operands_len(self) -> usize {
        self.get_stage_len() << u32::from(self.is_double_buffered)
    }

    /// Chunks in a row of the output tile.
    pub fn get_output_width(self) -> usize {
        self.columns / self.storage.chunk_len()
    }

    pub fn get_output_stride(self) -> usize {
        self.get_output_width() + 1
    }

    /// Chunks that hold the operand tiles, and afterwards the output tile.
    pub fn get_shared_len(self) -> usize {
        self.get_operands_len().max(self.rows * self.get_output_stride())
    }

    /// The most shared memory that any kernel uses with this tile.
    pub fn get_shared_bytes(self) -> usize {
        let channel_sums = self.thread_count * self.storage.chunk_len() * size_of::<f32>();
        self.get_shared_len() * self.storage.chunk_len() * self.storage.element_bytes() + channel_sums
    }
}

impl SharedTileLayout {
    fn get_end(self) -> usize {
        self.offset + self.line_count * self.stride
    }

    pub fn get_chunks_per_thread(self) -> usize {
        self.line_count.div_ceil(self.lines_per_pass)
    }

    /// Chunks from element (0, 0) to element (`mn`, `k`).
    pub fn get_distance(self, mn: usize, k: usize) -> usize {
        let (line, position) = if self.is_k_major { (mn, k) } else { (k, mn) };
        line * self.stride + position / self.chunk_len
    }
}

/// The chunk of a stage that holds element (`mn`, 0). `mn` must be a multiple of the chunk length.
#[cube]
pub fn locate_in_stage(mn: usize, #[comptime] layout: SharedTileLayout) -> usize {
    if layout.is_k_major { layout.offset + mn * layout.stride } else { layout.offset + mn / layout.chunk_len }
}
