//! CPU kernels on slices. Work runs on the current rayon pool, and no result depends on its size.
//!
//! Feature maps are stored as `[image][vector][y][x]`, where an element is one SIMD vector of
//! consecutive channels. A *plane* is the `[y][x]` part for one image and one vector of channels.
#![allow(unsafe_code)]
// Index loops over constant ranges unroll into registers, and closures must carry `inline(always)`.
#![allow(clippy::needless_range_loop)]

mod activation;
mod algorithm;
mod backward;
mod batch_norm;
mod buffer;
mod conv;
mod conv_dispatch;
pub mod elementwise;
mod forward;
mod fusion;
mod global_pool;
mod gradient;
mod im2col;
mod isa;
mod job_plan;
mod matrix;
mod microkernel;
mod newton_schulz;
mod operand;
mod patches;
mod planes;
mod pool;
pub mod profile;
mod resample;
mod schedule;
mod simd;
#[cfg(test)]
mod tests;
mod tiling;
mod weights;
mod winograd;
mod winograd_conv;

pub use algorithm::ConvShape;
pub use forward::{NetworkInputs, Workspace};
pub use fusion::Fusion;
pub use isa::Isa;

use crate::graph::GradientMask;
use isa::with_simd;

impl Isa {
    /// Returns the pooled features, `[batch, channels]`. Batch norm uses `running_statistics`, or
    /// the batch's own statistics if there are none.
    pub fn forward(
        self,
        inputs: &NetworkInputs,
        running_statistics: Option<&[f32]>,
        workspace: &mut Workspace,
    ) -> Vec<f32> {
        with_simd!(self, |s| match running_statistics {
            Some(statistics) => forward::run_inference(s, inputs, statistics, workspace),
            None => forward::run_forward(s, inputs, None, workspace),
        })
    }

    /// Follows a [`forward`](Self::forward) on batch statistics with the same `inputs` and `workspace`.
    /// Writes the required parts of the flat `grad_params`, and returns the images' gradient if it is required.
    pub fn backward(
        self,
        inputs: &NetworkInputs,
        grad_features: &[f32],
        mask: &GradientMask,
        grad_params: &mut [f32],
        workspace: &mut Workspace,
    ) -> Option<Vec<f32>> {
        with_simd!(self, |s| backward::run_backward(s, inputs, grad_features, mask, grad_params, workspace))
    }

    /// Applies `step_count` Newton-Schulz steps to a row-major matrix whose singular values are at most 1.
    pub fn orthogonalise(self, matrix: &[f32], columns: usize, step_count: usize) -> Vec<f32> {
        with_simd!(self, |s| newton_schulz::orthogonalise(s, matrix, columns, step_count))
    }

    /// The scratch memory of one convolution's backward pass on the current pool.
    pub fn estimate_scratch_bytes(self, shape: ConvShape) -> f64 {
        with_simd!(self, |s| conv_dispatch::estimate_scratch_bytes(s, shape))
    }

    /// Measures the GEMM microkernel's FLOP rate on one thread.
    pub fn peak_flops(self) -> f64 {
        with_simd!(self, |s| matrix::measure_peak_flops(s))
    }
}
