//! Detects a file's image format from its magic bytes, and reads the file if that format is supported.

use super::problems::{CONVERSION_HINT, UnsupportedImage};
use super::walk::Candidate;
use anyhow::{Context, Result, bail};
use image::ImageFormat;
use std::io::Read;

impl Candidate {
    /// At most `limit` bytes. `None` for a file that is not an image, unless [`Candidate::must_be_image`] is set.
    pub(super) fn read_image(&self, limit: u64) -> Result<Option<(Vec<u8>, ImageFormat)>> {
        const HEADER_BYTES: u64 = 4096;
        self.with_reader(|file| {
            let mut bytes = Vec::with_capacity(HEADER_BYTES as usize);
            file.take(HEADER_BYTES).read_to_end(&mut bytes).context("cannot read it")?;
            let Some(format) = detect_format(&bytes, self.must_be_image)? else { return Ok(None) };
            if bytes.len() as u64 == HEADER_BYTES {
                file.take(limit).read_to_end(&mut bytes).context("cannot read it")?;
            }
            Ok(Some((bytes, format)))
        })
    }
}

pub fn is_big_tiff(header: &[u8]) -> bool {
    matches!(header.get(..4), Some(b"II+\0" | b"MM\0+"))
}

fn detect_format(header: &[u8], must_be_image: bool) -> Result<Option<ImageFormat>> {
    let refuse = |name: &str| Err(UnsupportedImage(format!("{name} images")).into());
    match (image::guess_format(header), header.get(4..12)) {
        (_, Some(b"ftypheic" | b"ftypheix" | b"ftypmif1" | b"ftypmsf1")) => refuse("HEIC"),
        (_, Some(b"ftypavif" | b"ftypavis")) => refuse("AVIF"),
        (_, Some(b"jP  \r\n\x87\n")) => refuse("JPEG 2000"),
        _ if header.get(128..132) == Some(b"DICM") => refuse("DICOM"),
        _ if is_big_tiff(header) => Ok(Some(ImageFormat::Tiff)),
        // A text file may start with BMP's magic `BM`, but its reserved bytes are then not zero.
        (Ok(ImageFormat::Bmp), _) if !must_be_image && header.get(6..10) != Some(&[0; 4]) => Ok(None),
        (Ok(ImageFormat::Pnm), _) if !must_be_image && !has_netpbm_dimensions(header) => Ok(None),
        (Ok(format), _) if format.reading_enabled() => Ok(Some(format)),
        _ if !must_be_image => Ok(None),
        (Ok(format), _) => refuse(&format!("{format:?}").to_uppercase()),
        _ if header.starts_with(b"\xff\x0a") || header.get(4..8) == Some(b"JXL ") => refuse("JPEG XL"),
        _ if header.is_empty() => bail!("the file is empty"),
        // TGA has no magic bytes: this is a header without a colour map, of true-colour or grey pixels.
        _ if matches!(header, [_, 0, 2 | 3 | 10 | 11, 0, 0, 0, 0, ..]) => refuse("TGA"),
        _ => bail!(
            "it is not a PNG, JPEG, WebP, GIF, BMP, TIFF, PPM or PGM image. If it is in another image format: {CONVERSION_HINT}"
        ),
    }
}

/// A text file may also start with Netpbm's magic, `P1` to `P7`.
fn has_netpbm_dimensions(header: &[u8]) -> bool {
    let lines = header[2..].split(|&byte| byte == b'\n').filter(|line| !line.starts_with(b"#"));
    let mut tokens = lines.flat_map(|line| line.split(u8::is_ascii_whitespace)).filter(|token| !token.is_empty());
    (0..2).all(|_| tokens.next().is_some_and(|token| token.iter().all(u8::is_ascii_digit)))
}
