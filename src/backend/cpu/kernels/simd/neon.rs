//! NEON. A vector is a pair of registers, so the microkernel accumulates in 24 of the 32.

use super::{Mask, Simd};
use std::arch::aarch64::*;
use std::mem::transmute;

register!(F32x8(float32x4_t, float32x4_t));

/// Each lane's bit in a [`Mask`].
// SAFETY: both types are eight u32 lanes.
const LANE_BITS: [uint32x4_t; 2] = unsafe { transmute([1u32, 2, 4, 8, 16, 32, 64, 128]) };

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        cfg!(target_feature = "neon").then_some(Self(()))
    }
}

macro_rules! both_halves {
    ($operation:ident($($vector:ident),+)) => {
        F32x8($operation($($vector.0),+), $operation($($vector.1),+))
    };
}

impl Simd for Neon {
    type Vector = F32x8;
    type Stored = F32x8;
    const NR_VECTORS: usize = 2;
    const TRANSPOSED_NR_VECTORS: usize = 3;

    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics! {
        splat(value: f32) -> F32x8 = F32x8(vdupq_n_f32(value), vdupq_n_f32(value));
        add(a: F32x8, b: F32x8) -> F32x8 = both_halves!(vaddq_f32(a, b));
        sub(a: F32x8, b: F32x8) -> F32x8 = both_halves!(vsubq_f32(a, b));
        mul(a: F32x8, b: F32x8) -> F32x8 = both_halves!(vmulq_f32(a, b));
        reciprocal(value: F32x8) -> F32x8 =
            F32x8(vdivq_f32(vdupq_n_f32(1.0), value.0), vdivq_f32(vdupq_n_f32(1.0), value.1));
        max(a: F32x8, b: F32x8) -> F32x8 = both_halves!(vmaxq_f32(a, b));
        min(a: F32x8, b: F32x8) -> F32x8 = both_halves!(vminq_f32(a, b));
        mul_add(a: F32x8, b: F32x8, c: F32x8) -> F32x8 = both_halves!(vfmaq_f32(c, a, b));
        greater(a: F32x8, b: F32x8) -> Mask = {
            let low = vandq_u32(vcgtq_f32(a.0, b.0), LANE_BITS[0]);
            let high = vandq_u32(vcgtq_f32(a.1, b.1), LANE_BITS[1]);
            vaddvq_u32(vorrq_u32(low, high)) as Mask
        };
        select_or_zero(mask: Mask, value: F32x8) -> F32x8 = {
            let half = |bits, value| {
                vbslq_f32(vtstq_u32(vdupq_n_u32(mask.into()), bits), value, vdupq_n_f32(0.0))
            };
            F32x8(half(LANE_BITS[0], value.0), half(LANE_BITS[1], value.1))
        };
        bits_to_exponent(value: F32x8) -> F32x8 = {
            let shift = |half| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(half)));
            both_halves!(shift(value))
        };
        narrow(value: F32x8) -> F32x8 = value;
        widen(value: F32x8) -> F32x8 = value;
    }
}
