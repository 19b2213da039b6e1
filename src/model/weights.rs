//! A network's tensors by name, independent of any device.

use super::Network;
use crate::backend::{Engine, PendingRead};
use crate::graph::{Graph, ParamRole};
use crate::models::Architecture;
use anyhow::Result;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Array {
    pub fn from_fn(shape: Vec<usize>, get_value: impl FnMut(usize) -> f32) -> Self {
        Self { values: (0..shape.iter().product()).map(get_value).collect(), shape }
    }

    /// From the stored layout, whose output channels come last, to PyTorch's.
    pub fn move_last_axis_first(&self) -> Self {
        self.rotate_axes(self.shape.len() - 1)
    }

    pub fn move_first_axis_last(&self) -> Self {
        self.rotate_axes(1)
    }

    /// Moves the first `axis_count` axes behind the others.
    fn rotate_axes(&self, axis_count: usize) -> Self {
        let (leading, trailing) = self.shape.split_at(axis_count);
        let stride: usize = trailing.iter().product();
        let values = (0..stride).flat_map(|start| self.values[start..].iter().step_by(stride).copied()).collect();
        Self { shape: [trailing, leading].concat(), values }
    }
}

pub type Weights = BTreeMap<String, Array>;

/// The name and shape of each parameter and each running statistic.
pub fn list_tensor_shapes(architecture: &Architecture, class_count: usize) -> Vec<(String, Vec<usize>)> {
    let Graph { params, statistics, .. } = architecture.build_graph(class_count);
    let statistics = statistics.into_iter().map(|statistic| (statistic.name, vec![statistic.range.len()]));
    params.into_iter().map(|param| (param.name, param.shape)).chain(statistics).collect()
}

/// The columns of the head's weight.
pub fn count_classes(architecture: &Architecture, weights: &Weights) -> usize {
    let graph = architecture.build_graph(1);
    weights[&graph.param(graph.head.weight).name].shape[1]
}

/// Removes the tensors whose shapes depend on the classes.
pub fn remove_head(architecture: &Architecture, weights: &mut Weights) {
    for param in architecture.build_graph(1).params.iter().filter(|param| param.role == ParamRole::Head) {
        weights.remove(&param.name);
    }
}

impl Network {
    /// `weights` must have the tensors of [`list_tensor_shapes`].
    pub fn new(engine: &Engine, architecture: &Architecture, weights: Weights) -> Self {
        let class_count = count_classes(architecture, &weights);
        Self::from_graph(engine, Arc::new(architecture.build_graph(class_count)), weights)
    }

    /// `weights` must have every tensor of `graph`.
    pub fn from_graph(engine: &Engine, graph: Arc<Graph>, mut weights: Weights) -> Self {
        let mut flatten = |names: Vec<&String>, len: usize| {
            let mut values = Vec::with_capacity(len);
            for name in names {
                values.extend(weights.remove(name).expect("stored weights are checked when they are read").values);
            }
            // A graph without batch norm has one unused statistic.
            values.resize(len, 0.0);
            engine.create_tensor(values, [len])
        };
        let params = flatten(graph.params.iter().map(|param| &param.name).collect(), graph.param_len());
        let running_statistics =
            flatten(graph.statistics.iter().map(|spec| &spec.name).collect(), graph.statistics_len());
        Self { graph, params, running_statistics }
    }

    /// The same network with an identity matrix as its head, so that its outputs are the pooled features.
    pub fn to_feature_extractor(&self, engine: &Engine) -> Result<Self> {
        let (mut graph, mut weights) = (Graph::clone(&self.graph), self.to_weights(engine)?);
        // The head's parameters are the last.
        graph.params.truncate(graph.head.weight.0 + 1);
        (graph.head.bias, graph.head.divisor) = (None, 1.0);
        let head = &mut graph.params[graph.head.weight.0];
        let feature_count = head.shape[0];
        head.shape = vec![feature_count; 2];
        let identity = Array::from_fn(head.shape.clone(), |index| f32::from(index % (feature_count + 1) == 0));
        weights.insert(head.name.clone(), identity);
        Ok(Self::from_graph(engine, Arc::new(graph), weights))
    }

    pub fn to_weights(&self, engine: &Engine) -> Result<Weights> {
        self.start_read(engine)()
    }

    /// Queues a copy of the tensors as they are now.
    pub fn start_read<'a>(&self, engine: &'a Engine) -> PendingRead<'a, Weights> {
        let (graph, wait) =
            (self.graph.clone(), engine.start_read(vec![self.params.clone(), self.running_statistics.clone()]));
        Box::new(move || {
            let values = wait()?;
            let (params, statistics) = values.split_at(graph.param_len());
            let params = graph.params.iter().map(|param| (&param.name, param.shape.clone(), &params[param.range()]));
            let statistics = graph
                .statistics
                .iter()
                .map(|spec| (&spec.name, vec![spec.range.len()], &statistics[spec.range.clone()]));
            Ok(params
                .chain(statistics)
                .map(|(name, shape, values)| (name.clone(), Array { shape, values: values.into() }))
                .collect())
        })
    }
}
