//! `activation(input * scale + shift + residual)` and its derivative, for the GEMM epilogues and on their own.
//!
//! `coefficients` is `[channel / 4][scale, shift, mean]`, from `coefficient_offset` on.

use super::CUBE_SIZE;
use super::bounds::BoundsCheck;
use super::reduce::{ChannelSums, SumPosition};
use super::vector::{Chunk, Storage, Vec4, pack, unpack};
use crate::graph::Activation;
use cubecl::prelude::*;

/// [`Vec4`]s of coefficients for each four channels.
pub const COEFFICIENT_COUNT: usize = 3;

/// What is fixed when a pointwise operation is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PointwiseConfig {
    pub storage: Storage,
    /// Applied if [`PointwiseArgs::has_activation`] is set.
    pub activation: Activation,
}

#[derive(CubeLaunch, CubeType)]
pub struct PointwiseArgs {
    coefficients: Box<[Vec4]>,
    coefficient_offset: usize,
    has_affine: u32,
    pub has_residual: u32,
    has_activation: u32,
}

/// The factor by which the activation multiplies `x`.
#[cube]
fn compute_gate(x: Vec4, #[comptime] activation: Activation) -> Vec4 {
    let (zero, half, one) = (Vec4::zeroed(), Vec4::new(0.5), Vec4::new(1.0));
    match activation {
        Activation::Silu => one / (one + (zero - x).min(Vec4::new(40.0)).exp()),
        Activation::Gelu => half + half * Erf::erf(x * Vec4::new(core::f32::consts::FRAC_1_SQRT_2)),
        Activation::Relu => select_many(x.greater_than(&zero), one, zero),
    }
}

#[cube]
fn compute_activation_derivative(x: Vec4, #[comptime] activation: Activation) -> Vec4 {
    let gate = compute_gate(x, activation);
    match activation {
        Activation::Silu => gate + x * gate * (Vec4::new(1.0) - gate),
        Activation::Gelu => gate + x * (x * x * Vec4::new(-0.5f32)).exp() * Vec4::new(0.398_942_3),
        Activation::Relu => gate,
    }
}

/// A pointwise operation on one chunk column, with its coefficients in registers.
#[derive(CubeType)]
pub struct ColumnOp {
    /// `[part][scale, shift, mean]`.
    coefficients: Array<Vec4>,
    has_activation: bool,
    #[cube(comptime)]
    config: PointwiseConfig,
}

#[cube]
impl ColumnOp {
    /// `column` must be a column of the map.
    pub fn new(args: &PointwiseArgs, column: usize, #[comptime] config: PointwiseConfig) -> ColumnOp {
        let len = comptime![config.storage.part_count() * COEFFICIENT_COUNT];
        let mut coefficients = Array::<Vec4>::new(len);
        #[unroll]
        for index in 0..len {
            coefficients[index] = Vec4::new(comptime![f32::from(index % COEFFICIENT_COUNT == 0)].runtime());
        }
        if args.has_affine == 1 {
            #[unroll]
            for index in 0..len {
                coefficients[index] = args.coefficients[args.coefficient_offset + column * len + index];
            }
        }
        ColumnOp { coefficients, has_activation: args.has_activation == 1, config }
    }

    fn compute_preactivation(&self, input: Vec4, residual: Vec4, #[comptime] part: usize) -> Vec4 {
        let start = comptime![part * COEFFICIENT_COUNT];
        input * self.coefficients[start] + self.coefficients[comptime![start + 1]] + residual
    }

    /// Returns the output, and adds it and its square to `sums`.
    pub fn forward<W: Numeric>(&self, input: Chunk<W>, residual: Chunk<W>, sums: &mut ChannelSums) -> Chunk<W> {
        let storage = comptime![self.config.storage];
        let mut output = input;
        #[unroll]
        for part in 0..comptime![storage.part_count()] {
            let addend = unpack::<W>(residual, part, storage);
            let mut value = self.compute_preactivation(unpack::<W>(input, part, storage), addend, part);
            if self.has_activation {
                value *= compute_gate(value, comptime![self.config.activation]);
            }
            sums.add(value, value, part);
            output = pack::<W>(output, value, part, storage);
        }
        output
    }

    /// Returns `dy`, the gradient of the activation's argument, given `grad_output + grad_addend` for
    /// its result. Adds `dy` and `dy * (input - mean)` to `sums`.
    pub fn backward<W: Numeric>(
        &self,
        grad_output: Chunk<W>,
        grad_addend: Chunk<W>,
        input: Chunk<W>,
        residual: Chunk<W>,
        sums: &mut ChannelSums,
    ) -> Chunk<W> {
        let storage = comptime![self.config.storage];
        let mut gradient = grad_output;
        #[unroll]
        for part in 0..comptime![storage.part_count()] {
            let x = unpack::<W>(input, part, storage);
            let mut dy = unpack::<W>(grad_output, part, storage) + unpack::<W>(grad_addend, part, storage);
            if self.has_activation {
                let preactivation = self.compute_preactivation(x, unpack::<W>(residual, part, storage), part);
                dy *= compute_activation_derivative(preactivation, comptime![self.config.activation]);
            }
            sums.add(dy, x - self.coefficients[comptime![part * COEFFICIENT_COUNT + 2]], part);
            gradient = pack::<W>(gradient, dy, part, storage);
        }
        gradient
    }
}

/// `map[index]` if `enabled`; otherwise zeros, and nothing is read.
#[cube]
pub fn load_if<W: Numeric>(enabled: bool, map: &[Chunk<W>], index: usize) -> Chunk<W> {
    let mut chunk = Chunk::<W>::zeroed();
    if enabled {
        chunk = map[index];
    }
    chunk
}

/// How a launch covers a map: cubes along x take `width` chunk columns each, and those along y share the rows.
#[derive(CubeLaunch, CubeType)]
pub struct MapGrid {
    pub row_count: usize,
    pub column_count: usize,
    /// A power of two, at most half of `CUBE_SIZE`.
    width: usize,
}

#[cube]
impl MapGrid {
    /// This thread's column. Spare threads get the last one, and no rows.
    pub fn get_column(&self) -> usize {
        self.get_unclamped_column().min(self.column_count - 1)
    }

    fn get_unclamped_column(&self) -> usize {
        CUBE_POS_X as usize * self.width + (UNIT_POS as usize & (self.width - 1))
    }

    pub fn get_first_row(&self) -> usize {
        let row = (CUBE_POS_Y as usize * CUBE_SIZE + UNIT_POS as usize) / self.width;
        select(self.get_unclamped_column() < self.column_count, row, self.row_count)
    }

    pub fn get_row_step(&self) -> usize {
        CUBE_COUNT_Y as usize * CUBE_SIZE / self.width
    }

    fn store_sums(&self, sums: &ChannelSums, partial_sums: &mut [Vec4], groups: &SumGroups) {
        let position = SumPosition {
            first_column: CUBE_POS_X as usize * self.width,
            width: self.width,
            column_count: self.column_count,
            group: groups.first + CUBE_POS_Y as usize,
            group_count: groups.count,
        };
        if groups.count > 0 {
            sums.store(partial_sums, &position, CUBE_SIZE);
        }
    }
}

/// A launch's groups of rows among the `count` in a buffer of partial sums. With a `count` of 0 none are stored.
#[derive(CubeLaunch, CubeType)]
pub struct SumGroups {
    pub first: usize,
    pub count: usize,
}

/// `input`, `residual` and `output` are maps of one shape.
#[cube(launch)]
pub fn pointwise_forward<W: Numeric>(
    input: &[Chunk<W>],
    residual: &[Chunk<W>],
    output: &mut [Chunk<W>],
    partial_sums: &mut [Vec4],
    args: PointwiseArgs,
    grid: MapGrid,
    groups: SumGroups,
    bounds: &mut BoundsCheck,
    #[comptime] config: PointwiseConfig,
    #[define(W)] _word: ElemType,
) {
    let column = grid.get_column();
    let op = ColumnOp::new(&args, column, config);
    let mut sums = ChannelSums::new(comptime![config.storage.part_count()]);
    for row in range_stepped(grid.get_first_row(), grid.row_count, grid.get_row_step()) {
        let index = row * grid.column_count + column;
        output[index] = op.forward::<W>(input[index], load_if::<W>(args.has_residual == 1, residual, index), &mut sums);
    }
    grid.store_sums(&sums, partial_sums, &groups);
    bounds.instrument_kernel();
}

/// Maps `grad_output` to `gradient`, that of the activation's argument. All maps have one shape.
#[cube(launch)]
pub fn pointwise_backward<W: Numeric>(
    grad_output: &[Chunk<W>],
    input: &[Chunk<W>],
    residual: &[Chunk<W>],
    gradient: &mut [Chunk<W>],
    partial_sums: &mut [Vec4],
    args: PointwiseArgs,
    grid: MapGrid,
    groups: SumGroups,
    bounds: &mut BoundsCheck,
    #[comptime] config: PointwiseConfig,
    #[define(W)] _word: ElemType,
) {
    let column = grid.get_column();
    let op = ColumnOp::new(&args, column, config);
    let mut sums = ChannelSums::new(comptime![config.storage.part_count()]);
    for row in range_stepped(grid.get_first_row(), grid.row_count, grid.get_row_step()) {
        let index = row * grid.column_count + column;
        let addend = load_if::<W>(args.has_residual == 1, residual, index);
        gradient[index] = op.backward::<W>(grad_output[index], Chunk::<W>::zeroed(), input[index], addend, &mut sums);
    }
    grid.store_sums(&sums, partial_sums, &groups);
    bounds.instrument_kernel();
}
