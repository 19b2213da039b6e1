//! The library's public interface. It prints nothing.

mod images;
mod loader;
mod model;
pub mod nn;
mod training;

pub use images::{LabelledImages, Pixels};
pub use loader::{Batch, DataLoader};
pub use model::{Evaluation, Model};
pub use training::{EpochReport, Observer, Trainer, train};
