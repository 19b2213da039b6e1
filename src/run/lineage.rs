//! Which images of a data set a model has seen: those that its header lists, and copies that `signatures.bin` reveals.

use super::directory::{MODEL, SIGNATURES};
use super::{ModelCard, RunDirectory, TrainedImages, migrate};
use crate::dataset::{Dataset, Signature};
use anyhow::Result;
use std::path::Path;

/// What the model at `model_path` and its ancestors were trained on, including the near-duplicates in `dataset`.
pub fn find_trained_images(card: &ModelCard, model_path: &Path, dataset: &Dataset) -> TrainedImages {
    let mut trained_images = migrate::recover_trained_images(card, model_path, dataset);
    // The model's own data holds the originals, and groups their copies with them.
    if dataset.fingerprint != card.data.fingerprint {
        trained_images.ids = trained_images.ids.union(&dataset.find_copies(&read_signatures(model_path)));
    }
    trained_images
}

/// Empty for a model outside its run directory, of format 1, or trained only on published data.
fn read_signatures(model_path: &Path) -> Vec<Signature> {
    let directory = model_path.parent().filter(|_| model_path.ends_with(MODEL));
    let directory = directory.map_or_else(|| RunDirectory::for_model(model_path), RunDirectory::new);
    let bytes = std::fs::read(directory.path.join(SIGNATURES)).unwrap_or_default();
    bytes.chunks_exact(size_of::<Signature>()).map(bytemuck::pod_read_unaligned).collect()
}

/// Stores the `signatures` of `run`'s training images, with those of the model at `init_path`.
pub fn write_signatures(run: &RunDirectory, mut signatures: Vec<Signature>, init_path: Option<&Path>) -> Result<()> {
    signatures.extend(init_path.into_iter().flat_map(read_signatures));
    let records = std::collections::BTreeSet::from_iter(signatures.iter().map(bytemuck::bytes_of));
    if records.is_empty() {
        return Ok(());
    }
    crate::files::write_atomically(&run.path.join(SIGNATURES), &Vec::from_iter(records).concat())
}
