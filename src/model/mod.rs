//! A network's tensors: on a device as a [`Network`], or by name as [`Weights`].

mod comparison;
#[cfg(test)]
pub mod conformance;
mod init;
mod weights;
mod whitening;

pub use comparison::compute_relative_error;
pub use init::{initialise_graph, initialise_weights};
pub use weights::{Array, Weights, count_classes, list_tensor_shapes, remove_head};
pub use whitening::fit_whitening_weight;

use crate::backend::{Engine, TrackedForward};
use crate::graph::Graph;
use burn::tensor::Tensor;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Network {
    pub graph: Arc<Graph>,
    /// Both are flat, in the layouts of `graph`, and without autodiff.
    pub params: Tensor<1>,
    pub running_statistics: Tensor<1>,
}

impl Network {
    /// Returns the logits, `[batch, classes]`, with batch norm on its running statistics.
    pub fn infer(&self, engine: &Engine, images: Tensor<4>) -> Tensor<2> {
        engine.infer(&self.graph, images, self.params.clone(), self.running_statistics.clone())
    }

    /// Runs on the batch's own statistics. `trainable` is indexed by [`ParamId`](crate::graph::ParamId).
    pub fn forward_tracked(&self, engine: &Engine, images: Tensor<4>, trainable: &[bool]) -> TrackedForward {
        engine.forward(&self.graph, images, self.params.clone(), self.running_statistics.clone(), trainable)
    }
}
