//! A small summary of an image that survives resizing and re-encoding, and does not depend on `data.size`.

use super::resize::resize;
use image::RgbImage;

const SIZE: usize = 16;
const AREA: usize = SIZE * SIZE;
/// Chroma is averaged over square blocks of this side, because JPEG stores it coarsely.
const CHROMA_BLOCK_SIZE: usize = 4;
const CHROMA_SIZE: usize = SIZE / CHROMA_BLOCK_SIZE;
pub const FEATURE_COUNT: usize = AREA / 4;

/// RMS luma error, in 8-bit levels, that JPEG at quality 75 leaves in the signature of a small image.
const JPEG_NOISE: f32 = 1.5;
/// Above this source side the noise averages out, down to `ROUNDING_NOISE`.
const JPEG_NOISE_SIZE: f32 = 128.0;
const ROUNDING_NOISE: f32 = 0.5;
/// Further RMS error allowed, as a fraction of the image's standard deviation.
const REENCODING_ERROR: f32 = 0.04;
const RESIZING_ERROR: f32 = 0.08;
/// Upper bound of the tolerance, as such a fraction, which keeps faint images distinct.
const MAX_RELATIVE_ERROR: f32 = 0.3;
/// Upper bound of one pixel's error, in tolerances: a local difference is content, not noise.
const MAX_PEAK_ERROR: f32 = 4.5;
/// Upper bound of the RMS chroma error, in 8-bit levels.
const MAX_CHROMA_ERROR: f32 = 6.0;
/// Upper bound of the Laplacian's coefficient that models a difference in sharpness.
const MAX_BLUR: f32 = 0.25;

/// Its bytes are stored in a run directory, so the layout is part of the stored format.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Signature {
    luma: [u8; AREA],
    /// Red minus luma, and blue minus luma.
    chroma: [[f32; 2]; CHROMA_SIZE * CHROMA_SIZE],
    luma_std: f32,
    source_dimensions: [u32; 2],
    source_byte_count: u32,
}

impl Signature {
    /// Of the source image, in pixels.
    pub fn get_shorter_side(&self) -> u32 {
        self.source_dimensions[0].min(self.source_dimensions[1])
    }

    /// `orient` turns the downscaled image upright. `source_byte_count` is the size of the encoded image.
    pub fn new(image: &RgbImage, source_byte_count: usize, orient: impl Fn(RgbImage) -> RgbImage) -> Self {
        let (mut luma, mut chroma) = ([0; AREA], [[0.0; 2]; CHROMA_SIZE * CHROMA_SIZE]);
        for (index, pixel) in orient(resize(image, [SIZE as u32; 2])).pixels().enumerate() {
            let [red, green, blue] = pixel.0.map(f32::from);
            let value = 0.299 * red + 0.587 * green + 0.114 * blue;
            luma[index] = (value + 0.5) as u8;
            let block = &mut chroma[index / SIZE / CHROMA_BLOCK_SIZE * CHROMA_SIZE + index % SIZE / CHROMA_BLOCK_SIZE];
            block[0] += (red - value) / CHROMA_BLOCK_SIZE.pow(2) as f32;
            block[1] += (blue - value) / CHROMA_BLOCK_SIZE.pow(2) as f32;
        }
        let luma_std = compute_rms(&subtract_mean(luma.map(f32::from)));
        let source_byte_count = source_byte_count.try_into().unwrap_or(u32::MAX);
        Self { luma, chroma, luma_std, source_dimensions: image.dimensions().into(), source_byte_count }
    }

    /// Among copies of one image, the original is likely to have the largest value.
    pub fn source_size(&self) -> (u64, u32) {
        (self.source_dimensions.map(u64::from).iter().product(), self.source_byte_count)
    }

    /// Luma at half the resolution, with zero mean and unit RMS.
    pub fn compute_features(&self, is_mirrored: bool) -> [f32; FEATURE_COUNT] {
        let mut features = [0.0; FEATURE_COUNT];
        for (index, &value) in self.luma.iter().enumerate() {
            let column = if is_mirrored { SIZE - 1 - index % SIZE } else { index % SIZE };
            features[index / SIZE / 2 * (SIZE / 2) + column / 2] += f32::from(value);
        }
        let features = subtract_mean(features);
        let rms = compute_rms(&features).max(f32::EPSILON);
        features.map(|value| value / rms)
    }

    /// The luma error as a fraction of what resizing and re-encoding can cause; `None` if they cannot explain it.
    pub fn measure_copy_error(&self, other: &Self) -> Option<f32> {
        let is_resized = self.source_dimensions != other.source_dimensions;
        let min_size = self.source_dimensions.into_iter().chain(other.source_dimensions).fold(u32::MAX, u32::min);
        let noise = (JPEG_NOISE * JPEG_NOISE_SIZE / min_size as f32).clamp(ROUNDING_NOISE, JPEG_NOISE);
        let luma_std = self.luma_std.min(other.luma_std);
        let relative_error = if is_resized { RESIZING_ERROR } else { REENCODING_ERROR };
        let tolerance = (noise + relative_error * luma_std).min(MAX_RELATIVE_ERROR * luma_std).max(f32::EPSILON);

        let mut error: [f32; AREA] = std::array::from_fn(|i| f32::from(self.luma[i]) - f32::from(other.luma[i]));
        if is_resized {
            // To first order, blur adds a multiple of the Laplacian. Remove the least-squares multiple.
            let laplacian = self.compute_laplacian();
            let blur = (dot(&error, &laplacian) / dot(&laplacian, &laplacian).max(1.0)).clamp(-MAX_BLUR, MAX_BLUR);
            error.iter_mut().zip(laplacian).for_each(|(error, curvature)| *error -= blur * curvature);
        }
        let rms = compute_rms(&error);
        if rms > tolerance || error.iter().any(|error| error.abs() > MAX_PEAK_ERROR * tolerance) {
            return None;
        }
        let chroma_pairs = self.chroma.as_flattened().iter().zip(other.chroma.as_flattened());
        let chroma_error: Vec<_> = chroma_pairs.map(|(a, b)| a - b).collect();
        (compute_rms(&chroma_error) <= MAX_CHROMA_ERROR).then_some(rms / tolerance)
    }

    fn compute_laplacian(&self) -> [f32; AREA] {
        let get_luma =
            |row: usize, column: usize| f32::from(self.luma[row.min(SIZE - 1) * SIZE + column.min(SIZE - 1)]);
        std::array::from_fn(|index| {
            let (row, column) = (index / SIZE, index % SIZE);
            let vertical = get_luma(row.saturating_sub(1), column) + get_luma(row + 1, column);
            let horizontal = get_luma(row, column.saturating_sub(1)) + get_luma(row, column + 1);
            vertical + horizontal - 4.0 * get_luma(row, column)
        })
    }
}

/// The length of `a` and `b` must be a multiple of 8; eight partial sums let the compiler vectorise.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    // In the order of a vector reduction.
    let halves: [f32; 4] = std::array::from_fn(|lane| sums[lane] + sums[lane + 4]);
    (halves[0] + halves[2]) + (halves[1] + halves[3])
}

fn compute_rms(values: &[f32]) -> f32 {
    (dot(values, values) / values.len() as f32).sqrt()
}

fn subtract_mean<const N: usize>(values: [f32; N]) -> [f32; N] {
    let mean = values.iter().sum::<f32>() / N as f32;
    values.map(|value| value - mean)
}
