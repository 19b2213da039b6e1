//! The vector layer. Every kernel is written once, generic over [`Simd`].

/// Defines `Simd` methods whose bodies are intrinsics of the implementing instruction set.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! intrinsics {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: `self` exists only where detection found the instruction set, and no body
            // dereferences a pointer.
            unsafe { $body }
        }
    )*};
}

/// Wraps a register type so that buffers can hold it.
#[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
macro_rules! register {
    ($name:ident($($inner:ty),+)) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name($($inner),+);
        // SAFETY: vector registers of one size have no padding, and zero bits are a valid value.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: every other bit pattern is valid too.
        unsafe impl bytemuck::Pod for $name {}
    };
}

#[cfg(test)]
pub mod emulated_bf16;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use bytemuck::{Pod, Zeroable};

/// One bit for each lane, lowest lane first.
pub type Mask = u16;

/// An instruction set. A value of the type proves that this CPU has it.
///
/// Closures that hold vector code must be marked `#[inline(always)]`: one that stays a function of
/// its own is compiled without the instruction set, which is correct but many times slower.
pub trait Simd: Copy + Send + Sync + 'static {
    /// `LANES` f32 values.
    type Vector: Pod + Send + Sync;
    /// `LANES` values at the precision of activations and matrix operands: f32 or bf16.
    type Stored: Pod + Send + Sync;

    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();
    /// Stored values in a 32-bit word, which is what one step of the microkernel consumes.
    const PACK: usize = size_of::<Self::Vector>() / size_of::<Self::Stored>();
    /// Width of the GEMM microkernel in vectors, from 1 to 4. `MR` rows of it must fit the registers.
    const NR_VECTORS: usize;
    /// The same for `TRANSPOSED_MR` rows.
    const TRANSPOSED_NR_VECTORS: usize = Self::NR_VECTORS;

    /// Runs `work` with the instruction set enabled.
    fn run<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// At least as exact as the stored precision.
    fn reciprocal(self, value: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The larger value; a NaN in `b` is kept.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn greater(self, a: Self::Vector, b: Self::Vector) -> Mask;
    /// `value` in the lanes of `mask`, zero in the others.
    fn select_or_zero(self, mask: Mask, value: Self::Vector) -> Self::Vector;
    /// Shifts each lane's low bits into its exponent field.
    fn bits_to_exponent(self, value: Self::Vector) -> Self::Vector;

    fn narrow(self, value: Self::Vector) -> Self::Stored;
    fn widen(self, value: Self::Stored) -> Self::Vector;

    /// Interleaves `PACK` rows into one word for each lane. `second` is ignored when `PACK` is 1.
    #[inline(always)]
    fn interleave(self, first: Self::Stored, _second: Self::Stored) -> Self::Vector {
        self.widen(first)
    }

    /// Adds each lane's dot product of two words to `sum`.
    #[inline(always)]
    fn dot(self, sum: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, sum)
    }

    /// Hints that `address`, which need not be valid, will soon be read.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Hints that it will soon be written, so that other cores give up their copies of its cache line.
    #[inline(always)]
    fn prefetch_for_write(self, _address: *const u8) {}

    /// Prefetches the address one page after `value`, for passes that stream through main memory.
    #[inline(always)]
    fn prefetch_next_page<T>(self, value: &T) {
        self.prefetch(std::ptr::from_ref(value).cast::<u8>().wrapping_add(4096));
    }

    #[inline(always)]
    fn zero(self) -> Self::Vector {
        self.splat(0.0)
    }

    #[inline(always)]
    fn scale(self, factor: f32, value: Self::Vector) -> Self::Vector {
        self.mul(self.splat(factor), value)
    }

    /// `factor * value + sum`.
    #[inline(always)]
    fn scale_add(self, factor: f32, value: Self::Vector, sum: Self::Vector) -> Self::Vector {
        self.mul_add(self.splat(factor), value, sum)
    }

    /// Vector number `index` of `values`, filled with zeros past their end.
    #[inline(always)]
    fn load(self, values: &[f32], index: usize) -> Self::Vector {
        let rest = &values[index * Self::LANES..];
        if let Some(full) = rest.get(..Self::LANES) {
            return bytemuck::pod_read_unaligned(bytemuck::cast_slice(full));
        }
        let mut vector = [Self::Vector::zeroed()];
        bytemuck::cast_slice_mut(&mut vector)[..rest.len()].copy_from_slice(rest);
        vector[0]
    }

    /// Writes vector number `index` of `values`, dropping the lanes past their end.
    #[inline(always)]
    fn store(self, values: &mut [f32], index: usize, vector: Self::Vector) {
        let rest = &mut values[index * Self::LANES..];
        if let Some(full) = rest.get_mut(..Self::LANES) {
            full.copy_from_slice(bytemuck::cast_slice(&[vector]));
        } else {
            rest.copy_from_slice(&bytemuck::cast_slice(&[vector])[..rest.len()]);
        }
    }

    /// How many vectors hold `channels` values.
    #[inline(always)]
    fn count_vectors(channels: usize) -> usize {
        channels.div_ceil(Self::LANES)
    }
}
