//! Imports a ResNet-18 or ResNet-34 from safetensors with torchvision's tensor names, which timm shares.

use crate::config::{Activation, Architecture, Filter, ResizeMode, TUNED_WIDTHS};
use crate::dataset::{Normalisation, Preprocessing};
use crate::model::{Array, Weights, list_tensor_shapes};
use crate::run::{EXPORT_METADATA_KEY, ModelCard, ModelFile, Provenance, TrainedImages};
use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde::Deserialize;

const EXPECTED: &str = "Give a ResNet-18 or ResNet-34 from timm or torchvision";

/// The fields of `pretrained_cfg` in timm's `config.json`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(super) struct TimmPreprocessing {
    pub input_size: [usize; 3],
    pub interpolation: Filter,
    pub crop_pct: f64,
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl TimmPreprocessing {
    pub const TORCHVISION: Self = Self {
        input_size: [3, 224, 224],
        interpolation: Filter::Bilinear,
        crop_pct: 0.875,
        mean: [0.485, 0.456, 0.406],
        std: [0.229, 0.224, 0.225],
    };

    /// A `config.json` that is not timm's gives torchvision's values.
    pub fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct TimmConfig {
            pretrained_cfg: Option<TimmPreprocessing>,
        }
        let preprocessing = serde_json::from_str::<TimmConfig>(json)?.pretrained_cfg.unwrap_or(Self::TORCHVISION);
        ensure!((0.5..=1.0).contains(&preprocessing.crop_pct), "its crop_pct is not from 0.5 to 1");
        Ok(preprocessing)
    }
}

pub(super) fn import_resnet(bytes: &[u8], timm: TimmPreprocessing) -> Result<ModelFile> {
    let file = SafeTensors::deserialize(bytes).context("it is truncated, damaged or not a safetensors file")?;
    let get_shape = |name: &str| file.tensor(name).map(|view| view.shape().to_vec()).unwrap_or_default();
    let name = if get_shape("layer1.2.conv1.weight").is_empty() { "resnet18" } else { "resnet34" };
    let architecture = Architecture {
        name: name.into(),
        widths: TUNED_WIDTHS.into(),
        depth: 2,
        residual: false,
        activation: Activation::Relu,
        imagenet_stem: get_shape("conv1.weight") != [64, 3, 3, 3],
        layers: Vec::new(),
    };
    let exported_card = read_exported_card(bytes)?.filter(|card| card.architecture.name == name);
    // The classes of another framework's head have no names here, so it is always replaced.
    let class_count = exported_card.as_ref().map_or(2, |card| card.classes.len());
    let shapes = list_tensor_shapes(&architecture, class_count);
    let is_known =
        |tensor: &str| tensor.ends_with(".num_batches_tracked") || shapes.iter().any(|(name, _)| name == tensor);
    if let Some(tensor) = file.names().into_iter().filter(|tensor| !is_known(tensor)).min() {
        bail!("it has a tensor {tensor}, which {name} lacks. {EXPECTED}");
    }
    let mut weights = Weights::new();
    for (tensor, shape) in shapes {
        if tensor.starts_with("fc.") && exported_card.is_none() {
            weights.insert(tensor, Array::from_fn(shape, |_| 0.0));
            continue;
        }
        let view = file.tensor(&tensor).ok().with_context(|| format!("it has no tensor {tensor}. {EXPECTED}"))?;
        let expected = [&shape[shape.len() - 1..], &shape[..shape.len() - 1]].concat();
        ensure!(
            view.shape() == expected,
            "its tensor {tensor} has shape {:?}, not {expected:?}. {EXPECTED}",
            view.shape()
        );
        let values = convert_to_f32(&view).with_context(|| format!("its tensor {tensor} is not f32, f16 or bf16"))?;
        ensure!(values.iter().all(|value| value.is_finite()), "its tensor {tensor} is not finite");
        weights.insert(tensor, Array { shape: expected, values }.move_first_axis_last());
    }

    let size = timm.input_size[1];
    let card = exported_card.unwrap_or_else(|| ModelCard {
        architecture,
        classes: vec![String::new(); class_count],
        size,
        preprocessing: Preprocessing {
            filter: timm.interpolation,
            resize: ResizeMode::Crop,
            stored_size: (size as f64 / timm.crop_pct) as usize,
            ..Preprocessing::new(size)
        },
        normalisation: Normalisation { mean: timm.mean, std: timm.std },
        mirror: true,
        calibration: None,
        data: Provenance { trained_images: Some(TrainedImages::default()), ..Provenance::default() },
    });
    card.check(&weights)?;
    Ok(ModelFile { card, weights })
}

/// What `cifar export` stored with the tensors, which tells the images that they were trained on.
fn read_exported_card(bytes: &[u8]) -> Result<Option<ModelCard>> {
    #[derive(Deserialize)]
    struct Export {
        card: ModelCard,
    }
    let (_, header) = SafeTensors::read_metadata(bytes)?;
    let json = header.metadata().as_ref().and_then(|metadata| metadata.get(EXPORT_METADATA_KEY));
    let export =
        json.map(|json| serde_json::from_str::<Export>(json)).transpose().context("its metadata is damaged")?;
    Ok(export.map(|export| export.card))
}

fn convert_to_f32(view: &TensorView) -> Option<Vec<f32>> {
    let halves = view.data().as_chunks().0.iter();
    match view.dtype() {
        Dtype::F32 => Some(bytemuck::pod_collect_to_vec(view.data())),
        Dtype::F16 => Some(halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect()),
        Dtype::BF16 => Some(halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_tensor_sets_are_refused_with_the_remedy() {
        let mut rng = fastrand::Rng::with_seed(0);
        let names = ["conv1.weight", "bn1.bias", "layer1.2.conv1.weight", "layer1.0.conv3.weight", "fc.weight"];
        for _ in 0..50 {
            let zeros = [0; 4 * 81];
            let create_view = |name| {
                let shape: Vec<_> = (0..rng.usize(..5)).map(|_| rng.usize(..4)).collect();
                let len = 4 * shape.iter().product::<usize>();
                rng.bool().then(|| (name, TensorView::new(Dtype::F32, shape, &zeros[..len]).unwrap()))
            };
            let bytes =
                safetensors::serialize(Vec::from_iter(names.into_iter().filter_map(create_view)), None).unwrap();
            let error = import_resnet(&bytes, TimmPreprocessing::TORCHVISION).unwrap_err();
            assert!(error.to_string().ends_with(EXPECTED), "{error}");
            assert!(import_resnet(&bytes[..rng.usize(..bytes.len())], TimmPreprocessing::TORCHVISION).is_err());
        }
    }
}
