//! Converts the Python edition of CIFAR to the binary one. Pickles are parsed as data: nothing in them is executed.

use crate::dataset::batches::PIXEL_BYTES;
use crate::dataset::spec::DatasetSpec;
use crate::dataset::walk::Candidate;
use crate::error::contain_panic;
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_pickle::{DeOptions, HashableValue, Value};
use std::collections::BTreeMap;

/// Whether `file` starts as a pickled dictionary does, in any protocol. CIFAR-100's names `train` and `test` are common.
pub fn has_pickle_header(file: &Candidate) -> bool {
    let mut header = [0; 2];
    let is_read = file.with_reader(|reader| Ok(reader.read_exact(&mut header)?)).is_ok();
    let is_distinctive = file.path.file_name().is_some_and(|name| name.to_string_lossy().contains("_batch"));
    is_distinctive || is_read && matches!(header, [0x80, 2..=5] | [b'(', b'd'] | [b'}', b'q'])
}

struct Dictionary(BTreeMap<HashableValue, Value>);

impl Dictionary {
    fn parse(bytes: &[u8]) -> Result<Self> {
        // An instance becomes the tuple of its state, and a class or function becomes `None`.
        let parse = || {
            serde_pickle::value_from_slice(bytes, DeOptions::new().keep_restore_state().replace_unresolved_globals())
                // The crate's messages may quote a whole array.
                .map_err(|error| anyhow!("it is not a complete pickle ({:.80}); get a fresh copy", error.to_string()))
        };
        match contain_panic(parse)? {
            Value::Dict(entries) => Ok(Self(entries)),
            _ => bail!("it is not a pickled dictionary, as CIFAR's batches are"),
        }
    }

    /// Python 2 pickles a key as bytes, and Python 3 as either type.
    fn get(&self, key: &str) -> Result<&Value> {
        let value = self.0.get(&HashableValue::Bytes(key.into())).or(self.0.get(&HashableValue::String(key.into())));
        value.with_context(|| format!("its dictionary has no key `{key}`, as CIFAR's has"))
    }

    fn get_labels(&self, key: &str) -> Result<Vec<u8>> {
        let labels = match self.get(key)? {
            Value::List(items) => items.iter().map(parse_label).collect(),
            value => parse_array(value).and_then(|(shape, bytes)| {
                let item_size = bytes.len().checked_div(*shape.first()?).filter(|&size| size > 0)?;
                bytes.chunks(item_size).map(parse_little_endian).collect()
            }),
        };
        labels.with_context(|| format!("`{key}` is not a list of integers from 0 to 255"))
    }
}

fn parse_little_endian(bytes: &[u8]) -> Option<u8> {
    bytes.split_first().filter(|(_, rest)| rest.iter().all(|&byte| byte == 0)).map(|(&first, _)| first)
}

fn parse_label(value: &Value) -> Option<u8> {
    match value {
        Value::I64(label) => u8::try_from(*label).ok(),
        Value::Tuple(numpy_scalar) => match &numpy_scalar[..] {
            [_, Value::Bytes(bytes)] => parse_little_endian(bytes),
            _ => None,
        },
        _ => None,
    }
}

/// The shape and bytes of a NumPy array in C order.
fn parse_array(value: &Value) -> Option<(Vec<usize>, &[u8])> {
    let Value::Tuple(state) = value else { return None };
    let (shape, bytes) = match &state[..] {
        [_, Value::Tuple(shape), _, Value::Bool(false), Value::Bytes(bytes)] => (shape, bytes),
        // Protocol 5.
        [Value::Bytes(bytes), _, Value::Tuple(shape), Value::String(order)] if order == "C" => (shape, bytes),
        _ => return None,
    };
    let parse_length = |length: &Value| if let Value::I64(length) = *length { length.try_into().ok() } else { None };
    Some((shape.iter().map(parse_length).collect::<Option<_>>()?, bytes))
}

pub fn convert_batch(bytes: &[u8], spec: &DatasetSpec) -> Result<Vec<u8>> {
    let batch = Dictionary::parse(bytes)?;
    let (shape, pixels) = parse_array(batch.get("data")?).context("`data` is not a NumPy array in C order")?;
    let image_count = pixels.len() / PIXEL_BYTES;
    ensure!(
        shape == [image_count, PIXEL_BYTES] && pixels.len().is_multiple_of(PIXEL_BYTES),
        "`data` has shape {shape:?} and {} bytes, but a batch has rows of {PIXEL_BYTES} uint8 values. Save other images as .npz",
        pixels.len()
    );
    let labels = batch.get_labels(spec.python.labels_key)?;
    ensure!(labels.len() == image_count, "it has {} labels for {image_count} images", labels.len());
    // Coarse labels are not trained on, but they are part of a record.
    let coarse_labels = batch.get_labels("coarse_labels").unwrap_or_default();
    let mut records = Vec::with_capacity(image_count * (spec.label_bytes + PIXEL_BYTES));
    for (index, image) in pixels.chunks(PIXEL_BYTES).enumerate() {
        records.extend(&[coarse_labels.get(index).copied().unwrap_or(0), labels[index]][2 - spec.label_bytes..]);
        records.extend_from_slice(image);
    }
    Ok(records)
}

/// One name a line, and a blank line, as in `batches.meta.txt`.
pub fn convert_class_names(bytes: &[u8], spec: &DatasetSpec) -> Result<Vec<u8>> {
    let (metadata, key) = (Dictionary::parse(bytes)?, spec.python.class_names_key);
    let Value::List(names) = metadata.get(key)? else { bail!("`{key}` is not a list") };
    let mut text = Vec::new();
    for name in names {
        match name {
            Value::Bytes(name) => text.extend(name),
            Value::String(name) => text.extend(name.as_bytes()),
            _ => bail!("`{key}` is not a list of strings"),
        }
        text.push(b'\n');
    }
    text.push(b'\n');
    Ok(text)
}
