//! Writes a model for other frameworks.

mod onnx;
mod onnx_resize;
mod proto;
mod state_dict;

pub use onnx::{describe_preprocessing, to_onnx};
pub use state_dict::{is_exported_state_dict, to_state_dict};

use crate::graph::{BatchNorm, Graph};
use crate::model::{Array, Weights};

/// The scale, bias, running mean and running variance of `norm`. The scale is 1 if it has no learned one.
fn collect_norm_tensors(graph: &Graph, weights: &Weights, norm: BatchNorm) -> [Array; 4] {
    let get_param = |id| weights[&graph.param(id).name].clone();
    let bias = get_param(norm.bias);
    let [mean, variance] = graph.get_statistics(norm).map(|statistic| weights[&statistic.name].clone());
    [norm.scale.map_or_else(|| Array::from_fn(bias.shape.clone(), |_| 1.0), get_param), bias, mean, variance]
}
