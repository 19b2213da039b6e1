//! Keyed random number streams. Stored runs depend on every generated value, so the
//! generator (SplitMix64) is implemented here, where no dependency update can change it.

/// Separates the streams of different uses. The discriminants are part of the stored formats.
#[derive(Clone, Copy)]
pub enum RandomStream {
    Weights = 1,
    Order = 2,
    Augment = 3,
    Mirror = 4,
    Split = 5,
    Shapes = 6,
    Probe = 7,
    Whitening = 8,
    Pass = 9,
    Mix = 20,
}

pub struct Random(u64);

impl Random {
    pub fn new(stream: RandomStream, key: &[u64]) -> Self {
        key.iter().fold(Self(stream as u64), |mut random, part| Self(random.next_u64() ^ part))
    }

    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn sample_index(&mut self, limit: usize) -> usize {
        ((u128::from(self.next_u64()) * limit as u128) >> 64) as usize
    }

    pub fn sample_bool(&mut self) -> bool {
        self.sample_index(2) == 1
    }

    /// Uniform above 0 and at most 1.
    pub fn sample_unit(&mut self) -> f64 {
        ((self.next_u64() >> 11) + 1) as f64 / (1u64 << 53) as f64
    }

    /// Uniform between `-limit` and `limit`.
    pub fn sample_symmetric(&mut self, limit: f32) -> f32 {
        ((self.next_u64() >> 40) as f32 / (1 << 23) as f32 - 1.0) * limit
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.sample_index(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_is_splitmix64() {
        let mut random = Random(0);
        assert_eq!([random.next_u64(), random.next_u64()], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }
}
