//! One NumPy array, read as images, labels or names.

use crate::dataset::decode::{DecodeOptions, DecodedImage, RawImage};
use crate::dataset::depth::ValueRange;
use crate::dataset::walk::Candidate;
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer};
use npyz::{DType, Endianness, NpyFile, NpyHeader, Order, TypeChar};
use rayon::prelude::*;
use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

pub const MAGIC: &[u8] = b"\x93NUMPY";

pub struct Array {
    pub path: PathBuf,
    pub shape: Vec<usize>,
    header: NpyHeader,
    kind: TypeChar,
    item_size: usize,
    is_big_endian: bool,
    data: Bytes,
}

impl Array {
    pub fn read(file: &Candidate) -> Result<Self> {
        let bytes = file.read_all()?;
        let parse = std::panic::AssertUnwindSafe(|| Self::parse(file.path.clone(), &bytes));
        crate::error::contain_panic(parse).with_context(|| format!("cannot read {}", file.path.display()))
    }

    fn parse(path: PathBuf, bytes: &Bytes) -> Result<Self> {
        let mut data = &bytes[..];
        let header = NpyHeader::from_reader(&mut data).map_err(|error| {
            anyhow!("it is not a complete NumPy array ({:.60}); get a fresh copy", error.to_string().replace('\n', " "))
        })?;
        let shape = header.shape().iter().map(|&length| usize::try_from(length)).collect::<Result<Vec<_>, _>>()?;
        let (kind, item_size, is_big_endian) = match header.dtype() {
            DType::Plain(dtype) if !dtype.uses_pickled_array() => {
                (dtype.type_char(), dtype.num_bytes().unwrap_or(0), dtype.endianness() == Endianness::Big)
            }
            _ => (TypeChar::Object, 0, false),
        };
        let byte_count = shape.iter().try_fold(item_size, |count, &length| count.checked_mul(length));
        ensure!(
            kind == TypeChar::Object || byte_count == Some(data.len()),
            "its {} bytes do not fit its shape {shape:?}, so it is damaged or incomplete; get a fresh copy",
            data.len()
        );
        Ok(Self { path, shape, header, kind, item_size, is_big_endian, data: bytes.slice_ref(data) })
    }

    pub fn len(&self) -> usize {
        self.shape.first().copied().unwrap_or(0)
    }

    pub fn is_text(&self) -> bool {
        matches!(self.kind, TypeChar::UnicodeStr | TypeChar::ByteStr)
    }

    fn check_numeric(&self) -> Result<()> {
        match (self.kind, self.item_size) {
            (TypeChar::Bool | TypeChar::Int | TypeChar::Uint, 1 | 2 | 4 | 8) | (TypeChar::Float, 4 | 8) => Ok(()),
            _ => bail!(
                "{} has dtype {}, which is not supported. Convert it with `astype`: images to uint8, labels to int or str",
                self.path.display(),
                self.header.dtype().descr()
            ),
        }
    }

    /// The bytes of the items at `index` of the first axis, in C order.
    fn get_record(&self, index: usize) -> Cow<'_, [u8]> {
        let record_size = self.data.len() / self.len();
        if self.header.order() == Order::C {
            return self.data[index * record_size..][..record_size].into();
        }
        let mut offsets = vec![index];
        for (&length, &stride) in self.shape.iter().zip(self.header.strides()).skip(1) {
            offsets = offsets
                .iter()
                .flat_map(|offset| (0..length).map(move |step| offset + step * stride as usize))
                .collect();
        }
        offsets
            .into_iter()
            .flat_map(|offset| &self.data[offset * self.item_size..][..self.item_size])
            .copied()
            .collect()
    }

    /// `bytes` are items of this array, which must be numeric.
    fn parse_numbers(&self, bytes: &[u8]) -> Vec<f64> {
        macro_rules! parse {
            ($number:ty) => {{
                let items = bytes.as_chunks().0.iter();
                match self.is_big_endian {
                    true => items.map(|&item| <$number>::from_be_bytes(item) as f64).collect(),
                    false => items.map(|&item| <$number>::from_le_bytes(item) as f64).collect(),
                }
            }};
        }
        match (self.kind, self.item_size) {
            (TypeChar::Float, 4) => parse!(f32),
            (TypeChar::Float, _) => parse!(f64),
            (TypeChar::Int, 1) => parse!(i8),
            (TypeChar::Int, 2) => parse!(i16),
            (TypeChar::Int, 4) => parse!(i32),
            (TypeChar::Int, _) => parse!(i64),
            (_, 1) => parse!(u8),
            (_, 2) => parse!(u16),
            (_, 4) => parse!(u32),
            _ => parse!(u64),
        }
    }

    pub fn to_strings(&self) -> Result<Vec<String>> {
        let strings = NpyFile::with_header(self.header.clone(), &self.data[..]).into_vec();
        strings.with_context(|| format!("{} does not hold valid text", self.path.display()))
    }

    /// From integers, strings, or one-hot rows.
    pub fn to_labels(&self) -> Result<Vec<Arc<str>>> {
        let path = self.path.display();
        ensure!(
            matches!(self.shape[..], [_] | [_, (1..)]),
            "{path} has shape {:?}, not a label for each image",
            self.shape
        );
        if self.is_text() && self.shape[1..].iter().all(|&length| length == 1) && self.item_size > 0 {
            return Ok(self.to_strings()?.into_iter().map(Into::into).collect());
        }
        self.check_numeric()?;
        let parse_label = |index| {
            let label = match self.parse_numbers(&self.get_record(index))[..] {
                [value] => (value.fract() == 0.0).then_some(value as i64),
                ref row => {
                    let is_one_hot = row.iter().filter(|&&value| value != 0.0).eq(&[1.0]);
                    row.iter().position(|&value| value == 1.0).filter(|_| is_one_hot).map(|label| label as i64)
                }
            };
            let label = label.with_context(|| format!("row {index} of {path} is neither an integer nor one-hot"))?;
            Ok(label.to_string().into())
        };
        (0..self.len()).map(parse_label).collect()
    }

    pub fn get_image_shape(&self) -> Option<ImageShape> {
        let (height, width, channel_count, is_planar) = match self.shape[..] {
            [_, height, width] => (height, width, 1, false),
            [_, height, width, channel_count @ (1 | 3)] => (height, width, channel_count, false),
            [_, channel_count @ (1 | 3), height, width] if height > 4 || width != 4 => {
                (height, width, channel_count, true)
            }
            [_, height, width, 4] => (height, width, 4, false),
            // The rows of CIFAR and of MNIST.
            [_, 3072] => (32, 32, 3, true),
            [_, 784] => (28, 28, 1, false),
            _ => return None,
        };
        let [width, height] = [width, height].map(|length| u32::try_from(length).ok().filter(|&length| length > 0));
        Some(ImageShape { width: width?, height: height?, channel_count, is_planar })
    }
}

#[derive(Clone, Copy)]
pub struct ImageShape {
    width: u32,
    height: u32,
    channel_count: usize,
    is_planar: bool,
}

pub struct ImageArray {
    pub array: Array,
    shape: ImageShape,
    /// The values that become 0 and 255, if the whole array is in such a conventional range.
    convention: Option<ValueRange>,
}

impl ImageArray {
    pub fn new(array: Array, shape: ImageShape) -> Result<Self> {
        array.check_numeric()?;
        let mut convention = None;
        if (array.kind, array.item_size) != (TypeChar::Uint, 1) {
            let merge = |a: [f64; 2], b: [f64; 2]| [a[0].min(b[0]), a[1].max(b[1])];
            let empty = [f64::INFINITY, f64::NEG_INFINITY];
            let measure = |bytes| array.parse_numbers(bytes).into_iter().map(|value| [value; 2]).fold(empty, merge);
            let [min, max] = array.data.par_chunks(1 << 16).map(measure).reduce(|| empty, merge);
            convention = ValueRange { min: min as f32, max: max as f32 }.find_float_convention();
        }
        Ok(Self { array, shape, convention })
    }

    /// Interleaves planes, and repeats a grey channel.
    fn convert_to_rgb<T: Copy>(&self, values: &[T]) -> Vec<T> {
        match (self.shape.channel_count, self.shape.is_planar) {
            (1, _) => values.iter().map(|&value| [value; 3]).collect::<Vec<_>>().into_flattened(),
            (_, true) => crate::dataset::resize::interleave_planes(values),
            (_, false) => values.to_vec(),
        }
    }

    pub fn decode(&self, index: usize, options: DecodeOptions) -> DecodedImage {
        let (record, ImageShape { width, height, channel_count, .. }) = (self.array.get_record(index), self.shape);
        macro_rules! create_image {
            ($values:expr, $rgb:ident, $rgba:ident) => {
                match channel_count {
                    4 => ImageBuffer::from_raw(width, height, $values.to_vec()).map(DynamicImage::$rgba),
                    _ => ImageBuffer::from_raw(width, height, self.convert_to_rgb(&$values)).map(DynamicImage::$rgb),
                }
            };
        }
        let list_numbers = || self.array.parse_numbers(&record).into_iter();
        let pixels = match (self.array.kind, self.array.item_size, self.convention) {
            (TypeChar::Uint, 1, _) => create_image!(record, ImageRgb8, ImageRgba8),
            (.., Some(range)) => {
                let values = Vec::from_iter(list_numbers().map(|value| range.scale_to_byte(value as f32)));
                create_image!(values, ImageRgb8, ImageRgba8)
            }
            (TypeChar::Uint, 2, _) => {
                create_image!(Vec::from_iter(list_numbers().map(|value| value as u16)), ImageRgb16, ImageRgba16)
            }
            _ => create_image!(Vec::from_iter(list_numbers().map(|value| value as f32)), ImageRgb32F, ImageRgba32F),
        };
        let pixels = pixels.expect("the array's size was checked against its shape");
        RawImage { pixels, orientation: Orientation::NoTransforms, profile: None }.prepare(&record, options)
    }
}
