//! Choosing the instruction set at run time.

#[cfg(target_arch = "aarch64")]
use super::simd::neon::Neon;
use super::simd::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::simd::x86::{Avx2, Avx512, Avx512Bf16};

/// An instruction set that this CPU supports.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512Bf16),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
    #[cfg(test)]
    EmulatedBf16(super::simd::emulated_bf16::EmulatedBf16),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`](super::simd::Simd) token of `$isa`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => $body,
            Isa::Portable($simd) => $body,
            #[cfg(test)]
            Isa::EmulatedBf16($simd) => $body,
        }
    };
}
pub(super) use with_simd;

impl Isa {
    /// Every instruction set that this CPU supports, fastest first.
    pub fn supported() -> Vec<Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            Avx512Bf16::detect().map(Self::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Self::Neon),
            Some(Self::Portable(Portable)),
            #[cfg(test)]
            Some(Self::EmulatedBf16(super::simd::emulated_bf16::EmulatedBf16)),
        ];
        detected.into_iter().flatten().collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(_) => "avx512-bf16",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
            #[cfg(test)]
            Self::EmulatedBf16(_) => "emulated-bf16",
        }
    }

    /// Bytes in a stored activation: 2 for bf16, 4 for f32.
    pub fn value_bytes(self) -> usize {
        fn get_value_bytes<S: super::simd::Simd>(_: S) -> usize {
            size_of::<f32>() / S::PACK
        }
        with_simd!(self, |s| get_value_bytes(s))
    }
}
