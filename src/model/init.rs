//! The weights that training starts from.

use super::weights::{Array, Weights};
use crate::graph::{Graph, Init, ParamSpec};
use crate::models::Architecture;
use crate::random::{Random, RandomStream};

/// A function of the seed alone.
pub fn initialise_weights(architecture: &Architecture, class_count: usize, seed: u64) -> Weights {
    initialise_graph(&architecture.build_graph(class_count), seed)
}

pub fn initialise_graph(graph: &Graph, seed: u64) -> Weights {
    let params = graph.params.iter().map(|param| (param.name.clone(), initialise_param(param, seed)));
    let statistics = graph.statistics.iter().map(|statistic| {
        (statistic.name.clone(), Array::from_fn(vec![statistic.range.len()], |_| statistic.initial_value))
    });
    params.chain(statistics).collect()
}

fn initialise_param(ParamSpec { shape, init, random_stream, .. }: &ParamSpec, seed: u64) -> Array {
    let mut random = Random::new(RandomStream::Weights, &[seed, *random_stream]);
    Array::from_fn(shape.clone(), |index| match *init {
        Init::Constant(value) => value,
        Init::Uniform(limit) => random.sample_symmetric(limit),
        Init::Dirac => {
            let (in_channels, kernel_area, out_channels) = (shape[0], shape[1] * shape[2], shape[3]);
            let (row, out_channel) = (index / out_channels, index % out_channels);
            let noise = random.sample_symmetric(((kernel_area * in_channels) as f32).sqrt().recip());
            if out_channel < in_channels {
                f32::from(row == out_channel * kernel_area + kernel_area / 2)
            } else {
                noise
            }
        }
    })
}
