//! A convolution's forward pass and its input's gradient, as implicit GEMMs with fused epilogues.
//!
//! m runs over the rows of the map that is written, n over its channels, and k over the taps and
//! channels of the *source* map that is read. Weights are `[tap][in_channel][out_channel]` in both passes.

use super::super::bounds::BoundsCheck;
use super::super::pointwise::{ColumnOp, PointwiseArgs, PointwiseConfig, SumGroups, load_if};
use super::super::pool::{POOL_WINDOW_LEN, max_pool_window};
use super::super::reduce::{ChannelSums, SumPosition};
use super::super::vector::{Chunk, Vec4};
use super::super::{Divisor, get_cube_index};
use super::tile::{Orientation, TileConfig};
use super::{Mma, Prefetched, TileLoader, get_line, get_line_position, run_main_loop};
use cubecl::prelude::*;

/// A tap mask has a bit for each kernel row in its lower half, and for each kernel column in its upper half.
const MASK_SHIFT: u32 = 16;
/// Leaves room in a tap mask for the taps past the last, which a tile's depth may reach.
pub const MAX_KERNEL_SIZE: usize = 11;
/// Rows whose loads the backward epilogue issues together.
const EPILOGUE_UNROLL: usize = 4;

/// Channels are counted in chunks.
#[derive(CubeLaunch, CubeType)]
pub struct ConvShape {
    kernel_size: Divisor,
    stride: Divisor,
    padding: usize,
    source_size: usize,
    source_channels: Divisor,
    /// Of the map that is written, after any pooling.
    output_size: Divisor,
    output_channels: usize,
    image_count: Divisor,
    /// 1 with a fused max-pool. Each quarter of a tile's rows is then one position of the windows.
    pool_shift: usize,
    /// A bit at each multiple of the stride.
    stride_mask: u32,
    /// Whether k-tiles never straddle taps, so that a tile can skip the taps at which it reads only padding.
    can_skip_taps: u32,
}

/// A cube's part of the map that is written.
#[derive(CubeType)]
struct WorkgroupTask {
    row_tile: usize,
    first_row: usize,
    row_count: usize,
    /// In chunks.
    first_column: usize,
}

#[cube]
impl ConvShape {
    fn get_task(&self, #[comptime] tile: TileConfig) -> WorkgroupTask {
        let width = comptime![tile.get_output_width()];
        let map_rows = self.output_size.value * self.output_size.value * self.image_count.value;
        let (tile_rows, column_tiles) =
            (tile.rows.runtime() >> (2 * self.pool_shift), self.output_channels.div_ceil(width));
        // Spare cubes repeat the last row of tiles, which keeps barriers in uniform control flow.
        let row_tile = (get_cube_index() / column_tiles).min(map_rows.div_ceil(tile_rows) - 1);
        let first_row = row_tile * tile_rows;
        let first_column = get_cube_index() % column_tiles * width;
        WorkgroupTask { row_tile, first_row, row_count: tile_rows.min(map_rows - first_row), first_column }
    }

    /// Along one axis, for the unpooled output `coordinate`: the source coordinate of tap 0, which may
    /// wrap around, and a bit for each tap that reads a real pixel.
    fn locate_taps(&self, coordinate: usize, #[comptime] orientation: Orientation) -> (usize, u32) {
        if comptime![orientation == Orientation::Nn] {
            let origin = coordinate * self.stride.value;
            let first = self.padding.max(origin) - origin;
            let end = (self.source_size + self.padding).max(origin) - origin;
            (origin - self.padding, self.create_mask(first, end))
        } else {
            let (padded, extent) = (coordinate + self.padding, self.source_size * self.stride.value);
            let (origin, phase) = self.stride.div_rem(padded);
            let mask = self.create_mask((padded + 1).max(extent) - extent, padded + 1);
            (origin, mask & self.stride_mask << phase as u32)
        }
    }

    /// The bits of taps `first..end` that the kernel has.
    fn create_mask(&self, first: usize, end: usize) -> u32 {
        let end = end.min(self.kernel_size.value);
        (1u32 << end as u32) - (1u32 << first.min(end) as u32)
    }

    /// The source row of tap (0, 0), and the tap mask, for `position` in the pooling window of `pixel`.
    fn locate_pixel(&self, pixel: usize, position: usize, #[comptime] orientation: Orientation) -> (usize, u32) {
        let (y, x) = self.output_size.div_rem(pixel);
        let (source_y, y_mask) = self.locate_taps((y << self.pool_shift) + position / 2, orientation);
        let (source_x, x_mask) = self.locate_taps((x << self.pool_shift) + position % 2, orientation);
        ((source_y * self.source_size + source_x) * self.image_count.value, y_mask | x_mask << MASK_SHIFT)
    }
}

#[derive(CubeType)]
struct ConvLoader {
    kernel_size: Divisor,
    stride: Divisor,
    channels: Divisor,
    /// Chunks in the source between horizontal, and between vertical, neighbours.
    pixel_stride: usize,
    row_stride: usize,
    output_channels: usize,
    /// For each of this thread's rows, the source chunk at tap (0, 0), and the tap mask.
    origins: Array<usize>,
    tap_masks: Array<u32>,
    first_column: usize,
    /// The next k-tile's start and the current segment's end, in chunks.
    k: usize,
    segment_end: usize,
    segment_len: usize,
    /// A bit for each segment of k that is yet to start: one for each tap, or a single one for all.
    segments: u32,
}

#[cube]
impl ConvLoader {
    /// The loader, and its number of steps.
    fn new(shape: &ConvShape, task: &WorkgroupTask, #[comptime] tile: TileConfig) -> (ConvLoader, usize) {
        let layout = comptime![tile.get_lhs_layout()];
        let (kernel_size, channels) = (shape.kernel_size.value, shape.source_channels.value);
        let (first_pixel, first_image) =
            (task.first_row / shape.image_count.value, task.first_row % shape.image_count.value);
        let mut origins = Array::<usize>::new(comptime![layout.get_chunks_per_thread()]);
        let mut tap_masks = Array::<u32>::new(comptime![layout.get_chunks_per_thread()]);
        #[unroll]
        for index in 0..comptime![layout.get_chunks_per_thread()] {
            let line = get_line(index, layout);
            let position = line / comptime![tile.rows / POOL_WINDOW_LEN] * shape.pool_shift;
            let row = line - position * comptime![tile.rows / POOL_WINDOW_LEN];
            let (pixel, image) = shape.image_count.div_rem(first_image + row);
            let (origin, tap_mask) = shape.locate_pixel(first_pixel + pixel, position, tile.orientation);
            origins[index] = (origin + image) * channels;
            tap_masks[index] = select(row < task.row_count, tap_mask, 0u32);
        }

        let mut segments = 1u32;
        let mut segment_len = kernel_size * kernel_size * channels;
        let (pixel_span, _) = shape.image_count.div_rem(first_image + task.row_count - 1);
        if shape.can_skip_taps == 1 && pixel_span <= 1 {
            let (_, first_mask) = shape.locate_pixel(first_pixel, 0usize, tile.orientation);
            let (_, last_mask) = shape.locate_pixel(first_pixel + pixel_span, 0usize, tile.orientation);
            let mask = first_mask | last_mask;
            segments = 0u32;
            segment_len = channels;
            for tap_y in 0..kernel_size as u32 {
                segments |= ((mask >> tap_y & 1) * (mask >> MASK_SHIFT)) << (tap_y * kernel_size as u32);
            }
        }
        let pixel_stride = shape.image_count.value * channels;
        let loader = ConvLoader {
            kernel_size: shape.kernel_size.copy(),
            stride: shape.stride.copy(),
            channels: shape.source_channels.copy(),
            pixel_stride,
            row_stride: shape.source_size * pixel_stride,
            output_channels: shape.output_channels,
            origins,
            tap_masks,
            first_column: task.first_column,
            k: 0usize,
            segment_end: 0usize,
            segment_len,
            segments,
        };
        (loader, segments.count_ones() as usize * segment_len.div_ceil(layout.line_len))
    }
}

#[cube]
impl TileLoader for ConvLoader {
    fn load_next<W: Numeric>(
        this: &mut Self,
        source: &[Chunk<W>],
        weights: &[Chunk<W>],
        _rhs_pooled: &[Chunk<W>],
        prefetched: &mut Prefetched<W>,
        #[comptime] tile: TileConfig,
    ) {
        let (lhs, rhs, chunk_len) = comptime![(tile.get_lhs_layout(), tile.get_rhs_layout(), tile.storage.chunk_len())];
        let is_new_segment = this.k >= this.segment_end;
        let k = select(is_new_segment, this.segments.trailing_zeros() as usize * this.segment_len, this.k);
        this.segment_end = select(is_new_segment, k + this.segment_len, this.segment_end);
        this.segments &= this.segments - u32::cast_from(is_new_segment);
        this.k = k + lhs.line_len;

        let (tap, channel) = this.channels.div_rem(k + get_line_position(lhs));
        let (tap_y, tap_x) = this.kernel_size.div_rem(tap);
        let tap_bits = 1u32 << tap_y as u32 | 1u32 << (tap_x as u32 + MASK_SHIFT);
        let tap_offset = if comptime![tile.orientation == Orientation::Nn] {
            channel + tap_y * this.row_stride + tap_x * this.pixel_stride
        } else {
            channel - this.stride.div_rem(tap_y).0 * this.row_stride - this.stride.div_rem(tap_x).0 * this.pixel_stride
        };
        #[unroll]
        for index in 0..comptime![lhs.get_chunks_per_thread()] {
            let in_bounds = this.tap_masks[index] & tap_bits == tap_bits;
            prefetched.lhs[index] = load_if::<W>(in_bounds, source, this.origins[index] + tap_offset);
        }

        // Past the weight's edges, the clamped index reads finite values that meet zeros or make unused columns.
        let (start, line_stride) = if comptime![tile.orientation == Orientation::Nn] {
            (k * chunk_len * this.output_channels + this.first_column + get_line_position(rhs), this.output_channels)
        } else {
            let first_line = (tap * this.output_channels + this.first_column) * chunk_len;
            (first_line * this.channels.value + channel, this.channels.value)
        };
        #[unroll]
        for index in 0..comptime![rhs.get_chunks_per_thread()] {
            prefetched.rhs[index] = weights[(start + get_line(index, rhs) * line_stride).min(weights.len() - 1)];
        }
    }
}

/// One thread's part of the output tile: one chunk column, and every `thread_count / width`th row.
#[derive(CubeType)]
struct EpilogueThread {
    /// Clamped to the map.
    column: usize,
    first_row: usize,
    /// 0 if the column is past the map's edge.
    row_count: usize,
    /// The chunks of row 0 in shared memory and in the map.
    shared_offset: usize,
    map_offset: usize,
}

/// Leaves the cube's output tile in `shared`.
#[cube]
fn compute_tile<M: Mma, W: Numeric>(
    source: &[Chunk<W>],
    weights: &[Chunk<W>],
    shared: &mut [Chunk<W>],
    shape: &ConvShape,
    task: &WorkgroupTask,
    #[comptime] tile: TileConfig,
) -> EpilogueThread {
    let (loader, step_count) = ConvLoader::new(shape, task, tile);
    let mut loader = loader;
    let accumulators =
        run_main_loop::<M, ConvLoader, W>(&mut loader, source, weights, weights, shared, step_count, tile);
    M::store_to_shared::<W>(&accumulators, shared, tile);
    sync_cube();
    let width = comptime![tile.get_output_width()];
    let column = task.first_column + UNIT_POS as usize % width;
    EpilogueThread {
        column: column.min(shape.output_channels - 1),
        first_row: UNIT_POS as usize / width,
        row_count: select(column < shape.output_channels, task.row_count, 0usize),
        shared_offset: UNIT_POS as usize % width,
        map_offset: task.first_row * shape.output_channels + column,
    }
}

#[cube]
fn store_sums(
    sums: &ChannelSums,
    partial_sums: &mut [Vec4],
    shape: &ConvShape,
    task: &WorkgroupTask,
    groups: &SumGroups,
    #[comptime] tile: TileConfig,
) {
    let position = SumPosition {
        first_column: task.first_column,
        width: comptime![tile.get_output_width()].runtime(),
        column_count: shape.output_channels,
        group: groups.first + task.row_tile,
        group_count: groups.count,
    };
    if groups.count > 0 {
        sums.store(partial_sums, &position, tile.thread_count);
    }
}

/// `output = pointwise(max_pool(convolution(input)))`, where the pool and each part of the pointwise
/// operation are optional. `partial_sums` gets each row of tiles' sums of `output` and of its square.
#[cube(launch)]
pub fn conv_fprop<M: Mma, W: Numeric>(
    input: &[Chunk<W>],
    weights: &[Chunk<W>],
    residual: &[Chunk<W>],
    output: &mut [Chunk<W>],
    partial_sums: &mut [Vec4],
    args: PointwiseArgs,
    shape: ConvShape,
    groups: SumGroups,
    encode_argmax: u32,
    bounds: &mut BoundsCheck,
    #[comptime] tile: TileConfig,
    #[comptime] config: PointwiseConfig,
    #[define(W)] _word: ElemType,
) {
    let mut shared = Shared::<[Chunk<W>]>::new_aligned_slice(comptime![tile.get_shared_len()], 32usize);
    let task = shape.get_task(tile);
    let thread = compute_tile::<M, W>(input, weights, &mut shared, &shape, &task, tile);

    let (stride, row_step) = comptime![(tile.get_output_stride(), tile.thread_count / tile.get_output_width())];
    let op = ColumnOp::new(&args, thread.column, config);
    let mut sums = ChannelSums::new(comptime![tile.storage.part_count()]);
    for row in range_stepped(thread.first_row, thread.row_count, row_step.runtime()) {
        let (first, index) = (thread.shared_offset + row * stride, thread.map_offset + row * shape.output_channels);
        let mut chunk = shared[first];
        if shape.pool_shift == 1 {
            let step = comptime![tile.rows / POOL_WINDOW_LEN * stride];
            chunk = max_pool_window::<W>(&shared, first, encode_argmax == 1, step, tile.storage);
        }
        output[index] = op.forward::<W>(chunk, load_if::<W>(args.has_residual == 1, residual, index), &mut sums);
    }
    store_sums(&sums, partial_sums, &shape, &task, &groups, tile);
    bounds.instrument_kernel();
}

/// The maps that the backward epilogue reads, each of the shape of the gradient that it writes.
#[derive(CubeLaunch, CubeType)]
pub struct DgradFlags {
    has_addend: u32,
    has_pointwise: u32,
}

/// Computes the gradient of the convolution's input and adds `grad_addend`. If a pointwise operation made
/// that input from `pointwise_input` and `residual`, continues back through its activation, as
/// [`ColumnOp::backward`] does, and stores each row of tiles' sums in `partial_sums`.
#[cube(launch)]
pub fn conv_dgrad<M: Mma, W: Numeric>(
    grad_output: &[Chunk<W>],
    weights: &[Chunk<W>],
    grad_addend: &[Chunk<W>],
    pointwise_input: &[Chunk<W>],
    residual: &[Chunk<W>],
    gradient: &mut [Chunk<W>],
    partial_sums: &mut [Vec4],
    args: PointwiseArgs,
    shape: ConvShape,
    groups: SumGroups,
    flags: DgradFlags,
    bounds: &mut BoundsCheck,
    #[comptime] tile: TileConfig,
    #[comptime] config: PointwiseConfig,
    #[define(W)] _word: ElemType,
) {
    let mut shared = Shared::<[Chunk<W>]>::new_aligned_slice(comptime![tile.get_shared_len()], 32usize);
    let task = shape.get_task(tile);
    let thread = compute_tile::<M, W>(grad_output, weights, &mut shared, &shape, &task, tile);

    let (stride, row_step) = comptime![(tile.get_output_stride(), tile.thread_count / tile.get_output_width())];
    let op = ColumnOp::new(&args, thread.column, config);
    let mut sums = ChannelSums::new(comptime![tile.storage.part_count()]);
    for first_row in range_stepped(thread.first_row, thread.row_count, comptime![EPILOGUE_UNROLL * row_step].runtime())
    {
        let mut addends = Array::<Chunk<W>>::new(EPILOGUE_UNROLL);
        let mut inputs = Array::<Chunk<W>>::new(EPILOGUE_UNROLL);
        let mut residuals = Array::<Chunk<W>>::new(EPILOGUE_UNROLL);
        let mut indices = Array::<usize>::new(EPILOGUE_UNROLL);
        #[unroll]
        for slot in 0..EPILOGUE_UNROLL {
            let row = (first_row + comptime![slot * row_step]).min(thread.row_count - 1);
            indices[slot] = thread.map_offset + row * shape.output_channels;
        }
        load_rows::<W>(flags.has_addend == 1, grad_addend, &indices, &mut addends);
        load_rows::<W>(flags.has_pointwise == 1, pointwise_input, &indices, &mut inputs);
        load_rows::<W>(args.has_residual == 1, residual, &indices, &mut residuals);
        #[unroll]
        for slot in 0..EPILOGUE_UNROLL {
            let row = first_row + comptime![slot * row_step];
            if row < thread.row_count {
                let chunk = shared[thread.shared_offset + row * stride];
                gradient[indices[slot]] =
                    op.backward::<W>(chunk, addends[slot], inputs[slot], residuals[slot], &mut sums);
            }
        }
    }
    store_sums(&sums, partial_sums, &shape, &task, &groups, tile);
    bounds.instrument_kernel();
}

/// Fills `chunks` from `map` at `indices` if `enabled`, and otherwise with zeros.
#[cube]
fn load_rows<W: Numeric>(enabled: bool, map: &[Chunk<W>], indices: &Array<usize>, chunks: &mut Array<Chunk<W>>) {
    #[unroll]
    for slot in 0..EPILOGUE_UNROLL {
        chunks[slot] = Chunk::<W>::zeroed();
    }
    if enabled {
        #[unroll]
        for slot in 0..EPILOGUE_UNROLL {
            chunks[slot] = map[indices[slot]];
        }
    }
}
