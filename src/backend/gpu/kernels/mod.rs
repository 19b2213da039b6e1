//! CubeCL shaders.
//!
//! Feature maps are `[y][x][image][channel]` with channels zero-padded to a multiple of 8, stored
//! in f16 or f32. A *row* of a map is one pixel of one image. Arithmetic outside the MMA is f32.
//! Runtime flags are `u32` values, 0 or 1, because each compile-time variant costs start-up time.
//!
//! CubeCL emits no bounds checks, so every index must be in range by construction. Each kernel ends
//! with [`bounds::BoundsCheck::instrument_kernel`], which lets tests verify that.
// Shaders take their buffers and scalars as separate parameters.
#![allow(clippy::too_many_arguments)]
// CubeCL has no iterator adapters, and cannot join a compile-time condition with a run-time one.
#![allow(clippy::needless_range_loop, clippy::if_same_then_else)]

pub mod batch_norm;
pub mod bounds;
pub mod gemm;
pub mod head;
pub mod layout;
pub mod optimizer;
pub mod pointwise;
pub mod pool;
pub mod reduce;
pub mod render;
pub mod vector;

use cubecl::prelude::*;

/// Threads in a cube of every kernel except the GEMMs.
pub const CUBE_SIZE: usize = 256;

/// The cube's index in a two-dimensional launch, which may have spare cubes at its end.
#[cube]
pub fn get_cube_index() -> usize {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize
}

/// A divisor with its reciprocal. GPUs have no integer division instruction.
#[derive(CubeLaunch, CubeType)]
pub struct Divisor {
    pub value: usize,
    reciprocal: f32,
}

impl DivisorLaunch {
    pub fn from_value(value: usize) -> Self {
        Self::new(value, (value as f32).recip())
    }
}

#[cube]
impl Divisor {
    pub fn copy(&self) -> Divisor {
        Divisor { value: self.value, reciprocal: self.reciprocal }
    }

    /// The quotient and the remainder, exact for a `dividend` below 2^22.
    pub fn div_rem(&self, dividend: usize) -> (usize, usize) {
        let quotient = ((dividend as f32 + 0.5) * self.reciprocal) as usize;
        (quotient, dividend - quotient * self.value)
    }
}
