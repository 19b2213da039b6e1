//! Reduces 16-bit and floating-point images to 8 bits, without losing the contrast of a narrow range.

use image::{DynamicImage, RgbImage, RgbaImage};
use serde::{Deserialize, Serialize};

const UNIT_RANGE: ValueRange = ValueRange { min: 0.0, max: 1.0 };
const BYTE_RANGE: ValueRange = ValueRange { min: 0.0, max: 255.0 };
const U16_RANGE: ValueRange = ValueRange { min: 0.0, max: 65535.0 };
/// Floating-point values above this are taken to run to 255, not to 1.
const MAX_UNIT_VALUE: f32 = 2.0;
/// A set keeps its conventional range if it spans more than this fraction of it.
const NARROW_FRACTION: f32 = 0.25;
/// The fraction of a conventional range by which values may overshoot it.
const OVERSHOOT_FRACTION: f32 = 0.02;
/// An image with at most this many 8-bit levels has lost its contrast.
const MIN_LEVEL_COUNT: f32 = 16.0;
const MAX_SAMPLED_VALUES: usize = 1 << 14;
/// One in this many of an image's values is ignored at each end, as a hot or dead pixel.
const VALUES_PER_OUTLIER: usize = 1000;
const IMAGES_PER_OUTLIER: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValueRange {
    pub min: f32,
    pub max: f32,
}

impl ValueRange {
    fn len(self) -> f32 {
        self.max - self.min
    }

    /// The range that unscaled floating-point values in this range conventionally have, if any.
    pub fn find_float_convention(self) -> Option<Self> {
        Some(self.guess_float_convention()).filter(|convention| convention.contains(self))
    }

    fn guess_float_convention(self) -> Self {
        if self.max > MAX_UNIT_VALUE { BYTE_RANGE } else { UNIT_RANGE }
    }

    fn contains(self, other: Self) -> bool {
        let margin = OVERSHOOT_FRACTION * self.len();
        other.min >= self.min - margin && other.max <= self.max + margin
    }

    pub fn scale_to_byte(self, value: f32) -> u8 {
        ((value - self.min) * (255.0 / self.len()) + 0.5) as u8
    }
}

impl std::fmt::Display for ValueRange {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} to {}", self.min, self.max)
    }
}

/// The values that a 16-bit or floating-point image uses.
#[derive(Clone, Copy)]
pub struct UsedRange {
    pub values: ValueRange,
    is_float: bool,
}

impl UsedRange {
    /// `None` for an 8-bit image.
    pub fn measure(image: &DynamicImage) -> Option<Self> {
        let colour = image.color();
        let channel_count = usize::from(colour.channel_count());
        let colour_count = channel_count - usize::from(colour.has_alpha());
        // An odd stride does not lock on to one column of a power-of-two width.
        let stride = (image.width() as usize * image.height() as usize / MAX_SAMPLED_VALUES) | 1;
        fn sample<T: Copy + Into<f32>>(values: &[T], counts: [usize; 2], stride: usize) -> Vec<f32> {
            let colours = values.chunks_exact(counts[0]).step_by(stride).flat_map(|pixel| &pixel[..counts[1]]);
            colours.map(|&value| value.into()).filter(|value| value.is_finite()).collect()
        }
        let counts = [channel_count, colour_count];
        let (mut values, is_float) = match (image.as_flat_samples_u16(), image.as_flat_samples_f32()) {
            (Some(flat), _) => (sample(flat.samples, counts, stride), false),
            (_, Some(flat)) => (sample(flat.samples, counts, stride), true),
            _ => return None,
        };
        let outlier_count = values.len() / VALUES_PER_OUTLIER;
        let [min, max] = [outlier_count, values.len().checked_sub(1 + outlier_count)?]
            .map(|rank| *values.select_nth_unstable_by(rank, f32::total_cmp).1);
        Some(Self { values: ValueRange { min, max }, is_float })
    }

    fn get_convention(self) -> ValueRange {
        if self.is_float { self.values.guess_float_convention() } else { U16_RANGE }
    }

    /// Whether [`reduce_to_8_bits`] under `value_range` leaves few levels of the image, or clips most of them.
    pub fn is_lost(self, value_range: Option<ValueRange>) -> bool {
        let range = value_range.unwrap_or(self.get_convention());
        let kept_len = self.values.max.min(range.max) - self.values.min.max(range.min);
        let is_compressed = value_range.is_none() && 255.0 * kept_len / range.len() <= MIN_LEVEL_COUNT;
        self.values.len() > 0.0 && (is_compressed || kept_len < self.values.len() / 2.0)
    }

    /// The range to scale a set of images by. `None` if the conventional one suits them.
    pub fn fit(images: &[Self]) -> Option<ValueRange> {
        let mut minima: Vec<_> = images.iter().map(|image| image.values.min).collect();
        let mut maxima: Vec<_> = images.iter().map(|image| image.values.max).collect();
        minima.sort_unstable_by(f32::total_cmp);
        maxima.sort_unstable_by(|a, b| b.total_cmp(a));
        let get_range = |rank: usize| Some(ValueRange { min: *minima.get(rank)?, max: maxima[rank] });
        let (whole, trimmed) = (get_range(0)?, get_range(images.len() / IMAGES_PER_OUTLIER)?);
        // A few saturated or blank images must not cost the others their contrast.
        let values = if trimmed.len() < NARROW_FRACTION * whole.len() { trimmed } else { whole };
        let convention = Self { values, is_float: images.iter().all(|image| image.is_float) }.get_convention();
        let is_conventional = convention.contains(values) && values.len() > NARROW_FRACTION * convention.len();
        (!is_conventional && values.len() > 0.0).then_some(values)
    }
}

/// Maps `value_range` to 0 to 255. Without one, leaves an image that is in its type's range to the `image` crate.
pub fn reduce_to_8_bits(image: DynamicImage, used: UsedRange, value_range: Option<ValueRange>) -> DynamicImage {
    let type_range = if used.is_float { UNIT_RANGE } else { U16_RANGE };
    let range = value_range.unwrap_or(used.get_convention());
    if range == type_range {
        return image;
    }
    let (width, height, has_alpha) = (image.width(), image.height(), image.color().has_alpha());
    let scale = |[red, green, blue, alpha]: [f32; 4]| {
        let [red, green, blue] = [red, green, blue].map(|value| range.scale_to_byte(value));
        [red, green, blue, type_range.scale_to_byte(alpha)].into_iter().take(3 + usize::from(has_alpha))
    };
    let bytes = match used.is_float {
        true => image.into_rgba32f().pixels().flat_map(|pixel| scale(pixel.0)).collect(),
        false => image.into_rgba16().pixels().flat_map(|pixel| scale(pixel.0.map(f32::from))).collect(),
    };
    let image = match has_alpha {
        true => RgbaImage::from_raw(width, height, bytes).map(Into::into),
        false => RgbImage::from_raw(width, height, bytes).map(Into::into),
    };
    image.expect("each pixel was converted")
}
