//! The run directory: every stored format. `docs/formats.md` describes them.

mod checkpoint;
mod directory;
mod group;
mod history;
pub mod lineage;
mod logs;
pub mod migrate;
mod model_file;
mod summary;
mod tensor_file;
mod tensorboard;
#[cfg(test)]
mod tests;

pub use checkpoint::{Checkpoint, LossScaleState, SamplerState};
pub use directory::RunDirectory;
pub use group::SeedGroup;
pub use history::{EpochRow, History, StepRow};
pub use logs::Logs;
pub use model_file::{Calibration, EXPORT_METADATA_KEY, ModelCard, ModelFile, Provenance, TrainedImages};
pub use summary::{Summary, compute_wilson_interval};
pub use tensor_file::is_foreign_tensor_file;
