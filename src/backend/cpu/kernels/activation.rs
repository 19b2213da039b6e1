//! Activation functions and their derivatives.

use super::simd::Simd;
use crate::graph::Activation;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

/// The function's value and derivative at `x`. Inlining drops whichever the caller ignores.
#[inline(always)]
pub fn activate<S: Simd>(s: S, function: Activation, x: S::Vector) -> (S::Vector, S::Vector) {
    let one = s.splat(1.0);
    match function {
        Activation::Relu => (s.max(s.zero(), x), s.select_or_zero(s.greater(x, s.zero()), one)),
        Activation::Silu => {
            let gate = s.reciprocal(s.add(one, exp2(s, s.scale(-LOG2_E, x))));
            let value = s.mul(x, gate);
            (value, s.mul_add(value, s.sub(one, gate), gate))
        }
        Activation::Gelu => {
            // The normal tail by Abramowitz and Stegun's formula 7.1.26, accurate to 1e-7.
            const TAIL: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
            let gaussian = exp2(s, s.scale(-0.5 * LOG2_E, s.mul(x, x)));
            let magnitude = s.max(s.sub(s.zero(), x), x);
            let t = s.reciprocal(s.scale_add(0.327_591_1 * FRAC_1_SQRT_2, magnitude, one));
            let tail = s.mul(s.mul(t, evaluate_polynomial(s, &TAIL, t)), gaussian);
            let gate = s.add(tail, s.select_or_zero(s.greater(x, s.zero()), s.scale_add(-2.0, tail, one)));
            let density = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            (s.mul(x, gate), s.scale_add(density, s.mul(x, gaussian), gate))
        }
    }
}

/// Two to the power `x`, limited to a range that keeps later products from being subnormal.
#[inline(always)]
fn exp2<S: Simd>(s: S, x: S::Vector) -> S::Vector {
    // Adding this rounds to an integer and leaves its biased exponent in the low bits.
    const ROUNDING_OFFSET: f32 = 12_582_912.0 + 127.0;
    const F32_COEFFICIENTS: [f32; 6] = [0.001_327_647, 0.009_675_541, 0.055_507_13, 0.240_221_2, LN_2, 1.0];
    // Accurate to 1e-4, well below the rounding of bf16.
    const BF16_COEFFICIENTS: [f32; 4] = [0.055_171_67, 0.242_611_12, 0.693_261, 0.999_928_1];
    let x = s.min(s.max(x, s.splat(-40.0)), s.splat(40.0));
    let rounded = s.add(x, s.splat(ROUNDING_OFFSET));
    let fraction = s.sub(x, s.sub(rounded, s.splat(ROUNDING_OFFSET)));
    let power = evaluate_polynomial(s, if S::PACK == 1 { &F32_COEFFICIENTS } else { &BF16_COEFFICIENTS }, fraction);
    s.mul(power, s.bits_to_exponent(rounded))
}

/// Horner's rule, highest power first.
#[inline(always)]
fn evaluate_polynomial<S: Simd>(s: S, coefficients: &[f32], x: S::Vector) -> S::Vector {
    let mut sum = s.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = s.mul_add(sum, x, s.splat(coefficient));
    }
    sum
}
