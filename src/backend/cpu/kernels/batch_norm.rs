//! Per-channel affine maps, and the reductions that batch norm needs in each direction.

use super::simd::Simd;
use crate::graph::NORM_EPSILON;
use bytemuck::Zeroable;

/// `(x - mean) * inv_std * scale + bias` for one vector of channels.
#[derive(Clone, Copy)]
pub struct ChannelAffine<S: Simd> {
    pub mean: S::Vector,
    pub inv_std: S::Vector,
    pub scale: S::Vector,
    pub bias: S::Vector,
}

impl<S: Simd> ChannelAffine<S> {
    /// Needs no instruction set, so it can be called outside [`Simd::run`].
    #[inline(always)]
    pub fn identity() -> Self {
        let (zero, mut one) = (S::Vector::zeroed(), [S::Vector::zeroed()]);
        bytemuck::cast_slice_mut(&mut one).fill(1.0f32);
        Self { mean: zero, inv_std: one[0], scale: one[0], bias: zero }
    }

    /// One map for each vector of `bias`.
    pub fn from_bias(s: S, bias: &[f32]) -> Vec<Self> {
        (0..S::count_vectors(bias.len()))
            .map(|vector| Self { bias: s.load(bias, vector), ..Self::identity() })
            .collect()
    }

    /// `statistics` is `[2, channels]`: the means, then the biased variances.
    pub fn from_batch_norm(s: S, statistics: &[f32], scale: Option<&[f32]>, bias: &[f32]) -> Vec<Self> {
        let (mean, variance) = statistics.split_at(bias.len());
        let inv_std: Vec<_> = variance.iter().map(|variance| (variance + NORM_EPSILON).sqrt().recip()).collect();
        let load_vector = |vector| Self {
            mean: s.load(mean, vector),
            inv_std: s.load(&inv_std, vector),
            scale: scale.map_or(Self::identity().scale, |scale| s.load(scale, vector)),
            bias: s.load(bias, vector),
        };
        (0..S::count_vectors(bias.len())).map(load_vector).collect()
    }

    /// Returns `xhat`, the input before `scale` and `bias`.
    #[inline(always)]
    pub fn normalise(self, s: S, input: S::Stored) -> S::Vector {
        s.mul(s.sub(s.widen(input), self.mean), self.inv_std)
    }

    #[inline(always)]
    pub fn scale_and_shift(self, s: S, xhat: S::Vector) -> S::Vector {
        s.mul_add(xhat, self.scale, self.bias)
    }
}

/// Sums over pixels for one vector of channels: of `x` and `x * x` in the forward pass, and of `dy`
/// and `dy * xhat` in the backward pass.
#[derive(Clone, Copy)]
pub struct Sums<S: Simd> {
    pub sum: S::Vector,
    pub sum_products: S::Vector,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    pub fn zero() -> Self {
        Self { sum: S::Vector::zeroed(), sum_products: S::Vector::zeroed() }
    }

    #[inline(always)]
    pub fn add(&mut self, s: S, value: S::Vector, factor: S::Vector) {
        self.sum = s.add(self.sum, value);
        self.sum_products = s.mul_add(value, factor, self.sum_products);
    }

    #[inline(always)]
    pub fn merge(&mut self, s: S, other: Self) {
        self.sum = s.add(self.sum, other.sum);
        self.sum_products = s.add(self.sum_products, other.sum_products);
    }
}

/// [`Sums`] over a whole batch, divided by a count. Each field is `[channels]`.
pub struct ChannelMeans {
    pub mean: Vec<f64>,
    pub mean_products: Vec<f64>,
}

impl ChannelMeans {
    /// Adds `partial_sums`, `[job][vector]`, in job order and divides by `count`.
    pub fn reduce<S: Simd>(partial_sums: &[Sums<S>], channels: usize, count: f64) -> Self {
        let reduce_field = |get_field: fn(&Sums<S>) -> S::Vector| {
            let mut totals = vec![0.0; channels];
            for job in partial_sums.chunks(S::count_vectors(channels)) {
                for (totals, sums) in totals.chunks_mut(S::LANES).zip(job) {
                    let vector = [get_field(sums)];
                    let lanes = bytemuck::cast_slice::<_, f32>(&vector);
                    totals.iter_mut().zip(lanes).for_each(|(total, &lane)| *total += f64::from(lane));
                }
            }
            totals.into_iter().map(|total| total / count).collect()
        };
        Self { mean: reduce_field(|sums| sums.sum), mean_products: reduce_field(|sums| sums.sum_products) }
    }

    /// Writes the means and biased variances of a forward pass to `statistics`, `[2, channels]`.
    pub fn write_statistics(&self, statistics: &mut [f32]) {
        let variances = self.mean.iter().zip(&self.mean_products).map(|(mean, square)| (square - mean * mean).max(0.0));
        let values = self.mean.iter().copied().chain(variances);
        statistics.iter_mut().zip(values).for_each(|(statistic, value)| *statistic = value as f32);
    }

    pub fn to_vectors<S: Simd>(&self, s: S) -> Vec<Sums<S>> {
        let [mean, mean_products] =
            [&self.mean, &self.mean_products].map(|values| Vec::from_iter(values.iter().map(|&value| value as f32)));
        let load_vector = |vector| Sums { sum: s.load(&mean, vector), sum_products: s.load(&mean_products, vector) };
        (0..S::count_vectors(mean.len())).map(load_vector).collect()
    }
}
