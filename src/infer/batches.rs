//! Runs a network over views of images, a batch at a time.

use super::Logits;
use crate::backend::{DeviceDataset, Engine, PendingRead};
use crate::dataset::augment::{AugmentParams, Framing};
use crate::dataset::{Images, Normalisation};
use crate::model::Network;
use anyhow::Result;
use std::collections::VecDeque;

/// Pixels in a batch. On a CPU, 768 views of 32x32 amortise the weight transforms; a GPU needs more for occupancy.
const CPU_BATCH_PIXELS: usize = 768 * 32 * 32;
const GPU_BATCH_PIXELS: usize = 2048 * 32 * 32;
/// Batches that a GPU may have queued, so that it computes one while the next is uploaded.
const BATCHES_IN_FLIGHT: usize = 3;

#[derive(Clone, Copy)]
pub enum ImageSource<'a> {
    /// Already on the engine's device.
    Resident(&'a DeviceDataset<'a>),
    /// In main memory. A GPU receives only the images that it classifies.
    Host(&'a Images, Normalisation),
}

/// The batch size for views of `size` by `size` pixels.
pub fn count_batch_views(is_gpu: bool, size: usize) -> usize {
    ((if is_gpu { GPU_BATCH_PIXELS } else { CPU_BATCH_PIXELS }) / (size * size)).max(1)
}

/// Logits that a device is still computing.
pub struct PendingLogits<'a> {
    batches: VecDeque<PendingRead<'a>>,
    logits: Logits,
}

/// Queues the plain views of the images at `indices`.
pub fn start_logits<'a>(
    engine: &'a Engine,
    network: &Network,
    source: ImageSource,
    framing: Framing,
    indices: &[usize],
) -> Result<PendingLogits<'a>> {
    start_view_logits(
        engine,
        network,
        source,
        framing,
        &Vec::from_iter(indices.iter().copied().map(AugmentParams::identity)),
    )
}

/// Queues `views`, each cropped as `framing` says, and waits for all but the last few batches.
/// No view's logits depend on the others.
pub(super) fn start_view_logits<'a>(
    engine: &'a Engine,
    network: &Network,
    source: ImageSource,
    framing: Framing,
    views: &[AugmentParams],
) -> Result<PendingLogits<'a>> {
    let logits = Logits { classes: network.graph.class_count(), values: Vec::new() };
    let (mut pending, size) = (PendingLogits { batches: VecDeque::new(), logits }, framing.input_size);
    for batch in views.chunks(count_batch_views(engine.as_cpu().is_none(), size)) {
        let batch =
            &Vec::from_iter(batch.iter().map(|&view| AugmentParams { crop: framing.get_central_crop(), ..view }));
        let images = match source {
            ImageSource::Resident(device_dataset) => device_dataset.render_batch(batch, size),
            ImageSource::Host(images, normalisation) => engine.render_from_host(images, normalisation, batch, size),
        };
        pending.batches.push_back(engine.start_read(vec![engine.submit_work(|| network.infer(engine, images))]));
        pending.collect_batches(BATCHES_IN_FLIGHT - 1)?;
    }
    Ok(pending)
}

impl PendingLogits<'_> {
    /// Waits for the oldest batches until `pending_count` remain.
    fn collect_batches(&mut self, pending_count: usize) -> Result<()> {
        for wait in self.batches.drain(..self.batches.len().saturating_sub(pending_count)) {
            self.logits.values.extend(wait()?);
        }
        Ok(())
    }

    pub fn wait(mut self) -> Result<Logits> {
        self.collect_batches(0)?;
        Ok(self.logits)
    }
}
