//! The optimiser step over the whole flat parameter buffer.
//!
//! Each cube takes one block of one parameter. Muon treats a weight as a matrix with a column for
//! each output channel, zero-padded to whole GEMM tiles in a workspace, and its blocks partition
//! that padded matrix. `loss_scale` is `[scale, finite_step_count]`, and `gradient` is `scale` times too large.

use super::bounds::BoundsCheck;
use super::layout::{TableRow, get_table_field, has_table_row};
use super::reduce::{sum_over_cube, sum_strided};
use super::vector::Vec4;
use super::{CUBE_SIZE, get_cube_index};
use crate::config::LENGTH_EPSILON;
use cubecl::prelude::*;

/// Elements in a block.
pub const BLOCK_LEN: usize = 8 * CUBE_SIZE;

/// After a step whose gradient overflowed, the loss scale is multiplied by this.
const BACKOFF_FACTOR: f32 = 0.25;
/// The loss scale doubles after this many consecutive steps without an overflow.
const GROWTH_INTERVAL: f32 = 2000.0;
const MAX_LOSS_SCALE: f32 = 65_536.0;

/// The work of one cube.
pub struct BlockTask {
    pub param_index: usize,
    pub param_offset: usize,
    pub param_len: usize,
    pub column_count: usize,
    pub padded_column_count: usize,
    pub padded_len: usize,
    pub workspace_offset: usize,
    /// The table rows of this parameter's blocks.
    pub blocks: std::ops::Range<usize>,
}

impl From<BlockTask> for TableRow {
    fn from(task: BlockTask) -> Self {
        let BlockTask { param_index, param_offset, param_len, column_count, padded_column_count, .. } = task;
        let (offset, blocks) = (task.workspace_offset, task.blocks);
        [
            param_index,
            param_offset,
            param_len,
            column_count,
            padded_column_count,
            offset,
            blocks.start,
            blocks.end,
            task.padded_len,
        ]
    }
}

/// `rules` starts with a header, whose first value is 0 until a kernel finds a non-finite gradient.
/// Each parameter's rule follows, as `[kind, learning_rate, momentum, weight_decay, is_nesterov]`.
/// AdamW's has its step size, first moment's rate, decay rate and 0 there, and then
/// `[gradient_scale, second moment's rate, epsilon]`.
pub const RULE_LEN: usize = 8;
pub const FROZEN: f32 = 0.0;
pub const SGD: f32 = 1.0;
pub const MUON: f32 = 2.0;
pub const ADAMW: f32 = 3.0;

/// The parameters' state before the step.
#[derive(CubeLaunch, CubeType)]
pub struct StepInputs {
    params: Box<[f32]>,
    velocity: Box<[f32]>,
    gradient: Box<[f32]>,
    loss_scale: Box<[f32]>,
    table: Box<[u32]>,
}

/// This cube's block, with its parameter's rule.
#[derive(CubeType)]
struct Block {
    /// In the padded matrix.
    start: usize,
    end: usize,
    param_offset: usize,
    param_len: usize,
    column_count: usize,
    padded_column_count: usize,
    workspace_offset: usize,
    /// Of its rule in `rules`.
    rule_offset: usize,
    kind: f32,
    learning_rate: f32,
    momentum: f32,
    weight_decay: f32,
    is_nesterov: bool,
    inverse_loss_scale: f32,
}

#[cube]
impl Block {
    fn new(inputs: &StepInputs, rules: &[f32]) -> Block {
        let table = &inputs.table;
        let rule = (get_table_field(table, 0usize) + 1) * RULE_LEN;
        let start = (get_cube_index() - get_table_field(table, 6usize)) * BLOCK_LEN;
        let end = (start + BLOCK_LEN).min(get_table_field(table, 8usize));
        Block {
            start: start + UNIT_POS as usize,
            end: select(has_table_row(table), end, 0usize),
            param_offset: get_table_field(table, 1usize),
            param_len: get_table_field(table, 2usize),
            column_count: get_table_field(table, 3usize),
            padded_column_count: get_table_field(table, 4usize),
            workspace_offset: get_table_field(table, 5usize),
            rule_offset: rule,
            kind: rules[rule],
            learning_rate: rules[rule + 1],
            momentum: rules[rule + 2],
            weight_decay: rules[rule + 3],
            is_nesterov: rules[rule + 4] == 1.0,
            inverse_loss_scale: 1.0 / inputs.loss_scale[0],
        }
    }

    /// Whether element `position` of the padded matrix is real, and its index in the flat buffers, which is in
    /// range even if it is not.
    fn locate(&self, position: usize) -> (bool, usize) {
        let column = position % self.padded_column_count;
        let index = position / self.padded_column_count * self.column_count + column;
        let is_real = column < self.column_count && index < self.param_len;
        (is_real, self.param_offset + select(is_real, index, 0usize))
    }

    /// The next velocity, and the direction of the step.
    fn update_momentum(&self, inputs: &StepInputs, index: usize) -> (f32, f32) {
        let gradient = inputs.gradient[index] * self.inverse_loss_scale + self.weight_decay * inputs.params[index];
        let velocity = self.momentum * inputs.velocity[index] + gradient;
        (velocity, select(self.is_nesterov, gradient + self.momentum * velocity, velocity))
    }
}

/// The Euclidean norms of this cube's parameter's direction and weight, in lanes 0 and 1.
#[cube]
fn compute_norms(table: &[u32], sum_squares: &[Vec4]) -> Vec4 {
    let start = get_table_field(table, 6usize) + UNIT_POS as usize;
    let sums = sum_strided(sum_squares, start, get_table_field(table, 7usize), CUBE_SIZE);
    sum_over_cube(sums).sqrt() + Vec4::new(LENGTH_EPSILON)
}

/// Stores each block's sums of squares of the direction and of the weight, and flags a non-finite gradient.
#[cube(launch)]
pub fn sum_squares(inputs: StepInputs, rules: &mut [f32], sum_squares: &mut [Vec4], bounds: &mut BoundsCheck) {
    let block = Block::new(&inputs, &*rules);
    let mut direction_sum = 0f32;
    let mut weight_sum = 0f32;
    for position in range_stepped(block.start, select(block.kind == FROZEN, 0usize, block.end), CUBE_SIZE) {
        let (is_real, index) = block.locate(position);
        let (_, direction) = block.update_momentum(&inputs, index);
        direction_sum += select(is_real, direction * direction, 0f32);
        weight_sum += select(is_real, inputs.params[index] * inputs.params[index], 0f32);
    }
    let mut sums = Vec4::new(direction_sum);
    sums.insert(1usize, weight_sum);
    let sums = sum_over_cube(sums);
    if UNIT_POS == 0 && has_table_row(&inputs.table) {
        sum_squares[get_cube_index()] = sums;
        // By the exponent's bits, since compilers may assume that floats are finite.
        if u32::reinterpret(sums.extract(0usize)) & 0x7f80_0000 == 0x7f80_0000 {
            rules[0] = 1f32;
        }
    }
    bounds.instrument_kernel();
}

/// Writes each Muon direction, scaled to norm 1, to its padded matrix.
#[cube(launch)]
pub fn normalize_directions<E: Float>(
    inputs: StepInputs,
    rules: &[f32],
    sum_squares: &[Vec4],
    directions: &mut [E],
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    let block = Block::new(&inputs, rules);
    let inverse_norm = 1.0 / compute_norms(&inputs.table, sum_squares).extract(0usize);
    for position in range_stepped(block.start, select(block.kind == MUON, block.end, 0usize), CUBE_SIZE) {
        let (is_real, index) = block.locate(position);
        let (_, direction) = block.update_momentum(&inputs, index);
        directions[block.workspace_offset + position] = E::cast_from(select(is_real, direction * inverse_norm, 0f32));
    }
    bounds.instrument_kernel();
}

/// Writes the next parameters and velocity. With `is_scaled`, a step whose gradient overflowed
/// changes only the loss scale.
#[cube(launch)]
pub fn apply_update<E: Float>(
    inputs: StepInputs,
    rules: &[f32],
    sum_squares: &[Vec4],
    directions: &[E],
    next_params: &mut [f32],
    next_velocity: &mut [f32],
    next_loss_scale: &mut [f32],
    is_scaled: u32,
    bounds: &mut BoundsCheck,
    #[define(E)] _element: ElemType,
) {
    let block = Block::new(&inputs, rules);
    let weight_norm = compute_norms(&inputs.table, sum_squares).extract(1usize);
    let weight_factor = select(block.kind == MUON, (block.column_count as f32).sqrt() / weight_norm, 1f32);
    let has_overflowed = is_scaled == 1 && rules[0] == 1.0;
    let is_skipped = has_overflowed || block.kind == FROZEN;
    for position in range_stepped(block.start, block.end, CUBE_SIZE) {
        let (is_real, index) = block.locate(position);
        let (velocity, momentum_direction) = block.update_momentum(&inputs, index);
        let mut direction = momentum_direction;
        if block.kind == MUON {
            direction = f32::cast_from(directions[block.workspace_offset + position]);
        }
        if is_real {
            let weight = inputs.params[index];
            next_params[index] = select(is_skipped, weight, weight * weight_factor - block.learning_rate * direction);
            next_velocity[index] = select(is_skipped, inputs.velocity[index], velocity);
        }
    }
    update_loss_scale(&inputs, has_overflowed, next_loss_scale);
    bounds.instrument_kernel();
}

/// As [`apply_update`], for a step whose rules are all AdamW's or frozen.
#[cube(launch)]
pub fn apply_adamw(
    inputs: StepInputs,
    rules: &[f32],
    second_moment: &[f32],
    next_params: &mut [f32],
    next_velocity: &mut [f32],
    next_second_moment: &mut [f32],
    next_loss_scale: &mut [f32],
    is_scaled: u32,
    bounds: &mut BoundsCheck,
) {
    let block = Block::new(&inputs, rules);
    let gradient_scale = rules[block.rule_offset + 5] * block.inverse_loss_scale;
    let (second_rate, epsilon) = (rules[block.rule_offset + 6], rules[block.rule_offset + 7]);
    let has_overflowed = is_scaled == 1 && rules[0] == 1.0;
    let is_skipped = has_overflowed || block.kind == FROZEN;
    for position in range_stepped(block.start, block.end, CUBE_SIZE) {
        let index = block.param_offset + position;
        let (weight, gradient) = (inputs.params[index], inputs.gradient[index] * gradient_scale);
        let first = inputs.velocity[index] + block.momentum * (gradient - inputs.velocity[index]);
        let second = second_moment[index] + second_rate * (gradient * gradient - second_moment[index]);
        let step = block.learning_rate * first / (second.sqrt() + epsilon) + block.weight_decay * weight;
        next_params[index] = select(is_skipped, weight, weight - step);
        next_velocity[index] = select(is_skipped, inputs.velocity[index], first);
        next_second_moment[index] = select(is_skipped, second_moment[index], second);
    }
    update_loss_scale(&inputs, has_overflowed, next_loss_scale);
    bounds.instrument_kernel();
}

#[cube]
fn update_loss_scale(inputs: &StepInputs, has_overflowed: bool, next_loss_scale: &mut [f32]) {
    if ABSOLUTE_POS == 0 {
        let finite_step_count = inputs.loss_scale[1] + 1.0;
        let grows = finite_step_count >= GROWTH_INTERVAL;
        let factor =
            select(has_overflowed, BACKOFF_FACTOR, select(grows && inputs.loss_scale[0] < MAX_LOSS_SCALE, 2f32, 1f32));
        next_loss_scale[0] = inputs.loss_scale[0] * factor;
        next_loss_scale[1] = select(has_overflowed || grows, 0f32, finite_step_count);
    }
}

/// `output = alpha * x + beta * y`.
#[cube(launch)]
pub fn axpby(x: &[f32], y: &[f32], output: &mut [f32], alpha: f32, beta: f32, bounds: &mut BoundsCheck) {
    if ABSOLUTE_POS < output.len() {
        output[ABSOLUTE_POS] = alpha * x[ABSOLUTE_POS] + beta * y[ABSOLUTE_POS];
    }
    bounds.instrument_kernel();
}
