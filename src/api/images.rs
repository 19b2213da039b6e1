//! Images in the caller's memory.

use crate::dataset::MemoryImages;
use crate::dataset::split::Split;
use crate::error::usage;
use anyhow::Result;
use image::{ImageBuffer, Rgb, RgbImage};

/// An RGB image of any size, in memory.
#[derive(Clone, Copy, Debug)]
pub struct Pixels<'a> {
    /// In pixels.
    pub width: u32,
    /// In pixels.
    pub height: u32,
    /// Red, green and blue bytes of each pixel in turn, row by row.
    pub rgb: &'a [u8],
}

impl<'a> Pixels<'a> {
    pub(super) fn to_view(self) -> Result<ImageBuffer<Rgb<u8>, &'a [u8]>> {
        let Self { width, height, rgb } = self;
        let has_valid_length = !rgb.is_empty() && rgb.len() as u128 == 3 * u128::from(width) * u128::from(height);
        let image = ImageBuffer::from_raw(width, height, rgb).filter(|_| has_valid_length);
        image.ok_or_else(|| usage!("{} bytes are not a {width}x{height} image of 3 bytes a pixel", rgb.len()))
    }
}

/// A data set in memory, for [`Trainer::images`](crate::Trainer::images). It is treated as a directory of classes
/// is: classes are in alphabetical order, and a validation or test split that it lacks is taken from the training images.
#[derive(Default)]
pub struct LabelledImages(pub(super) MemoryImages);

impl LabelledImages {
    /// Adds a copy of `image`.
    pub fn push(&mut self, image: Pixels, class: &str, split: Split) -> Result<()> {
        let view = image.to_view()?;
        let copy = RgbImage::from_raw(view.width(), view.height(), view.to_vec()).expect("the view has this size");
        self.0.push(copy, class, split);
        Ok(())
    }
}
