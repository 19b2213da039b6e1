//! Labelled images that a program holds in memory.

use super::catalog::{Catalog, ClassOrder, ImageData, Sample};
use super::decode::{DecodeOptions, DecodedImage, RawImage};
use super::split::Split;
use image::RgbImage;
use image::metadata::Orientation;
use std::sync::Arc;

#[derive(Default)]
pub struct MemoryImages(Vec<(Arc<RgbImage>, Arc<str>, Split)>);

impl MemoryImages {
    pub fn push(&mut self, image: RgbImage, class: &str, split: Split) {
        self.0.push((image.into(), class.into(), split));
    }

    pub(super) fn to_catalog(&self) -> Catalog {
        let samples = self.0.iter().enumerate().map(|(index, (image, class, split))| Sample {
            split: *split,
            label: Some(class.clone()),
            image: ImageData::Pixels(image.clone(), index),
        });
        Catalog { samples: samples.collect(), ..Catalog::new(ClassOrder::Alphabetical) }
    }
}

pub(super) fn prepare_pixels(image: &RgbImage, options: DecodeOptions) -> DecodedImage {
    let raw = RawImage { pixels: image.clone().into(), orientation: Orientation::NoTransforms, profile: None };
    raw.prepare(image, options)
}
