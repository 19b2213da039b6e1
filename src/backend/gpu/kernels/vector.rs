//! The vector types in which feature maps are loaded and stored.

use cubecl::prelude::*;
use half::f16;

pub type Four = Const<4>;
pub type Vec4 = Vector<f32, Four>;
/// The unit of memory access: four words of type `W`. A `u32` word holds two f16 values.
pub type Chunk<W> = Vector<W, Four>;

/// Channels are padded to a multiple of the longest chunk.
pub const CHANNEL_ALIGNMENT: usize = 8;

pub fn pad_channels(channels: usize) -> usize {
    channels.next_multiple_of(CHANNEL_ALIGNMENT)
}

/// How feature maps and packed weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    F16,
    /// f16 accessed as pairs in `u32` words, so that a chunk is 16 bytes. Only SPIR-V loads matrices from those.
    PackedF16,
}

impl Storage {
    pub fn element(self) -> ElemType {
        if self == Self::F32 { f32::cube_type() } else { f16::cube_type() }
    }

    pub fn word(self) -> ElemType {
        if self == Self::PackedF16 { u32::cube_type() } else { self.element() }
    }

    pub fn element_bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// [`Vec4`]s in a chunk.
    pub fn part_count(self) -> usize {
        if self == Self::PackedF16 { 2 } else { 1 }
    }

    /// Elements in a chunk.
    pub fn chunk_len(self) -> usize {
        4 * self.part_count()
    }
}

/// Elements `4 * part..4 * part + 4` of a chunk.
#[cube]
pub fn unpack<W: Numeric>(chunk: Chunk<W>, #[comptime] part: usize, #[comptime] storage: Storage) -> Vec4 {
    if comptime![storage == Storage::PackedF16] {
        let mut words = Vector::<u32, Const<2>>::zeroed();
        words.insert(0usize, u32::cast_from(chunk.extract(comptime![2 * part])));
        words.insert(1usize, u32::cast_from(chunk.extract(comptime![2 * part + 1])));
        Vec4::cast_from(Vector::<f16, Four>::reinterpret(words))
    } else {
        Vec4::cast_from(chunk)
    }
}

/// `chunk` with elements `4 * part..4 * part + 4` replaced by the rounded `values`.
#[cube]
pub fn pack<W: Numeric>(
    chunk: Chunk<W>,
    values: Vec4,
    #[comptime] part: usize,
    #[comptime] storage: Storage,
) -> Chunk<W> {
    if comptime![storage == Storage::PackedF16] {
        let words = Vector::<u32, Const<2>>::reinterpret(Vector::<f16, Four>::cast_from(values));
        let mut packed = chunk;
        packed.insert(comptime![2 * part], W::cast_from(words.extract(0usize)));
        packed.insert(comptime![2 * part + 1], W::cast_from(words.extract(1usize)));
        packed
    } else {
        Chunk::<W>::cast_from(values)
    }
}

/// `values[offset..offset + 4]`, with zeros from lane `valid_count` on. Those lanes are not read.
#[cube]
pub fn load_unaligned(values: &[f32], offset: usize, valid_count: usize) -> Vec4 {
    let mut vector = Vec4::zeroed();
    #[unroll]
    for lane in 0..4usize {
        let value = values[select(lane < valid_count, offset + lane, 0usize)];
        vector.insert(lane, select(lane < valid_count, value, 0f32));
    }
    vector
}

/// Stores the first `valid_count` lanes at `values[offset..]`.
#[cube]
pub fn store_unaligned(values: &mut [f32], offset: usize, valid_count: usize, vector: Vec4) {
    #[unroll]
    for lane in 0..4usize {
        if lane < valid_count {
            values[offset + lane] = vector.extract(lane);
        }
    }
}

/// How many of `len` elements lie at or after `start`.
#[cube]
pub fn count_remaining(len: usize, start: usize) -> usize {
    len.max(start) - start
}
