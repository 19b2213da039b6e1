//! Safetensors files with a kind, a format version and a checksum, as JSON under one metadata key.

use crate::model::{Array, Weights};
use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The newest format that this version reads, and the one that it writes.
pub const FORMAT: u32 = 2;
const KEY: &str = "cifar";
/// The bytes that precede the checksum in the header's escaped JSON.
const CHECKSUM_PREFIX: &[u8] = br#"{\"checksum\":\""#;
const BLANK_CHECKSUM: &str = "00000000";

/// A format newer than [`FORMAT`]. Unlike corruption, it causes no fallback to the previous checkpoint.
#[derive(Debug)]
pub struct NewerFormat(u64);

impl std::fmt::Display for NewerFormat {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "it has format {}, which is newer than this version's {FORMAT}; upgrade cifar", self.0)
    }
}

/// An intact file of this kind, where another kind was expected.
#[derive(Debug)]
pub struct OtherKind(pub String);

impl std::fmt::Display for OtherKind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "it is a {}", self.0)
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    /// CRC-32 of the whole file with these digits set to zero. It must stay the first field.
    checksum: String,
    format: u32,
    kind: String,
    content: T,
}

pub fn encode<'a>(
    kind: &str,
    content: &impl Serialize,
    tensors: impl IntoIterator<Item = (String, &'a Array)>,
) -> Result<Vec<u8>> {
    let envelope = Envelope { checksum: BLANK_CHECKSUM.into(), format: FORMAT, kind: kind.into(), content };
    let view = |(name, array): (String, &'a Array)| {
        Ok((name, TensorView::new(Dtype::F32, array.shape.clone(), bytemuck::cast_slice(&array.values))?))
    };
    let views: Vec<_> = tensors.into_iter().map(view).collect::<Result<_>>()?;
    let mut bytes = safetensors::serialize(views, Some([(KEY.into(), serde_json::to_string(&envelope)?)].into()))?;
    let (offset, checksum) = compute_checksum(&bytes).context("the header has no checksum field")?;
    bytes[offset..][..checksum.len()].copy_from_slice(checksum.as_bytes());
    Ok(bytes)
}

/// `upgrade` receives the file's format, and converts the header's `content` to the current one.
pub fn decode<T: DeserializeOwned>(
    kind: &str,
    bytes: &[u8],
    upgrade: fn(u32, &mut serde_json::Value) -> Result<()>,
) -> Result<(T, Weights)> {
    let convert_error = |error| anyhow!("it is truncated, damaged or not a safetensors file ({error})");
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(convert_error)?;
    let Some(json) = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY)) else {
        bail!("it is a foreign safetensors file, not written by cifar");
    };
    let json: serde_json::Value = serde_json::from_str(json).context("its header is damaged")?;
    if let Some(format) = json["format"].as_u64().filter(|&format| format > FORMAT.into()) {
        bail!(NewerFormat(format));
    }
    let mut envelope: Envelope<serde_json::Value> = serde_json::from_value(json).context("its header is damaged")?;
    ensure!(
        compute_checksum(bytes).is_some_and(|(_, sum)| sum == envelope.checksum),
        "it is damaged: the checksum does not match"
    );
    if envelope.kind != kind {
        return Err(anyhow!(OtherKind(envelope.kind)).context(format!("it is not a {kind}")));
    }
    upgrade(envelope.format, &mut envelope.content).context("its header is incomplete")?;

    let array = |(name, view): (&str, TensorView)| {
        ensure!(view.dtype() == Dtype::F32, "its tensor {name} is not f32");
        Ok((name.to_owned(), Array { shape: view.shape().into(), values: bytemuck::pod_collect_to_vec(view.data()) }))
    };
    let tensors = SafeTensors::deserialize(bytes).map_err(convert_error)?.iter().map(array).collect::<Result<_>>()?;
    Ok((serde_json::from_value(envelope.content).context("its header is incomplete")?, tensors))
}

/// Whether `path` is an intact safetensors file that is neither a model nor a checkpoint of cifar.
pub fn is_foreign_tensor_file(path: &std::path::Path) -> bool {
    let read_header = || Some(SafeTensors::read_metadata(&std::fs::read(path).ok()?).ok()?.1);
    path.is_file() && read_header().is_some_and(|header| header.metadata().iter().all(|keys| !keys.contains_key(KEY)))
}

/// The byte offset of the stored checksum, and its expected value.
fn compute_checksum(bytes: &[u8]) -> Option<(usize, String)> {
    let offset =
        bytes.windows(CHECKSUM_PREFIX.len()).position(|window| window == CHECKSUM_PREFIX)? + CHECKSUM_PREFIX.len();
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&bytes[..offset]);
    hasher.update(BLANK_CHECKSUM.as_bytes());
    hasher.update(bytes.get(offset + BLANK_CHECKSUM.len()..)?);
    Some((offset, format!("{:08x}", hasher.finalize())))
}
