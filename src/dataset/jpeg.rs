//! Decodes JPEGs in strict mode, because the `image` crate pads a truncated one without an error.

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, RgbImage};
use std::collections::BTreeMap;
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};

const START_OF_IMAGE: u8 = 0xd8;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;
const BASELINE_FRAME: u8 = 0xc0;
const PROGRESSIVE_FRAME: u8 = 0xc2;

pub fn decode_strictly(bytes: &[u8], width: u32, height: u32) -> Result<DynamicImage> {
    let options = DecoderOptions::default().set_strict_mode(true).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let pixels =
        zune_jpeg::JpegDecoder::new_with_options(ZCursor::new(bytes), options.jpeg_set_out_colorspace(ColorSpace::RGB))
            .decode()?;
    Ok(RgbImage::from_raw(width, height, pixels).context("unexpected colour layout")?.into())
}

/// Decodes a JPEG whose scans are complete, but that has stray bytes between its segments, or no end marker.
pub fn decode_misframed(bytes: &[u8], width: u32, height: u32) -> Result<DynamicImage> {
    let segments = collect_segments(bytes).context("it ends before its last scan")?;
    let decode = |filler: &[u8]| decode_strictly(&[&segments, filler, &[0xff, END_OF_IMAGE]].concat(), width, height);
    let image = decode(&[])?;
    // Strict mode reads zeros past the end of a refinement scan. A complete scan does not depend on what follows it.
    ensure!(decode(&[0xfe; 16]).is_ok_and(|other| other == image), "it ends within its last scan");
    Ok(image)
}

/// The offset of the first marker, other than a restart marker, from `start` on.
fn find_marker(bytes: &[u8], start: usize) -> Option<usize> {
    let is_marker = |pair: &[u8]| pair[0] == 0xff && !matches!(pair[1], 0 | 0xd0..=0xd7 | 0xff);
    bytes[start..].windows(2).position(is_marker).map(|position| start + position)
}

/// The segments and scans before the end marker, without stray bytes between them. `None` if a scan is missing.
fn collect_segments(bytes: &[u8]) -> Option<Vec<u8>> {
    let (mut output, mut offset) = (vec![0xff, START_OF_IMAGE], 2);
    let (mut component_count, mut is_progressive, mut has_end_marker) = (0, false, false);
    // For each component, a bit for each coefficient that has its last bit.
    let mut complete_coefficients = BTreeMap::<u8, u64>::new();
    while let Some(start) = find_marker(bytes, offset) {
        let marker = bytes[start + 1];
        if marker == END_OF_IMAGE {
            has_end_marker = true;
            break;
        }
        offset = start + 2 + usize::from(u16::from_be_bytes(*bytes.get(start + 2..)?.first_chunk()?));
        let payload = bytes.get(start + 4..offset)?;
        output.extend(&bytes[start..offset]);
        if (BASELINE_FRAME..=PROGRESSIVE_FRAME).contains(&marker) {
            (component_count, is_progressive) = (usize::from(*payload.get(5)?), marker == PROGRESSIVE_FRAME);
        } else if marker == START_OF_SCAN {
            let [_, components @ .., first, last, approximation] = payload else { return None };
            let is_complete =
                |index: &u8| !is_progressive || approximation & 15 == 0 && (first..=last).contains(&index);
            let mask = (0..64).filter(is_complete).fold(0, |mask, index| mask | 1 << index);
            components.iter().step_by(2).for_each(|&id| *complete_coefficients.entry(id).or_default() |= mask);
            // Zeros at the end of the file are padding, which would otherwise decode as the rest of a cut scan.
            let find_padding = || {
                let last = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0);
                (last + 1 + usize::from(bytes[last] == 0xff)).clamp(offset, bytes.len())
            };
            let end = find_marker(bytes, offset).unwrap_or_else(find_padding);
            output.extend(&bytes[offset..end]);
            offset = end;
        }
    }
    // Half of the end marker.
    output.pop_if(|byte| *byte == 0xff);
    let complete_count = complete_coefficients.values().filter(|&&mask| mask == u64::MAX).count();
    (has_end_marker || complete_count == component_count).then_some(output)
}
