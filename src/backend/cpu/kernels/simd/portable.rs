//! Plain Rust for any CPU; the compiler vectorises what it can.

use super::{Mask, Simd};
use std::array::from_fn;

type Lanes = [f32; 8];

#[derive(Clone, Copy, Debug)]
pub struct Portable;

macro_rules! lanewise {
    ($($name:ident: |$a:ident, $b:ident| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Lanes, b: Lanes) -> Lanes {
            from_fn(#[inline(always)] |lane| {
                let ($a, $b) = (a[lane], b[lane]);
                $body
            })
        }
    )*};
}

impl Simd for Portable {
    type Vector = Lanes;
    type Stored = Lanes;
    const NR_VECTORS: usize = 1;

    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    lanewise! {
        add: |a, b| a + b;
        sub: |a, b| a - b;
        mul: |a, b| a * b;
        max: |a, b| if a > b { a } else { b };
        min: |a, b| if a < b { a } else { b };
    }

    #[inline(always)]
    fn reciprocal(self, value: Lanes) -> Lanes {
        from_fn(|lane| value[lane].recip())
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes {
        [value; 8]
    }

    #[inline(always)]
    fn mul_add(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn greater(self, a: Lanes, b: Lanes) -> Mask {
        (0..8).fold(0, |mask, lane| mask | Mask::from(a[lane] > b[lane]) << lane)
    }

    #[inline(always)]
    fn select_or_zero(self, mask: Mask, value: Lanes) -> Lanes {
        from_fn(|lane| if mask >> lane & 1 == 1 { value[lane] } else { 0.0 })
    }

    #[inline(always)]
    fn bits_to_exponent(self, value: Lanes) -> Lanes {
        from_fn(|lane| f32::from_bits(value[lane].to_bits() << 23))
    }

    #[inline(always)]
    fn narrow(self, value: Lanes) -> Lanes {
        value
    }

    #[inline(always)]
    fn widen(self, value: Lanes) -> Lanes {
        value
    }
}
