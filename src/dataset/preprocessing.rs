//! How a model turns an image of any size and bit depth into its input.

use super::augment::Framing;
use super::depth::ValueRange;
use crate::config::{DataConfig, Filter, ResizeMode, Stage};
use serde::{Deserialize, Serialize};

/// An image is reduced to 8 bits, and resized to a square of `stored_size`, which is what memory holds. The network
/// sees the central square of `crop_size` of that, scaled to its input size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    pub filter: Filter,
    pub resize: ResizeMode,
    pub stored_size: usize,
    /// At most `stored_size`.
    pub crop_size: usize,
    /// The 16-bit or floating-point values that become 0 and 255. `None` for the type's conventional range.
    pub value_range: Option<ValueRange>,
}

impl Preprocessing {
    /// The default: the whole image, squashed to the input size.
    pub fn new(input_size: usize) -> Self {
        let (filter, resize) = (Filter::Lanczos, ResizeMode::Squash);
        Self { filter, resize, stored_size: input_size, crop_size: input_size, value_range: None }
    }

    /// For a new model, before its data decides `value_range`.
    pub fn from_config(config: &DataConfig<impl Stage>) -> Self {
        // The epsilon keeps a quotient that should be an integer from rounding down.
        let stored_size = (config.size as f64 / config.crop_fraction + 1e-6) as usize;
        let preprocessing =
            Self { filter: config.filter, resize: config.resize, stored_size, ..Self::new(config.size) };
        if config.stored_size == 0 { preprocessing } else { preprocessing.with_stored_size(config.stored_size) }
    }

    /// Keeps the crop's fraction of the stored square.
    pub fn with_stored_size(self, stored_size: usize) -> Self {
        let crop_size = (self.crop_size * stored_size + self.stored_size / 2) / self.stored_size;
        Self { stored_size, crop_size, ..self }
    }

    /// The offset of the central `crop_size` within `length`, rounded as torchvision's `CenterCrop` does.
    pub fn compute_crop_offset(&self, length: usize) -> usize {
        ((length - self.crop_size) as f64 / 2.0).round_ties_even() as usize
    }

    pub fn get_framing(&self, input_size: usize) -> Framing {
        Framing { stored_size: self.stored_size, crop_size: self.crop_size, input_size }
    }

    pub fn is_valid(&self) -> bool {
        (1..=self.stored_size).contains(&self.crop_size)
            && self.stored_size <= 2 * crate::models::MAX_SIZE
            && self.value_range.is_none_or(|range| range.min < range.max)
    }
}
