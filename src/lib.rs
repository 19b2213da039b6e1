//! Trains CIFAR-10 image classifiers in minutes, and classifies images with them.
//!
//! [`train`] writes a run directory from [`Settings`]; [`Model`] loads its result and classifies pixels
//! in memory. [`Trainer`] adds progress, cancellation and images in memory. For a training loop of your own,
//! [`nn`] has the networks as a Burn module, and [`DataLoader`] the data. Errors are [`anyhow::Error`]s that name the cause and the remedy; those caused by the
//! caller's settings or arguments hold a [`UsageError`].
//!
//! The default features are `cli`, the program with its reports, and `gpu`. The kernels depend on
//! the compiler's optimisation, so a dependent crate needs this in its `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package.cifar]
//! opt-level = 3
//! debug-assertions = false
//! overflow-checks = false
//! ```
#![warn(missing_docs)]
// Some shared code serves only the program or only the GPU.
#![cfg_attr(not(all(feature = "cli", feature = "gpu")), allow(dead_code, unused_imports))]

mod api;
#[cfg(feature = "cli")]
mod audit;
mod backend;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod config;
mod dataset;
mod device;
mod error;
mod export;
mod files;
mod graph;
mod infer;
mod memory;
mod model;
mod models;
mod monitor;
mod optim;
mod pretrained;
mod random;
#[cfg(test)]
#[path = "backend/reference.rs"]
mod reference;
#[cfg(feature = "cli")]
mod report;
mod run;
mod train;

pub use api::{
    Batch, DataLoader, EpochReport, Evaluation, LabelledImages, Model, Observer, Pixels, Trainer, nn, train,
};
/// The version of Burn that [`nn`] and [`DataLoader`] use.
pub use burn;
pub use config::Settings;
pub use dataset::split::Split;
pub use device::BackendChoice;
pub use error::UsageError;
pub use infer::Prediction;
pub use run::Summary;
pub use train::Interrupted;
