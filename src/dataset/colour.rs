//! Converts decoded pixels to opaque sRGB.

use image::{DynamicImage, RgbImage};
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};
use std::borrow::Cow;

/// `None` where the profile describes other channels than the image has, as CMYK's does once decoded.
pub fn to_srgb(image: &DynamicImage, profile: &ColorProfile) -> Option<DynamicImage> {
    let (width, height, alpha) = (image.width(), image.height(), image.color().has_alpha());
    let (layout, source): (_, Cow<[u8]>) = match (profile.color_space, alpha) {
        (DataColorSpace::Rgb, false) => {
            (Layout::Rgb, image.as_rgb8().map_or_else(|| image.to_rgb8().into_raw().into(), |rgb| rgb.as_raw().into()))
        }
        (DataColorSpace::Rgb, true) => (Layout::Rgba, image.to_rgba8().into_raw().into()),
        (DataColorSpace::Gray, false) => (Layout::Gray, image.to_luma8().into_raw().into()),
        (DataColorSpace::Gray, true) => (Layout::GrayAlpha, image.to_luma_alpha8().into_raw().into()),
        _ => return None,
    };
    let target = if alpha { Layout::Rgba } else { Layout::Rgb };
    let transform =
        profile.create_transform_8bit(layout, &ColorProfile::new_srgb(), target, TransformOptions::default()).ok()?;
    let mut pixels = vec![0; width as usize * height as usize * target.channels()];
    transform.transform(&source, &mut pixels).ok()?;
    if alpha {
        image::RgbaImage::from_raw(width, height, pixels).map(Into::into)
    } else {
        RgbImage::from_raw(width, height, pixels).map(Into::into)
    }
}

/// Converts premultiplied alpha to straight alpha.
pub fn divide_by_alpha(image: DynamicImage) -> DynamicImage {
    let mut rgba = image.into_rgba32f();
    for image::Rgba([colours @ .., alpha]) in rgba.pixels_mut().filter(|pixel| pixel[3] > 0.0) {
        colours.iter_mut().for_each(|value| *value /= *alpha);
    }
    DynamicImage::from(rgba).into_rgba8().into()
}

/// Whether the image is a white shape on transparency.
pub fn is_invisible_on_white(image: &DynamicImage) -> bool {
    const MIN_WHITE_LEVEL: u8 = 240;
    if !image.color().has_alpha() {
        return false;
    }
    let rgba = image.as_rgba8().map_or_else(|| Cow::Owned(image.to_rgba8()), Cow::Borrowed);
    let is_white = |pixel: &image::Rgba<u8>| blend(pixel.0, 255).iter().all(|&value| value >= MIN_WHITE_LEVEL);
    rgba.pixels().all(is_white) && rgba.pixels().any(|pixel| pixel[3] != rgba[(0, 0)][3])
}

fn blend([red, green, blue, alpha]: [u8; 4], background: u8) -> [u8; 3] {
    let [alpha, background] = [alpha, background].map(u32::from);
    [red, green, blue].map(|value| ((u32::from(value) * alpha + background * (255 - alpha) + 127) / 255) as u8)
}

/// Lays the image on the grey level `background`.
pub fn composite(image: DynamicImage, background: u8) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let rgba = image.into_rgba8();
    let mut opaque = RgbImage::new(rgba.width(), rgba.height());
    opaque.pixels_mut().zip(rgba.pixels()).for_each(|(opaque, pixel)| opaque.0 = blend(pixel.0, background));
    opaque
}
