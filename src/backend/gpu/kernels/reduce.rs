//! Sums over a cube's threads, in a fixed order.

use super::CUBE_SIZE;
use super::vector::Vec4;
use cubecl::prelude::*;

/// Threads that add in the first of a reduction's two rounds.
const FIRST_ROUND_THREADS: usize = 16;

/// The sum of `value` over a cube of `CUBE_SIZE` threads, in every thread.
#[cube]
pub fn sum_over_cube(value: Vec4) -> Vec4 {
    let mut shared = Shared::<[Vec4]>::new_slice(CUBE_SIZE);
    let thread = UNIT_POS as usize;
    shared[thread] = value;
    sync_cube();
    if thread < FIRST_ROUND_THREADS {
        shared[thread] = sum_strided(&shared, thread, CUBE_SIZE, FIRST_ROUND_THREADS);
    }
    sync_cube();
    sum_strided(&shared, 0usize, FIRST_ROUND_THREADS, 1usize)
}

/// The sum of `values[start]`, `values[start + step]` and so on, before `end`.
#[cube]
pub fn sum_strided(values: &[Vec4], start: usize, end: usize, step: usize) -> Vec4 {
    let mut sum = Vec4::zeroed();
    for index in range_stepped(start, end, step) {
        sum += values[index];
    }
    sum
}

/// Two per-channel sums over the rows that one thread visits, for one chunk of channels. In the
/// forward pass they are of `x` and `x * x`; in the backward pass, of `dy` and `dy * (x - mean)`.
#[derive(CubeType)]
pub struct ChannelSums {
    /// `[part][2]`.
    sums: Array<Vec4>,
    #[cube(comptime)]
    part_count: usize,
}

#[cube]
impl ChannelSums {
    pub fn new(#[comptime] part_count: usize) -> ChannelSums {
        let mut sums = Array::<Vec4>::new(comptime![2 * part_count]);
        #[unroll]
        for index in 0..comptime![2 * part_count] {
            sums[index] = Vec4::zeroed();
        }
        ChannelSums { sums, part_count }
    }

    /// Adds `value` to the first sum and `value * factor` to the second.
    pub fn add(&mut self, value: Vec4, factor: Vec4, #[comptime] part: usize) {
        self.sums[comptime![2 * part]] += value;
        self.sums[comptime![2 * part + 1]] += value * factor;
    }

    /// Adds the sums of the threads that share a chunk column, and stores them in `partial_sums`,
    /// which is `[channel / 4][group][2]`. Thread `t` must have column `t % position.width`.
    pub fn store(&self, partial_sums: &mut [Vec4], position: &SumPosition, #[comptime] thread_count: usize) {
        let part_count = comptime![self.part_count];
        let mut shared = Shared::<[Vec4]>::new_slice(comptime![thread_count * part_count]);
        let (thread, line_len) = (UNIT_POS as usize, position.width * part_count);
        #[unroll]
        for moment in 0..2usize {
            #[unroll]
            for part in 0..part_count {
                shared[thread * part_count + part] = self.sums[comptime![2 * part + moment]];
            }
            sync_cube();
            let vector = position.first_column * part_count + thread;
            if thread < line_len && vector < position.column_count * part_count {
                let sum = sum_strided(&shared, thread, comptime![thread_count * part_count].runtime(), line_len);
                partial_sums[(vector * position.group_count + position.group) * 2 + moment] = sum;
            }
            sync_cube();
        }
    }
}

/// Where a cube's sums belong. Columns are counted in chunks.
#[derive(CubeType)]
pub struct SumPosition {
    pub first_column: usize,
    /// Columns that the cube covers: a power of two, at most half its threads.
    pub width: usize,
    /// Columns in the map.
    pub column_count: usize,
    pub group: usize,
    pub group_count: usize,
}
