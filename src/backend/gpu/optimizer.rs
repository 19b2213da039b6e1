//! The optimiser step on a GPU: three launches over all parameters, and three for each Newton-Schulz step.

use super::buffers::{Table, bind, count_cubes, count_cubes_for_threads, get_buffer, get_cube_dim};
use super::conv::select_mma;
use super::kernels::gemm::batched::{BatchedTask, PolynomialLaunch, batched_gemm};
use super::kernels::gemm::simt::SimtMma;
use super::kernels::gemm::tensor_core::TensorCoreMma;
use super::kernels::gemm::tile::{Orientation, TileConfig};
use super::kernels::optimizer::{self as kernels, BLOCK_LEN, BlockTask, RULE_LEN, StepInputsLaunch};
use super::{Gpu, into_primitive};
use crate::backend::update::{AdamwParams, LossScaler, MuonParams, ParamState, SgdParams, UpdateRule};
use crate::config::NEWTON_SCHULZ;
use crate::graph::Graph;
use burn::tensor::Tensor;
use cubecl::prelude::*;
use cubecl::server::Handle;

/// A parameter as a matrix with a column for each output channel. Muon's are padded to whole tiles.
#[derive(Clone, Copy, Hash)]
struct ParamMatrix {
    param_offset: usize,
    param_len: usize,
    column_count: usize,
    padded_rows: usize,
    padded_columns: usize,
    /// In elements: of the matrix among the directions, and of its Gram matrix among the others.
    offset: usize,
    gram_offset: usize,
    /// 0 unless Muon trains it.
    newton_schulz_steps: usize,
}

/// The three GEMMs of a Newton-Schulz step on `X`.
#[derive(Clone, Copy, Hash, PartialEq)]
enum NewtonSchulzStage {
    /// `G = X^T X`.
    Gram,
    /// `P = a I + b G + c G G`.
    Polynomial,
    /// `X P`.
    Apply,
}

/// Every parameter's matrix, and the lengths of Muon's two workspaces.
struct MatrixLayout {
    matrices: Vec<ParamMatrix>,
    directions_len: usize,
    grams_len: usize,
}

impl MatrixLayout {
    fn new(graph: &Graph, rules: &[UpdateRule], tile_size: usize) -> Self {
        let mut layout = Self { matrices: Vec::new(), directions_len: 0, grams_len: 0 };
        for (param, rule) in graph.params.iter().zip(rules) {
            let newton_schulz_steps = if let UpdateRule::Muon(muon) = rule { muon.newton_schulz_steps } else { 0 };
            let (param_len, column_count) = (param.range().len(), param.shape[param.shape.len() - 1]);
            let alignment = if newton_schulz_steps > 0 { tile_size } else { 1 };
            let [padded_rows, padded_columns] =
                [param_len / column_count, column_count].map(|len| len.next_multiple_of(alignment));
            layout.matrices.push(ParamMatrix {
                param_offset: param.offset,
                param_len,
                column_count,
                padded_rows,
                padded_columns,
                offset: layout.directions_len,
                gram_offset: layout.grams_len,
                newton_schulz_steps,
            });
            if newton_schulz_steps > 0 {
                layout.directions_len += padded_rows * padded_columns;
                layout.grams_len += padded_columns * padded_columns;
            }
        }
        layout
    }

    fn list_blocks(&self) -> Vec<BlockTask> {
        let mut tasks = Vec::new();
        for (param_index, matrix) in self.matrices.iter().enumerate() {
            let blocks = tasks.len()..tasks.len() + (matrix.padded_rows * matrix.padded_columns).div_ceil(BLOCK_LEN);
            tasks.extend(blocks.clone().map(|_| BlockTask {
                param_index,
                param_offset: matrix.param_offset,
                param_len: matrix.param_len,
                column_count: matrix.column_count,
                padded_column_count: matrix.padded_columns,
                padded_len: matrix.padded_rows * matrix.padded_columns,
                workspace_offset: matrix.offset,
                blocks: blocks.clone(),
            }));
        }
        tasks
    }

    /// Longest first, so that the short ones fill the gaps.
    fn list_tiles(&self, stage: NewtonSchulzStage, tile: TileConfig) -> Vec<BatchedTask> {
        let (mut tasks, chunk_len) = (Vec::new(), tile.storage.chunk_len());
        for matrix in self.matrices.iter().filter(|matrix| matrix.newton_schulz_steps > 0) {
            let &ParamMatrix { padded_rows: rows, padded_columns: columns, offset: x, gram_offset: gram, .. } = matrix;
            let (output, output_rows, k) = match stage {
                NewtonSchulzStage::Gram => (gram, columns, rows),
                NewtonSchulzStage::Polynomial => (gram, columns, columns),
                NewtonSchulzStage::Apply => (x, rows, columns),
            };
            for top in (0..output_rows).step_by(tile.rows) {
                for left in (0..columns).step_by(tile.columns) {
                    let is_gram = stage == NewtonSchulzStage::Gram;
                    let (lhs, rhs) = if is_gram { (x + top, x + left) } else { (output + top * columns, gram + left) };
                    tasks.push(BatchedTask {
                        lhs_offset: lhs / chunk_len,
                        rhs_offset: rhs / chunk_len,
                        output_offset: (output + top * columns + left) / chunk_len,
                        stride: columns / chunk_len,
                        step_count: k / tile.depth,
                        is_on_diagonal: top == left,
                    });
                }
            }
        }
        tasks.sort_by_key(|task| std::cmp::Reverse(task.step_count));
        tasks
    }
}

fn encode_rule(rule: &UpdateRule) -> [f32; RULE_LEN] {
    match *rule {
        UpdateRule::Frozen => [kernels::FROZEN, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
        UpdateRule::Sgd(SgdParams { learning_rate, momentum, weight_decay, nesterov }) => {
            [kernels::SGD, learning_rate, momentum, weight_decay, nesterov.into(), 0.0, 0.0, 0.0]
        }
        UpdateRule::Muon(MuonParams { learning_rate, momentum, .. }) => {
            [kernels::MUON, learning_rate, momentum, 0.0, 1.0, 0.0, 0.0, 0.0]
        }
        UpdateRule::Adamw(AdamwParams {
            gradient_scale,
            moment_rates: [first, second],
            step_size,
            epsilon,
            decay_rate,
        }) => [kernels::ADAMW, step_size, first, decay_rate, 0.0, gradient_scale, second, epsilon],
    }
}

impl Gpu {
    /// All Muon rules must have the same number of Newton-Schulz steps.
    pub(in crate::backend) fn update_params(
        &self,
        graph: &Graph,
        rules: &[UpdateRule],
        state: ParamState,
        gradient: Tensor<1>,
        loss_scaler: Option<&mut LossScaler>,
    ) -> ParamState {
        let layout = MatrixLayout::new(graph, rules, self.select_square_tile(Orientation::Nn).rows);
        let table = self.get_table("blocks", &layout.matrices, || layout.list_blocks());
        let is_scaled = loss_scaler.is_some();
        let loss_scale = self.get_loss_scale(loss_scaler.as_deref());
        let [params, velocity, gradient] =
            [state.params, state.velocity, gradient].map(|tensor| get_buffer(into_primitive(tensor)));
        let bind_inputs = || {
            StepInputsLaunch::new(
                bind(&params),
                bind(&velocity),
                bind(&gradient),
                bind(&loss_scale),
                bind(&table.buffer),
            )
        };
        let rules =
            self.upload(&std::iter::once([0.0; RULE_LEN]).chain(rules.iter().map(encode_rule)).collect::<Vec<_>>());
        let (client, element, cubes) = (&self.client, self.storage().element(), || count_cubes(table.row_count));

        let sum_squares = self.allocate_f32(4 * table.row_count);
        let bounds = self.bind_bounds_check();
        kernels::sum_squares::launch(
            client,
            cubes(),
            get_cube_dim(),
            bind_inputs(),
            bind(&rules),
            bind(&sum_squares),
            bounds,
        );
        let mut directions = self.unused_input.clone();
        if layout.directions_len > 0 {
            directions = self.allocate_stored(layout.directions_len);
            kernels::normalize_directions::launch(
                client,
                cubes(),
                get_cube_dim(),
                bind_inputs(),
                bind(&rules),
                bind(&sum_squares),
                bind(&directions),
                self.bind_bounds_check(),
                element,
            );
            let step_count = layout.matrices.iter().map(|matrix| matrix.newton_schulz_steps).max().unwrap_or(0);
            directions = (0..step_count).fold(directions, |x, _| self.run_newton_schulz_step(&layout, &x));
        }
        let len = graph.param_len();
        let [next_params, next_velocity, next_loss_scale] = [len, len, 2].map(|len| self.allocate_f32(len));
        let mut next_second_moment = None;
        if let Some(second_moment) = state.second_moment {
            kernels::apply_adamw::launch(
                client,
                cubes(),
                get_cube_dim(),
                bind_inputs(),
                bind(&rules),
                bind(&get_buffer(into_primitive(second_moment))),
                bind(&next_params),
                bind(&next_velocity),
                bind(next_second_moment.insert(self.allocate_f32(len))),
                bind(&next_loss_scale),
                is_scaled.into(),
                self.bind_bounds_check(),
            );
        } else {
            kernels::apply_update::launch(
                client,
                cubes(),
                get_cube_dim(),
                bind_inputs(),
                bind(&rules),
                bind(&sum_squares),
                bind(&directions),
                bind(&next_params),
                bind(&next_velocity),
                bind(&next_loss_scale),
                is_scaled.into(),
                self.bind_bounds_check(),
                element,
            );
        }
        if let Some(loss_scaler) = loss_scaler {
            loss_scaler.state = self.wrap_tensor(next_loss_scale, [2]);
        }
        let wrap = |buffer| self.wrap_tensor(buffer, [len]);
        ParamState {
            params: wrap(next_params),
            velocity: wrap(next_velocity),
            second_moment: next_second_moment.map(wrap),
        }
    }

    /// `[scale, finite_step_count]`; a scale of 1 if there is no loss scaling.
    pub(super) fn get_loss_scale(&self, loss_scaler: Option<&LossScaler>) -> Handle {
        loss_scaler
            .map_or_else(|| self.unit_loss_scale.clone(), |scaler| get_buffer(into_primitive(scaler.state.clone())))
    }

    fn run_newton_schulz_step(&self, layout: &MatrixLayout, x: &Handle) -> Handle {
        let [a, b, c] = NEWTON_SCHULZ;
        let multiply = |stage, lhs: &Handle, rhs: &Handle, output_len, [product, lhs_factor, identity]: [f32; 3]| {
            let tile = self.select_square_tile(if stage == NewtonSchulzStage::Gram {
                Orientation::Tn
            } else {
                Orientation::Nn
            });
            let Table { buffer, row_count } =
                self.get_table("muon", &(stage, tile, &layout.matrices), || layout.list_tiles(stage, tile));
            let output = self.allocate_stored(output_len);
            select_mma!(batched_gemm, tile)(
                &self.client,
                count_cubes(row_count),
                CubeDim::new_1d(tile.thread_count as u32),
                bind(lhs),
                bind(rhs),
                bind(&buffer),
                bind(&output),
                PolynomialLaunch::new(product, lhs_factor, identity),
                self.bind_bounds_check(),
                tile,
                tile.storage.word(),
            );
            output
        };
        let gram = multiply(NewtonSchulzStage::Gram, x, x, layout.grams_len, [1.0, 0.0, 0.0]);
        let polynomial = multiply(NewtonSchulzStage::Polynomial, &gram, &gram, layout.grams_len, [c, b, a]);
        multiply(NewtonSchulzStage::Apply, x, &polynomial, layout.directions_len, [1.0, 0.0, 0.0])
    }

    pub(in crate::backend) fn axpby<const D: usize>(
        &self,
        alpha: f32,
        x: Tensor<D>,
        beta: f32,
        y: Tensor<D>,
    ) -> Tensor<D> {
        let shape = x.dims();
        let (len, [x, y]) = (shape.iter().product(), [x, y].map(|tensor| get_buffer(into_primitive(tensor))));
        self.wrap_tensor(self.launch_axpby(alpha, &x, beta, &y, len), shape)
    }

    /// A new buffer of `len` values, `alpha * x + beta * y`.
    pub(super) fn launch_axpby(&self, alpha: f32, x: &Handle, beta: f32, y: &Handle, len: usize) -> Handle {
        let output = self.allocate_f32(len);
        let (cubes, bounds) = (count_cubes_for_threads(len), self.bind_bounds_check());
        kernels::axpby::launch(
            &self.client,
            cubes,
            get_cube_dim(),
            bind(x),
            bind(y),
            bind(&output),
            alpha,
            beta,
            bounds,
        );
        output
    }
}
