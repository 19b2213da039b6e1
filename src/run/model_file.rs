//! `model.safetensors`: the weights, and all else that prediction needs.

use super::{Checkpoint, migrate, tensor_file};
use crate::config::Architecture;
use crate::dataset::augment::Framing;
use crate::dataset::split::SplitVersion;
use crate::dataset::{ImageIdSet, LoadOptions, Normalisation, Preprocessing};
use crate::model::{Weights, list_tensor_shapes};
use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use std::path::Path;

const KIND: &str = "model";
/// The metadata key of an exported state dict. Its JSON has the [`ModelCard`] as `card`.
pub const EXPORT_METADATA_KEY: &str = "cifar_export";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelCard {
    pub architecture: Architecture,
    pub classes: Vec<String>,
    /// The input's width and height, in pixels.
    pub size: usize,
    pub preprocessing: Preprocessing,
    pub normalisation: Normalisation,
    /// Whether test-time augmentation may mirror.
    pub mirror: bool,
    pub calibration: Option<Calibration>,
    pub data: Provenance,
}

/// Softmax temperatures, for a single view and for test-time augmentation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    pub temperature: f64,
    pub temperature_tta: f64,
    /// An image whose single view has a higher confidence than this gets no other views.
    pub tta_threshold: f64,
}

/// Enough to recognise the training data and split it again. It holds no path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// The name of a built-in source.
    pub source: Option<String>,
    pub fingerprint: String,
    pub validation: usize,
    pub split_seed: u64,
    pub split_version: SplitVersion,
    /// In a checkpoint, only what the run's `--init` ancestors were trained on. `None` for a model of format 1.
    pub trained_images: Option<TrainedImages>,
    /// Identifies the weights that the run started from, under `--init`.
    pub init_fingerprint: Option<String>,
}

/// The images that a model and its `--init` ancestors were trained on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainedImages {
    pub ids: ImageIdSet,
    /// Whether one of those models has format 1, and its images could not be recovered.
    pub is_incomplete: bool,
}

impl TrainedImages {
    pub fn union(&self, ids: &ImageIdSet) -> Self {
        Self { ids: self.ids.union(ids), is_incomplete: self.is_incomplete }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ModelFile {
    pub card: ModelCard,
    pub weights: Weights,
}

impl ModelCard {
    /// 1 for an uncalibrated model.
    pub fn temperature(&self, tta: bool) -> f64 {
        self.calibration
            .map_or(1.0, |calibration| if tta { calibration.temperature_tta } else { calibration.temperature })
    }

    /// 1 for an uncalibrated model, whose confidence cannot tell which images need more views.
    pub fn tta_threshold(&self) -> f64 {
        self.calibration.map_or(1.0, |calibration| calibration.tta_threshold)
    }

    pub fn get_framing(&self) -> Framing {
        self.preprocessing.get_framing(self.size)
    }

    /// Whether a source gives the same data set for this model as for `other`.
    pub fn loads_data_like(&self, other: &Self) -> bool {
        let get_key = |card: &Self| {
            (card.preprocessing, card.classes.clone(), card.data.split_version, card.data.fingerprint.clone())
        };
        get_key(self) == get_key(other)
    }

    /// Loads images as this model's own were loaded.
    pub fn get_load_options(&self) -> LoadOptions<'_> {
        let (model_classes, version) = (&self.classes[..], self.data.split_version);
        LoadOptions { fits_value_range: false, model_classes, version, ..LoadOptions::new(self.preprocessing) }
    }

    /// Validates the header, and the names and shapes of `weights`.
    pub fn check(&self, weights: &Weights) -> Result<()> {
        self.architecture.validate(self.size).map_err(|(key, rule)| anyhow!("its header is invalid: {key} {rule}"))?;
        ensure!(self.preprocessing.is_valid(), "its header has an invalid preprocessing");
        let positive =
            self.normalisation.std.map(f64::from).into_iter().chain([true, false].map(|tta| self.temperature(tta)));
        ensure!(
            self.classes.len() >= 2,
            "its header lists {} classes, but at least 2 are required",
            self.classes.len()
        );
        ensure!(
            positive.into_iter().all(|value| value > 0.0),
            "its header has a non-positive normalisation.std or temperature"
        );
        for (name, shape) in list_tensor_shapes(&self.architecture, self.classes.len()) {
            ensure!(
                weights.get(&name).is_some_and(|array| array.shape == shape),
                "its tensor {name} is missing or not of shape {shape:?}"
            );
        }
        Ok(())
    }
}

impl ModelFile {
    pub fn encode(&self) -> Result<Vec<u8>> {
        tensor_file::encode(KIND, &self.card, self.weights.iter().map(|(name, array)| (name.clone(), array)))
    }

    /// Reads a model, or the model so far of a checkpoint.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (card, weights): (ModelCard, _) = match tensor_file::decode(KIND, bytes, migrate::upgrade_model_header) {
            Err(error) if error.is::<tensor_file::OtherKind>() => return Ok(Checkpoint::decode(bytes)?.to_model()),
            result => result?,
        };
        card.check(&weights)?;
        Ok(Self { card, weights })
    }

    /// Opens a model file, or the one in a run directory.
    pub fn open(path: &Path) -> Result<Self> {
        let file = if path.is_dir() { super::RunDirectory::new(path).find_model_path()? } else { path.into() };
        let model = std::fs::read(&file).map_err(anyhow::Error::from).and_then(|bytes| Self::decode(&bytes));
        model.with_context(|| format!("cannot open the model {}", file.display()))
    }
}
