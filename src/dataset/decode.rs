//! Decodes image files into network inputs: sRGB, with EXIF orientation, opaque, and resized to a square.

use super::colour::{composite, divide_by_alpha, is_invisible_on_white, to_srgb};
use super::depth::{UsedRange, reduce_to_8_bits};
use super::problems::UnsupportedImage;
use super::resize::{deinterleave, resize};
use super::signature::Signature;
use super::sniff::is_big_tiff;
use super::split::SplitVersion;
use super::walk::{Candidate, has_image_extension};
use super::{ImageId, Preprocessing, jpeg};
use crate::config::ResizeMode;
use anyhow::{Result, anyhow, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, RgbImage};
use moxcms::{ColorProfile, DataColorSpace};
use std::io::Cursor;
use std::sync::Mutex;

const MAX_PIXELS: u64 = 300_000_000;
/// Images above this are decoded one at a time, so that memory does not grow with the core count.
const LARGE_PIXELS: u64 = 30_000_000;
/// `MAX_PIXELS` at 16 bits in each of four channels.
const MAX_BYTES: u64 = 8 * MAX_PIXELS;
const PREVIEW_SIZE: u32 = 240;

static LARGE_IMAGE_LOCK: Mutex<()> = Mutex::new(());

pub struct DecodedImage {
    /// `[3, stored_size, stored_size]`, RGB.
    pub planes: Vec<u8>,
    /// A thumbnail with the source's aspect ratio, never upscaled.
    pub preview: Option<RgbImage>,
    /// The ID of the file's bytes, and the signature of its pixels.
    pub(super) identity: Option<(ImageId, Signature)>,
    /// `None` for an 8-bit image.
    pub(super) used_range: Option<UsedRange>,
}

/// What to compute in addition to [`DecodedImage::planes`].
#[derive(Clone, Copy, PartialEq)]
pub enum ExtraOutput {
    None,
    Preview,
    Identity,
}

#[derive(Clone, Copy)]
pub struct DecodeOptions {
    pub preprocessing: Preprocessing,
    pub extra: ExtraOutput,
    /// `V1` accepts the same files as stored format 1 did, and gives the same pixels, which its fingerprints hash.
    pub version: SplitVersion,
}

impl DecodeOptions {
    pub fn new(preprocessing: Preprocessing, extra: ExtraOutput) -> Self {
        Self { preprocessing, extra, version: SplitVersion::default() }
    }
}

/// A decoded image, with the metadata that is still to be applied.
pub(super) struct RawImage {
    pub pixels: DynamicImage,
    pub orientation: Orientation,
    pub profile: Option<ColorProfile>,
}

impl Candidate {
    /// `None` for a file that is not an image, unless [`Candidate::must_be_image`] is set.
    pub fn decode(&self, options: DecodeOptions) -> Option<Result<DecodedImage>> {
        let (bytes, format) = match self.read_image(MAX_BYTES).transpose()? {
            Ok(file) => file,
            Err(error) => return Some(Err(error)),
        };
        if options.version == SplitVersion::V1 && (format == ImageFormat::Pnm || is_big_tiff(&bytes)) {
            let unsupported = UnsupportedImage("Netpbm and BigTIFF images, in a run of stored format 1,".into());
            return has_image_extension(&self.path).then(|| Err(unsupported.into()));
        }
        Some(crate::error::contain_panic(|| decode(&bytes, format, options)))
    }
}

fn decode(bytes: &[u8], format: ImageFormat, options: DecodeOptions) -> Result<DecodedImage> {
    let get_name = || format!("{format:?}").to_uppercase();
    let create_decode_error = |cause: &dyn std::fmt::Display| {
        anyhow!("the {} is damaged or incomplete ({}); get a fresh copy", get_name(), cause.to_string().trim())
    };
    let convert_error = |error| match error {
        ImageError::Unsupported(error) => {
            UnsupportedImage(format!("{} images of this kind ({error})", get_name())).into()
        }
        error => create_decode_error(&error),
    };
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(2 * MAX_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(convert_error)?;
    let (width, height) = decoder.dimensions();
    let pixel_count = u64::from(width) * u64::from(height);
    ensure!(pixel_count > 0, "the image has no pixels");
    ensure!(
        pixel_count <= MAX_PIXELS,
        "{width}x{height} pixels exceeds the limit of {} megapixels; save a smaller copy",
        MAX_PIXELS / 1_000_000
    );
    let _guard = (pixel_count > LARGE_PIXELS).then(|| LARGE_IMAGE_LOCK.lock());

    let is_current = options.version != SplitVersion::V1;
    // Invalid metadata is ignored, as in image viewers.
    let mut orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    if is_current
        && format == ImageFormat::WebP
        && let Ok(Some(exif)) = decoder.exif_metadata()
        && let Some(exif) = exif.strip_prefix(b"Exif\0\0")
    {
        orientation = Orientation::from_exif_chunk(exif).unwrap_or(orientation);
    }
    let has_colour = decoder.color_type().has_color();
    let profile = (decoder.icc_profile().ok().flatten().and_then(|bytes| ColorProfile::new_from_slice(&bytes).ok()))
        .filter(|profile| !(is_current && has_colour && profile.color_space == DataColorSpace::Gray));
    let mut pixels = match format {
        ImageFormat::Jpeg => jpeg::decode_strictly(bytes, width, height)
            .or_else(|error| if is_current { jpeg::decode_misframed(bytes, width, height) } else { Err(error) })
            .map_err(|error| create_decode_error(&error))?,
        _ => DynamicImage::from_decoder(decoder).map_err(convert_error)?,
    };
    if is_current && format == ImageFormat::Tiff && pixels.color().has_alpha() && has_premultiplied_alpha(bytes) {
        pixels = divide_by_alpha(pixels);
    }
    Ok(RawImage { pixels, orientation, profile }.prepare(bytes, options))
}

fn has_premultiplied_alpha(tiff_bytes: &[u8]) -> bool {
    const ASSOCIATED_ALPHA: u16 = 1;
    let decoder = tiff::decoder::Decoder::new(Cursor::new(tiff_bytes));
    let kinds = decoder.and_then(|mut decoder| decoder.get_tag_u16_vec(tiff::tags::Tag::ExtraSamples));
    kinds.is_ok_and(|kinds| kinds.first() == Some(&ASSOCIATED_ALPHA))
}

impl RawImage {
    /// `source_bytes` are what identifies the image: its file or record.
    pub fn prepare(self, source_bytes: &[u8], options: DecodeOptions) -> DecodedImage {
        let Self { mut pixels, mut orientation, profile } = self;
        let DecodeOptions { preprocessing, extra, version } = options;
        let is_current = version != SplitVersion::V1;
        let used_range = UsedRange::measure(&pixels).filter(|_| is_current);
        if let Some(used_range) = used_range {
            pixels = reduce_to_8_bits(pixels, used_range, preprocessing.value_range);
        }
        if let Some(converted) = profile.and_then(|profile| to_srgb(&pixels, &profile)) {
            pixels = converted;
        }
        // Orienting after a squash gives the same pixels for less work, but a crop's margins may be unequal.
        if preprocessing.resize == ResizeMode::Crop {
            pixels.apply_orientation(std::mem::replace(&mut orientation, Orientation::NoTransforms));
        }
        let background = if is_current && is_invisible_on_white(&pixels) { 0 } else { 255 };
        let image = composite(pixels, background);
        let orient = |resized: RgbImage| {
            let mut resized = DynamicImage::from(resized);
            resized.apply_orientation(orientation);
            resized.into_rgb8()
        };
        let max_length = image.width().max(image.height()).max(PREVIEW_SIZE);
        let preview_dimensions = [image.width(), image.height()]
            .map(|length| (u64::from(length) * u64::from(PREVIEW_SIZE)).div_ceil(max_length.into()) as u32);
        DecodedImage {
            planes: deinterleave(&orient(preprocessing.resize_to_square(&image))),
            preview: (extra == ExtraOutput::Preview).then(|| orient(resize(&image, preview_dimensions))),
            identity: (extra == ExtraOutput::Identity)
                .then(|| (ImageId::from_content(source_bytes), Signature::new(&image, source_bytes.len(), orient))),
            used_range,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Filter;
    use crate::dataset::containers::Content;
    use image::ImageEncoder;

    fn read_fixture(name: &str) -> Vec<u8> {
        std::fs::read(format!("tests/fixtures/images/{name}")).unwrap()
    }

    fn decode_with(bytes: Vec<u8>, preprocessing: Preprocessing) -> Result<Vec<u8>> {
        let file = Candidate { path: "file".into(), must_be_image: true, content: Content::Memory(bytes.into()) };
        Ok(file.decode(DecodeOptions::new(preprocessing, ExtraOutput::None)).unwrap()?.planes)
    }

    fn decode_bytes(bytes: Vec<u8>) -> Result<Vec<u8>> {
        decode_with(bytes, Preprocessing::new(32))
    }

    #[test]
    fn awkward_files_give_the_pixels_of_plain_ones() {
        let decode_fixture = |name| decode_bytes(read_fixture(name)).unwrap();
        for name in ["plain.ppm", "big.tiff", "floats.tiff"] {
            assert!(decode_fixture(name) == decode_fixture("reference.png"), "{name}");
        }
        assert!(decode_fixture("premultiplied.tiff") == decode_fixture("straight-alpha.png"));
        // At this size only one axis is resampled, so the order of the two passes does not affect rounding.
        assert!(decode_fixture("prefixed-exif.webp") == decode_fixture("reference.png"));

        let mut bytes = Vec::new();
        let mut encoder = image::codecs::png::PngEncoder::new(&mut bytes);
        encoder.set_icc_profile(ColorProfile::new_gray_with_gamma(2.2).encode().unwrap()).unwrap();
        image::load_from_memory(&read_fixture("reference.png")).unwrap().write_with_encoder(encoder).unwrap();
        assert!(decode_bytes(bytes).unwrap() == decode_fixture("reference.png"));
    }

    #[test]
    fn resizing_matches_pillow() {
        let crop = Preprocessing {
            filter: Filter::Bicubic,
            resize: ResizeMode::Crop,
            crop_size: 17,
            ..Preprocessing::new(20)
        };
        for (name, preprocessing) in [("pillow-lanczos.png", Preprocessing::new(12)), ("pillow-crop.png", crop)] {
            let Preprocessing { stored_size, crop_size, .. } = preprocessing;
            let stored = super::super::resize::interleave(
                &decode_with(read_fixture("reference.png"), preprocessing).unwrap(),
                stored_size,
            );
            let (offset, length) = (preprocessing.compute_crop_offset(stored_size) as u32, crop_size as u32);
            let actual = image::imageops::crop_imm(&stored, offset, offset, length, length).to_image();
            let expected = image::load_from_memory(&read_fixture(name)).unwrap().into_rgb8();
            let differences = Vec::from_iter(actual.iter().zip(expected.iter()).map(|(a, b)| a.abs_diff(*b)));
            // Both round once after each pass. They order the passes differently, so they clip overshoot differently.
            let within_rounding = differences.iter().filter(|&&difference| difference <= 1).count();
            assert!(within_rounding * 10 >= differences.len() * 9, "{name}: {differences:?}");
        }
    }

    #[test]
    fn complete_jpegs_decode_despite_their_framing_and_cut_ones_never_do() {
        for name in ["baseline.jpg", "progressive.jpg", "restart.jpg"] {
            let intact = read_fixture(name);
            let (expected, end) = (decode_bytes(intact.clone()).unwrap(), intact.len() - 2);
            let mut variants =
                vec![intact[..end].to_vec(), intact[..end + 1].to_vec(), [&intact[..end], &[0; 500]].concat()];
            // Before each segment but the first, which is part of the magic, and before the end marker.
            let is_marker = |offset: &usize| matches!(intact[*offset..], [0xff, 0xc0..=0xc4 | 0xd9..=0xdd, ..]);
            for offset in (4..intact.len()).filter(is_marker) {
                variants.push([&intact[..offset], b"\0\0stray bytes", &intact[offset..]].concat());
            }
            for (index, bytes) in variants.into_iter().enumerate() {
                assert!(decode_bytes(bytes).is_ok_and(|planes| planes == expected), "{name}, variant {index}");
            }
            for (length, padding_length) in (0..end).flat_map(|length| [(length, 0), (length, 2000)]) {
                let planes = decode_bytes([&intact[..length], &vec![0; padding_length]].concat());
                assert!(
                    planes.is_err() || planes.is_ok_and(|planes| planes == expected),
                    "{name} cut at {length} + {padding_length}"
                );
            }
        }
    }
}
