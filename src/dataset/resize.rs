//! Resizing, and conversion between interleaved (HWC) and planar (CHW) pixels.

use super::Preprocessing;
use crate::config::{Filter, ResizeMode};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::{ImageBuffer, Rgb, RgbImage};
use std::ops::Deref;

type RgbBuffer<Container> = ImageBuffer<Rgb<u8>, Container>;

fn create_options(filter: Filter) -> ResizeOptions {
    ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
        Filter::Lanczos => FilterType::Lanczos3,
    }))
}

/// Bilinear, with anti-aliasing.
pub(super) fn resize(image: &RgbBuffer<impl Deref<Target = [u8]>>, dimensions: [u32; 2]) -> RgbImage {
    resize_with(image, dimensions, &create_options(Filter::Bilinear))
}

fn resize_with(
    image: &RgbBuffer<impl Deref<Target = [u8]>>,
    [width, height]: [u32; 2],
    options: &ResizeOptions,
) -> RgbImage {
    let mut resized = RgbImage::new(width, height);
    if image.dimensions() == (width, height) {
        resized.copy_from_slice(image);
        return resized;
    }
    let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), image)
        .expect("an RGB buffer holds its pixels");
    let mut target =
        TypedImage::<U8x3>::from_buffer(width, height, &mut resized).expect("an RGB buffer holds its pixels");
    Resizer::new().resize_typed(&source, &mut target, options).expect("the crop box lies within the image");
    resized
}

impl Preprocessing {
    /// Resizes `image` to a square of `stored_size`.
    pub(super) fn resize_to_square(&self, image: &RgbBuffer<impl Deref<Target = [u8]>>) -> RgbImage {
        let mut options = create_options(self.filter);
        if self.resize == ResizeMode::Crop {
            let shorter_length = image.width().min(image.height()) as usize;
            // The source interval behind the stored square, had torchvision's `Resize` scaled the whole image.
            let [(left, width), (top, height)] = [image.width(), image.height()].map(|length| {
                let resized_length = self.stored_size * length as usize / shorter_length;
                let offset = (self.compute_crop_offset(resized_length) - self.compute_crop_offset(self.stored_size))
                    .min(resized_length - self.stored_size);
                let to_source = |position: usize| (position as f64 * f64::from(length)) / resized_length as f64;
                // On a binary grid, so that start + length cannot round past the image's edge.
                let [start, end] = [offset, offset + self.stored_size]
                    .map(|position| (to_source(position) * 65536.0).round() / 65536.0);
                (start, end - start)
            });
            options = options.crop(left, top, width, height);
        }
        resize_with(image, [self.stored_size as u32; 2], &options)
    }

    /// Resizes `image` to `[3, stored_size, stored_size]`.
    pub fn resize_to_planes(&self, image: &RgbBuffer<impl Deref<Target = [u8]>>) -> Vec<u8> {
        deinterleave(&self.resize_to_square(image))
    }
}

pub(super) fn deinterleave(interleaved: &[u8]) -> Vec<u8> {
    let pixels = interleaved.as_chunks::<3>().0;
    let mut planes = Vec::with_capacity(interleaved.len());
    (0..3).for_each(|channel| planes.extend(pixels.iter().map(|pixel| pixel[channel])));
    planes
}

/// Converts three planes of equal length to interleaved pixels.
pub(super) fn interleave_planes<T: Copy>(planes: &[T]) -> Vec<T> {
    let area = planes.len() / 3;
    let [red, green, blue] = [0, 1, 2].map(|channel| &planes[channel * area..][..area]);
    let pixels: Vec<_> = red.iter().zip(green).zip(blue).map(|((&red, &green), &blue)| [red, green, blue]).collect();
    pixels.into_flattened()
}

/// Converts `[3, size, size]` to an interleaved image.
pub fn interleave(planes: &[u8], size: usize) -> RgbImage {
    RgbImage::from_raw(size as u32, size as u32, interleave_planes(planes)).expect("there are size * size pixels")
}
