//! Inference for validation, `eval` and `predict`, with calibration and metrics.

mod batches;
mod calibration;
pub mod ensemble;
mod logits;
pub mod metrics;
mod prediction;
pub mod selection;
mod tta;

pub use batches::{ImageSource, PendingLogits, count_batch_views, start_logits};
pub use calibration::fit_temperature;
pub use logits::{Logits, softmax};
pub use metrics::{Bin, Metrics};
pub use prediction::{Prediction, UNSURE_THRESHOLD, format_confidence};
pub use tta::estimate_tta_views;

use crate::backend::{DeviceDataset, Engine};
use crate::dataset::Images;
use crate::model::Network;
use crate::monitor::{Monitor, NullMonitor};
use crate::run::{ModelCard, ModelFile};
use anyhow::Result;

/// A network, ready to classify.
#[derive(Debug)]
pub struct Classifier {
    pub engine: Engine,
    pub network: Network,
    pub card: ModelCard,
}

pub struct ViewLogits {
    pub single: Logits,
    /// The weighted mean over the views of test-time augmentation, or the single view where that is confident.
    pub tta: Option<Logits>,
}

impl ViewLogits {
    /// With test-time augmentation if it was asked for.
    pub fn best(&self) -> &Logits {
        self.tta.as_ref().unwrap_or(&self.single)
    }

    /// The metrics of the single view and of [`best`](Self::best), each at its temperature.
    pub fn compute_metrics(&self, labels: &[usize], card: &ModelCard) -> ViewMetrics {
        let compute = |logits, tta| Metrics::new(logits, labels, card.temperature(tta));
        ViewMetrics { single: compute(&self.single, false), best: compute(self.best(), self.tta.is_some()) }
    }
}

pub struct ViewMetrics {
    pub single: Metrics,
    /// With test-time augmentation, if that was computed.
    pub best: Metrics,
}

impl Classifier {
    pub fn new(engine: Engine, ModelFile { card, weights }: ModelFile) -> Self {
        Self { network: Network::new(&engine, &card.architecture, weights), engine, card }
    }

    /// Each image's `top` likeliest classes.
    pub fn predict(&self, images: &Images, tta: bool, top: usize) -> Result<Vec<Vec<Prediction<'_>>>> {
        let views = self.classify_all(images, tta)?;
        let create_prediction =
            |(class, confidence): (usize, f64)| Prediction { label: &self.card.classes[class], confidence };
        let select_top = |logits| {
            logits::rank_classes(logits, self.card.temperature(tta))
                .into_iter()
                .take(top)
                .map(create_prediction)
                .collect()
        };
        Ok(views.best().rows().map(select_top).collect())
    }

    /// A classifier whose logits are this one's pooled features.
    pub fn to_feature_extractor(&self) -> Result<Self> {
        let network = self.network.to_feature_extractor(&self.engine)?;
        Ok(Self { engine: self.engine.clone(), network, card: self.card.clone() })
    }

    pub fn classify_all(&self, images: &Images, tta: bool) -> Result<ViewLogits> {
        self.classify(images, &Vec::from_iter(0..images.count()), tta, &NullMonitor)
    }

    /// Images must be of the model's size.
    pub fn classify(&self, images: &Images, indices: &[usize], tta: bool, monitor: &dyn Monitor) -> Result<ViewLogits> {
        self.classify_from(ImageSource::Host(images, self.card.normalisation), indices, tta, monitor)
    }

    pub fn classify_resident(
        &self,
        device_dataset: &DeviceDataset,
        indices: &[usize],
        tta: bool,
        monitor: &dyn Monitor,
    ) -> Result<ViewLogits> {
        self.classify_from(ImageSource::Resident(device_dataset), indices, tta, monitor)
    }

    fn classify_from(
        &self,
        source: ImageSource,
        indices: &[usize],
        tta: bool,
        monitor: &dyn Monitor,
    ) -> Result<ViewLogits> {
        let Self { engine, network, .. } = self;
        let batch_size = count_batch_views(engine.as_cpu().is_none(), self.card.size);
        let create_logits = || Logits { classes: network.graph.class_count(), values: Vec::new() };
        let mut logits = ViewLogits { single: create_logits(), tta: tta.then(create_logits) };
        for chunk in indices.chunks(batch_size * engine.steps_in_flight()) {
            let single = start_logits(engine, network, source, self.card.get_framing(), chunk)?.wait()?;
            logits.single.values.extend(&single.values);
            if let Some(mean) = &mut logits.tta {
                mean.values.extend(self.apply_tta(source, chunk, single)?.values);
            }
            monitor.advance_task(chunk.len() as u64);
        }
        Ok(logits)
    }
}
