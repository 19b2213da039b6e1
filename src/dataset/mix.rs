//! Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019). As in torchvision, a batch has one draw, and each
//! image's partner is the one before it.

use crate::config::AugmentConfig;
use crate::random::{Random, RandomStream};
use std::ops::Range;

/// Inside a rectangle, each pixel becomes `pixel + partner_weight * (partner's pixel - pixel)`.
#[derive(Clone, Debug, PartialEq)]
pub struct BatchMix {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub partner_weight: f32,
}

impl BatchMix {
    /// A function of the seed and the step alone, for images of `size` pixels a side. With both kinds enabled, each
    /// gets half of the batches.
    pub fn sample(config: &AugmentConfig, size: usize, seed: u64, step_index: usize) -> Option<Self> {
        if !config.mixes_images() {
            return None;
        }
        let mut random = Random::new(RandomStream::Mix, &[seed, step_index as u64]);
        if config.cutmix == 0.0 || config.mixup > 0.0 && random.sample_bool() {
            let partner_weight = sample_symmetric_beta(&mut random, config.mixup) as f32;
            return Some(Self { rows: 0..size, columns: 0..size, partner_weight });
        }
        let half_side = (sample_symmetric_beta(&mut random, config.cutmix).sqrt() * size as f64 / 2.0) as usize;
        let [rows, columns] = [(); 2].map(|()| {
            let centre = random.sample_index(size);
            centre.saturating_sub(half_side)..size.min(centre + half_side)
        });
        Some(Self { rows, columns, partner_weight: 1.0 })
    }

    /// The partner's fraction of a mixed image of `size` pixels a side, which is also its label's weight.
    pub fn compute_partner_fraction(&self, size: usize) -> f32 {
        self.partner_weight * (self.rows.len() * self.columns.len()) as f32 / (size * size) as f32
    }

    pub fn get_partner_index(index: usize, batch_size: usize) -> usize {
        (index + batch_size - 1) % batch_size
    }
}

/// Draws from Beta(`alpha`, `alpha`) by Jöhnk's rejection method, on logarithms so that a small `alpha` cannot underflow.
fn sample_symmetric_beta(random: &mut Random, alpha: f64) -> f64 {
    loop {
        let [x, y] = [(); 2].map(|()| random.sample_unit().ln());
        if (x / alpha).exp() + (y / alpha).exp() <= 1.0 {
            return (1.0 + ((y - x) / alpha).exp()).recip();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    const DRAW_COUNT: usize = 4000;

    fn sample_mixes(mixup: f64, cutmix: f64) -> Vec<BatchMix> {
        let config = AugmentConfig { mixup, cutmix, ..Config::default().augment };
        (0..DRAW_COUNT).filter_map(|step| BatchMix::sample(&config, 32, 0, step)).collect()
    }

    #[test]
    fn mixup_weights_have_the_moments_of_the_beta_distribution() {
        for alpha in [0.001, 0.2, 1.0, 4.0] {
            let offsets: Vec<_> =
                sample_mixes(alpha, 0.0).iter().map(|mix| f64::from(mix.compute_partner_fraction(32)) - 0.5).collect();
            let [mean, variance] =
                [1, 2].map(|power| offsets.iter().map(|offset| offset.powi(power)).sum::<f64>() / DRAW_COUNT as f64);
            // Four standard errors: an offset's deviation is at most 0.5, and its square's at most 0.125.
            let expected_variance = 0.25 / (2.0 * alpha + 1.0);
            assert!(mean.abs() < 0.032 && (variance - expected_variance).abs() < 0.008, "{alpha}: {mean}, {variance}");
        }
    }

    #[test]
    fn each_enabled_kind_gets_its_share_of_the_batches() {
        let count_cutmix = |mixes: Vec<BatchMix>| mixes.iter().filter(|mix| mix.partner_weight == 1.0).count();
        assert!(sample_mixes(0.0, 0.0).is_empty());
        assert_eq!(count_cutmix(sample_mixes(0.0, 1.0)), DRAW_COUNT);
        // Four standard deviations around half.
        assert!((1873..=2127).contains(&count_cutmix(sample_mixes(1.0, 1.0))));
    }
}
