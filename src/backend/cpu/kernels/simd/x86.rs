//! AVX2, AVX-512, and AVX-512 with bf16 operands.

use super::{Mask, Simd};
use std::arch::x86_64::*;
use std::mem::transmute;

register!(F32x8(__m256));
register!(F32x16(__m512));
register!(Bf16x16(__m256i));

macro_rules! instruction_set {
    ($name:ident: $($feature:tt),+) => {
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }

            #[inline(always)]
            fn enabled<R>(self, work: impl FnOnce() -> R) -> R {
                #[inline(never)]
                $(#[target_feature(enable = $feature)])+
                fn call<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: only `detect` makes `self`, after it has found these features.
                unsafe { call(work) }
            }
        }
    };
}

instruction_set!(Avx2: "avx2", "fma");
instruction_set!(Avx512: "avx512f", "avx512vl", "avx512bw", "avx512dq");
instruction_set!(Avx512Bf16: "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512bf16");

macro_rules! common_methods {
    () => {
        #[inline(always)]
        fn run<R>(self, work: impl FnOnce() -> R) -> R {
            self.enabled(work)
        }

        intrinsics! {
            prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
            // The intrinsic needs an unstable target feature. A CPU with AVX2 that lacks the instruction ignores it.
            prefetch_for_write(address: *const u8) -> () =
                std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        }
    };
}

impl Simd for Avx2 {
    type Vector = F32x8;
    type Stored = F32x8;
    const NR_VECTORS: usize = 2;
    const TRANSPOSED_NR_VECTORS: usize = 3;

    common_methods!();
    intrinsics! {
        splat(value: f32) -> F32x8 = F32x8(_mm256_set1_ps(value));
        add(a: F32x8, b: F32x8) -> F32x8 = F32x8(_mm256_add_ps(a.0, b.0));
        sub(a: F32x8, b: F32x8) -> F32x8 = F32x8(_mm256_sub_ps(a.0, b.0));
        mul(a: F32x8, b: F32x8) -> F32x8 = F32x8(_mm256_mul_ps(a.0, b.0));
        reciprocal(value: F32x8) -> F32x8 = F32x8(_mm256_div_ps(_mm256_set1_ps(1.0), value.0));
        max(a: F32x8, b: F32x8) -> F32x8 = F32x8(_mm256_max_ps(a.0, b.0));
        min(a: F32x8, b: F32x8) -> F32x8 = F32x8(_mm256_min_ps(a.0, b.0));
        mul_add(a: F32x8, b: F32x8, c: F32x8) -> F32x8 = F32x8(_mm256_fmadd_ps(a.0, b.0, c.0));
        greater(a: F32x8, b: F32x8) -> Mask =
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(a.0, b.0)) as Mask;
        select_or_zero(mask: Mask, value: F32x8) -> F32x8 = {
            let to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
            let signs = _mm256_sllv_epi32(_mm256_set1_epi32(mask.into()), to_sign);
            F32x8(_mm256_blendv_ps(_mm256_setzero_ps(), value.0, _mm256_castsi256_ps(signs)))
        };
        bits_to_exponent(value: F32x8) -> F32x8 =
            F32x8(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(value.0))));
        narrow(value: F32x8) -> F32x8 = value;
        widen(value: F32x8) -> F32x8 = value;
    }
}

macro_rules! avx512_arithmetic {
    () => {
        type Vector = F32x16;
        const NR_VECTORS: usize = 4;

        common_methods!();
        intrinsics! {
            splat(value: f32) -> F32x16 = F32x16(_mm512_set1_ps(value));
            add(a: F32x16, b: F32x16) -> F32x16 = F32x16(_mm512_add_ps(a.0, b.0));
            sub(a: F32x16, b: F32x16) -> F32x16 = F32x16(_mm512_sub_ps(a.0, b.0));
            mul(a: F32x16, b: F32x16) -> F32x16 = F32x16(_mm512_mul_ps(a.0, b.0));
            max(a: F32x16, b: F32x16) -> F32x16 = F32x16(_mm512_max_ps(a.0, b.0));
            min(a: F32x16, b: F32x16) -> F32x16 = F32x16(_mm512_min_ps(a.0, b.0));
            mul_add(a: F32x16, b: F32x16, c: F32x16) -> F32x16 =
                F32x16(_mm512_fmadd_ps(a.0, b.0, c.0));
            greater(a: F32x16, b: F32x16) -> Mask = _mm512_cmp_ps_mask::<_CMP_GT_OQ>(a.0, b.0);
            select_or_zero(mask: Mask, value: F32x16) -> F32x16 = F32x16(_mm512_maskz_mov_ps(mask, value.0));
            bits_to_exponent(value: F32x16) -> F32x16 =
                F32x16(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(value.0))));
        }
    };
}

impl Simd for Avx512 {
    type Stored = F32x16;

    avx512_arithmetic!();
    intrinsics! {
        reciprocal(value: F32x16) -> F32x16 = F32x16(_mm512_div_ps(_mm512_set1_ps(1.0), value.0));
        narrow(value: F32x16) -> F32x16 = value;
        widen(value: F32x16) -> F32x16 = value;
    }
}

impl Simd for Avx512Bf16 {
    type Stored = Bf16x16;

    avx512_arithmetic!();
    intrinsics! {
        reciprocal(value: F32x16) -> F32x16 = F32x16(_mm512_rcp14_ps(value.0));
        narrow(value: F32x16) -> Bf16x16 =
            transmute::<__m256bh, Bf16x16>(_mm512_cvtneps_pbh(value.0));
        widen(value: Bf16x16) -> F32x16 =
            F32x16(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(value.0))));
        interleave(first: Bf16x16, second: Bf16x16) -> F32x16 = {
            let high = _mm512_castps_si512(Self(()).widen(second).0);
            F32x16(_mm512_castsi512_ps(_mm512_or_si512(_mm512_cvtepu16_epi32(first.0), high)))
        };
        dot(sum: F32x16, a: F32x16, b: F32x16) -> F32x16 = {
            let (a, b) = (transmute::<F32x16, __m512bh>(a), transmute::<F32x16, __m512bh>(b));
            F32x16(_mm512_dpbf16_ps(sum.0, a, b))
        };
    }
}
