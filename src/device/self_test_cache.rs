//! Remembers passed self-tests in the user's cache directory, as a small file for each.

use super::{Job, Workload};
use crate::backend::gpu::Adapter;
use crate::config::Precision;
use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};
use std::path::PathBuf;

/// The record for one adapter, driver, program, network and batch size.
pub struct CacheEntry {
    /// `None` if the user has no cache directory.
    path: Option<PathBuf>,
}

impl CacheEntry {
    pub fn new(adapter: &Adapter, job: Job, preferred: Precision) -> Self {
        // A rebuilt program may have other shaders under the same version.
        let executable = std::env::current_exe().and_then(std::fs::metadata).ok();
        let build = executable.map(|file| (file.len(), file.modified().ok()));
        let (graph, input_size) = job.workload.describe_network();
        let device = (&adapter.name, adapter.api, &adapter.driver);
        // Tiles depend on the batch size. Rounding it lets `predict` reuse a record for any similar number of files.
        let network = (graph, input_size, job.batch_size.next_power_of_two());
        let mut key =
            Sha256::new_with_prefix(format!("{:?}", (device, env!("CARGO_PKG_VERSION"), build, network, preferred)));
        // Whether f16 suffices for inference depends on the weights.
        if let Workload::Inference(model) = job.workload {
            model
                .weights
                .values()
                .for_each(|array| key.update(crc32fast::hash(bytemuck::cast_slice(&array.values)).to_le_bytes()));
        }
        let directory =
            etcetera::choose_base_strategy().ok().map(|base| base.cache_dir().join("cifar").join("self-tests"));
        Self { path: directory.map(|directory| directory.join(crate::dataset::hex(&key.finalize()))) }
    }

    /// The precision that was selected, if the self-test has passed before.
    pub fn read(&self) -> Option<Precision> {
        serde_json::from_slice(&std::fs::read(self.path.as_ref()?).ok()?).ok()
    }

    /// A record that cannot be written, or is cut short, only means that the self-test runs again.
    pub fn write(&self, precision: Precision) {
        if let Some((path, directory)) = self.path.as_ref().and_then(|path| Some((path, path.parent()?))) {
            let _ =
                std::fs::create_dir_all(directory).and_then(|()| std::fs::write(path, serde_json::to_vec(&precision)?));
        }
    }
}
