//! All that an exact resume needs. Random values are functions of the step, so no generator state is stored.

use super::{EpochRow, History, ModelCard, ModelFile, StepRow, migrate, tensor_file};
use crate::dataset::ImageIdSet;
use crate::model::{Array, Weights};
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

const KIND: &str = "checkpoint";
const STEPS: &str = "steps";
const SAMPLER_TENSORS: [&str; 3] = ["errors", "visit_counts", "queue"];

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub model: ModelFile,
    /// For AdamW, the first moment.
    pub velocity: Weights,
    /// AdamW's, after the first step.
    pub second_moment: Option<Weights>,
    /// The running mean of the weights, once averaging has begun.
    pub average: Option<Weights>,
    pub history: History,
    /// The run's `config.toml` when it began.
    pub settings: String,
    /// Identifies the images that are trained on.
    pub train_fingerprint: String,
    /// Those images themselves. `None` in format 1.
    pub train_ids: Option<ImageIdSet>,
    /// `None` unless the run uses dynamic loss scaling.
    pub loss_scale: Option<LossScaleState>,
    /// `None` before the first step, and unless the run samples hard examples.
    pub sampler: Option<SamplerState>,
}

/// The state of hard-example sampling. Images are numbered within the training split.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplerState {
    /// For each image, 1 less the probability of its label at its last visit.
    pub errors: Vec<f32>,
    pub visit_counts: Vec<usize>,
    /// The images that remain of the current pass, which takes them from the end.
    pub queue: Vec<usize>,
}

impl SamplerState {
    /// Integers are stored as the bits of a `u32`, since an f32 is exact only up to 2^24.
    fn to_tensors(&self) -> Weights {
        let encode = |integers: &[usize]| integers.iter().map(|&integer| f32::from_bits(integer as u32)).collect();
        let columns: [Vec<f32>; 3] = [self.errors.clone(), encode(&self.visit_counts), encode(&self.queue)];
        let create_array = |values: Vec<f32>| Array { shape: vec![values.len()], values };
        SAMPLER_TENSORS.map(String::from).into_iter().zip(columns.map(create_array)).collect()
    }

    fn from_tensors(mut tensors: Weights) -> Result<Self> {
        let [Some(errors), Some(visit_counts), Some(queue)] = SAMPLER_TENSORS.map(|name| tensors.remove(name)) else {
            bail!("it lacks one of the sampler's tensors");
        };
        let decode = |array: Array| Vec::from_iter(array.values.into_iter().map(|value| value.to_bits() as usize));
        Ok(Self { errors: errors.values, visit_counts: decode(visit_counts), queue: decode(queue) })
    }
}

/// The state of dynamic loss scaling, for f16 training.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScaleState {
    pub scale: f32,
    /// Consecutive steps with finite gradients since `scale` last changed.
    pub finite_step_count: u32,
}

#[derive(Serialize, Deserialize)]
struct Header {
    card: ModelCard,
    started: f64,
    epochs: Vec<EpochRow>,
    settings: String,
    train_fingerprint: String,
    train_ids: Option<ImageIdSet>,
    loss_scale: Option<LossScaleState>,
}

impl Checkpoint {
    /// The uncalibrated model that the run would have if it ended here.
    pub fn to_model(&self) -> ModelFile {
        let mut card = self.model.card.clone();
        let inherited_images = card.data.trained_images.unwrap_or_default();
        card.data.trained_images = self.train_ids.as_ref().map(|ids| inherited_images.union(ids));
        ModelFile { card, weights: self.average.as_ref().unwrap_or(&self.model.weights).clone() }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let History { started, steps, epochs } = &self.history;
        let header = Header {
            card: self.model.card.clone(),
            started: *started,
            epochs: epochs.clone(),
            settings: self.settings.clone(),
            train_fingerprint: self.train_fingerprint.clone(),
            train_ids: self.train_ids.clone(),
            loss_scale: self.loss_scale,
        };
        let values = steps.iter().flat_map(|step| [step.loss, step.accuracy, step.lr, step.seconds]).collect();
        let steps = Array { shape: vec![steps.len(), 4], values };
        let sampler = self.sampler.as_ref().map(SamplerState::to_tensors);
        let groups = [
            ("weights", Some(&self.model.weights)),
            ("velocity", Some(&self.velocity)),
            ("second_moment", self.second_moment.as_ref()),
            ("average", self.average.as_ref()),
            ("sampler", sampler.as_ref()),
        ];
        let tensors = groups.into_iter().flat_map(|(group, weights)| {
            weights.into_iter().flatten().map(move |(name, array)| (format!("{group}.{name}"), array))
        });
        tensor_file::encode(KIND, &header, tensors.chain([(STEPS.into(), &steps)]))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (Header { card, started, epochs, settings, train_fingerprint, train_ids, loss_scale }, mut tensors) =
            tensor_file::decode(KIND, bytes, migrate::upgrade_checkpoint_header)?;
        let steps = tensors.remove(STEPS).context("it has no record of its steps")?;
        let steps = steps
            .values
            .as_chunks()
            .0
            .iter()
            .map(|&[loss, accuracy, lr, seconds]| StepRow { loss, accuracy, lr, seconds })
            .collect();
        let mut group = |prefix: &str| -> Weights {
            tensors
                .extract_if(.., |name, _| name.starts_with(prefix))
                .map(|(name, array)| (name[prefix.len()..].into(), array))
                .collect()
        };
        let (weights, velocity) = (group("weights."), group("velocity."));
        let [average, second_moment, sampler] = ["average.", "second_moment.", "sampler."]
            .map(|prefix| Some(group(prefix)).filter(|tensors| !tensors.is_empty()));
        [&weights, &velocity]
            .into_iter()
            .chain(&average)
            .chain(&second_moment)
            .try_for_each(|weights| card.check(weights))?;
        Ok(Self {
            model: ModelFile { card, weights },
            velocity,
            second_moment,
            average,
            history: History { started, steps, epochs },
            settings,
            train_fingerprint,
            train_ids,
            loss_scale,
            sampler: sampler.map(SamplerState::from_tensors).transpose()?,
        })
    }
}
