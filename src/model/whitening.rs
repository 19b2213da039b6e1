//! Fits the stem: its filters point along the principal axes of 2x2 patches, scaled to unit variance.

use crate::dataset::{Images, Normalisation};
use crate::models::{STEM_CHANNELS, STEM_PATCH_LEN as N};
use crate::random::{Random, RandomStream};
use rayon::prelude::*;

/// As in 5,000 images of 32x32.
const SAMPLE_PIXELS: usize = 5000 * 32 * 32;
const EPSILON: f64 = 5e-4;
/// Whitening would leave a direction of lower variance with under 1% of unit variance.
const MIN_VARIANCE: f64 = EPSILON / 100.0;

type Matrix = [[f64; N]; N];

/// The stem's filter, `[3, 2, 2, STEM_CHANNELS]`, from a sample spread evenly over `indices`.
pub fn fit_whitening_weight(images: &Images, indices: &[usize], normalisation: &Normalisation) -> Vec<f32> {
    let size = images.size;
    let sample = indices.par_iter().step_by((indices.len() * size * size).div_ceil(SAMPLE_PIXELS));
    let moments: Vec<_> = sample.map(|&image| compute_patch_moments(images.get(image), size, normalisation)).collect();
    let patch_count = (moments.len() * (size - 1) * (size - 1)) as f64;
    let mean = |i: usize, j: usize| moments.iter().map(|moment| f64::from(moment[i][j])).sum::<f64>() / patch_count;
    let (variances, axes) = compute_eigendecomposition(std::array::from_fn(|i| std::array::from_fn(|j| mean(i, j))));
    let mut filters: Matrix = std::array::from_fn(|direction| {
        std::array::from_fn(|row| axes[row][direction] / (variances[direction].max(0.0) + EPSILON).sqrt())
    });
    replace_degenerate_filters(&mut filters, &variances);
    let get_weight = |index: usize| {
        let (row, channel) = (index / STEM_CHANNELS, index % STEM_CHANNELS);
        let sign = if channel < N { 1.0 } else { -1.0 };
        (sign * filters[channel % N][row]) as f32
    };
    (0..N * STEM_CHANNELS).map(get_weight).collect()
}

/// Replaces the filter of each direction without variance, such as colour in grey images, by a random
/// unit combination of the others. Its output would be constant, and each batch norm that it reaches
/// would multiply its gradient by `1 / sqrt(NORM_EPSILON)`.
fn replace_degenerate_filters(filters: &mut Matrix, variances: &[f64; N]) {
    let (kept, degenerate): (Vec<_>, Vec<_>) = (0..N).partition(|&direction| variances[direction] >= MIN_VARIANCE);
    for direction in degenerate.into_iter().filter(|_| !kept.is_empty()) {
        let mut random = Random::new(RandomStream::Whitening, &[direction as u64]);
        let coefficients: Vec<_> = kept.iter().map(|_| f64::from(random.sample_symmetric(1.0))).collect();
        let norm = coefficients.iter().map(|coefficient| coefficient * coefficient).sum::<f64>().sqrt();
        filters[direction] = std::array::from_fn(|row| {
            kept.iter().zip(&coefficients).map(|(&other, coefficient)| coefficient / norm * filters[other][row]).sum()
        });
    }
}

fn compute_patch_moments(pixels: &[u8], size: usize, normalisation: &Normalisation) -> [[f32; N]; N] {
    let affine = [0, 1, 2].map(|colour| normalisation.compute_affine(colour));
    let mut moments = [[0.0; N]; N];
    for y in 0..size - 1 {
        for x in 0..size - 1 {
            let patch: [f32; N] = std::array::from_fn(|index| {
                let (factor, offset) = affine[index / 4];
                f32::from(pixels[(index / 4 * size + y + index / 2 % 2) * size + x + index % 2]) * factor + offset
            });
            for (row, a) in moments.iter_mut().zip(patch) {
                row.iter_mut().zip(patch).for_each(|(moment, b)| *moment += a * b);
            }
        }
    }
    moments
}

/// A symmetric matrix's eigenvalues, and its eigenvectors as columns, by Jacobi's rotations.
fn compute_eigendecomposition(mut matrix: Matrix) -> ([f64; N], Matrix) {
    // Convergence is quadratic; this size needs about seven.
    const SWEEPS: usize = 20;
    let mut vectors: Matrix = std::array::from_fn(|i| std::array::from_fn(|j| f64::from(i == j)));
    for (p, q) in (0..SWEEPS).flat_map(|_| (0..N).flat_map(|q| (0..q).map(move |p| (p, q)))) {
        let gap = matrix[q][q] - matrix[p][p];
        if matrix[p][q] == 0.0 {
            continue;
        }
        // Square roots are exact on every platform, as sines are not.
        let ratio = gap / (2.0 * matrix[p][q]);
        let tangent = ratio.signum() / (ratio.abs() + (ratio * ratio + 1.0).sqrt());
        let cosine = (tangent * tangent + 1.0).sqrt().recip();
        let rotate = |a: f64, b: f64| (cosine * (a - tangent * b), cosine * (tangent * a + b));
        for row in matrix.iter_mut().chain(&mut vectors) {
            (row[p], row[q]) = rotate(row[p], row[q]);
        }
        let (upper, lower) = matrix.split_at_mut(q);
        upper[p].iter_mut().zip(&mut lower[0]).for_each(|(a, b)| (*a, *b) = rotate(*a, *b));
    }
    (std::array::from_fn(|i| matrix[i][i]), vectors)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second moments of the first `N` channels of the stem that is fitted to these images.
    fn compute_output_covariances(images: &Images, indices: &[usize]) -> [[f32; N]; N] {
        let normalisation = Normalisation::fit(images, indices);
        let filter = fit_whitening_weight(images, indices, &normalisation);
        let moments: Vec<_> = indices
            .iter()
            .map(|&image| compute_patch_moments(images.get(image), images.size, &normalisation))
            .collect();
        let compute_covariance = |a: usize, b: usize| {
            let compute_term = |i: usize, j: usize| {
                filter[i * STEM_CHANNELS + a]
                    * filter[j * STEM_CHANNELS + b]
                    * moments.iter().map(|m| m[i][j]).sum::<f32>()
            };
            let patch_count = indices.len() * (images.size - 1).pow(2);
            (0..N * N).map(|index| compute_term(index / N, index % N)).sum::<f32>() / patch_count as f32
        };
        std::array::from_fn(|a| std::array::from_fn(|b| compute_covariance(a, b)))
    }

    #[test]
    fn the_stems_outputs_are_uncorrelated_with_unit_variance() {
        let options = crate::dataset::LoadOptions::new(crate::dataset::Preprocessing::new(16));
        let dataset = crate::dataset::Source::Shapes.load(&options, &crate::monitor::NullMonitor).unwrap();
        let covariances = compute_output_covariances(&dataset.images, &Vec::from_iter(0..200));
        for (a, b) in (0..N).flat_map(|a| (0..N).map(move |b| (a, b))) {
            assert!((covariances[a][b] - f32::from(a == b)).abs() < 0.05, "{a}, {b}: {}", covariances[a][b]);
        }
    }

    #[test]
    fn grey_images_leave_no_stem_channel_constant() {
        let mut rng = fastrand::Rng::with_seed(0);
        let pixels = (0..50).flat_map(|_| Vec::from_iter((0..8 * 8).map(|_| rng.u8(..))).repeat(3)).collect();
        let (images, indices) = (Images { size: 8, pixels }, Vec::from_iter(0..50));
        let covariances = compute_output_covariances(&images, &indices);
        for (channel, row) in covariances.iter().enumerate() {
            assert!((row[channel] - 1.0).abs() < 0.01, "{channel}: {row:?}");
        }
    }
}
