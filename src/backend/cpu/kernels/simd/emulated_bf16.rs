//! The vector width, microkernel shape and rounding of AVX-512 bf16 in plain Rust, so that tests
//! cover those code paths on any CPU.

use super::{Mask, Simd};
use std::array::from_fn;

type Lanes = [f32; 16];

#[derive(Clone, Copy, Debug)]
pub struct EmulatedBf16;

/// No method is inlined, which keeps the tests' compilation short.
macro_rules! define_methods {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty = $body:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: $type),*) -> $output {
            $body
        }
    )*};
}

/// The two bf16 values in a word, lower half first.
fn split_word(word: f32) -> [f32; 2] {
    [word.to_bits() << 16, word.to_bits() & 0xffff_0000].map(f32::from_bits)
}

fn round_to_nearest_even(value: f32) -> u16 {
    (value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1)) >> 16) as u16
}

impl Simd for EmulatedBf16 {
    type Vector = Lanes;
    type Stored = [u16; 16];
    const NR_VECTORS: usize = 4;

    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    define_methods! {
        splat(value: f32) -> Lanes = [value; 16];
        add(a: Lanes, b: Lanes) -> Lanes = from_fn(|i| a[i] + b[i]);
        sub(a: Lanes, b: Lanes) -> Lanes = from_fn(|i| a[i] - b[i]);
        mul(a: Lanes, b: Lanes) -> Lanes = from_fn(|i| a[i] * b[i]);
        reciprocal(value: Lanes) -> Lanes = value.map(f32::recip);
        mul_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes = from_fn(|i| a[i] * b[i] + c[i]);
        max(a: Lanes, b: Lanes) -> Lanes = from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] });
        min(a: Lanes, b: Lanes) -> Lanes = from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] });
        greater(a: Lanes, b: Lanes) -> Mask = (0..16).map(|i| Mask::from(a[i] > b[i]) << i).sum();
        select_or_zero(mask: Mask, value: Lanes) -> Lanes = from_fn(|i| if mask >> i & 1 == 1 { value[i] } else { 0.0 });
        bits_to_exponent(value: Lanes) -> Lanes = value.map(|lane| f32::from_bits(lane.to_bits() << 23));
        narrow(value: Lanes) -> [u16; 16] = value.map(round_to_nearest_even);
        widen(value: [u16; 16]) -> Lanes = value.map(|lane| f32::from_bits(u32::from(lane) << 16));
        interleave(first: [u16; 16], second: [u16; 16]) -> Lanes =
            from_fn(|i| f32::from_bits(u32::from(second[i]) << 16 | u32::from(first[i])));
        dot(sum: Lanes, a: Lanes, b: Lanes) -> Lanes = from_fn(|i| {
            let (a, b) = (split_word(a[i]), split_word(b[i]));
            sum[i] + a[1] * b[1] + a[0] * b[0]
        });
    }
}
