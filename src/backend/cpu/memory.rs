//! Estimates the memory that training takes on the CPU.

use super::Cpu;
use super::kernels::{ConvShape, Fusion};
use crate::graph::{Graph, INPUT_CHANNELS, MapShape, Op, TensorId};

/// Weights, velocity, average, gradient, temporaries and a checkpoint's two copies.
const PARAM_COPIES: f64 = 10.0;
/// The most channels in one vector, on any instruction set.
const MAX_LANES: usize = 16;

impl Cpu {
    pub(in crate::backend) fn estimate_training_bytes(&self, graph: &Graph, size: usize, batch_size: usize) -> f64 {
        let (shapes, fusion) = (graph.infer_shapes(size), Fusion::new(graph, true));
        let value_bytes = self.isa.value_bytes() as f64;
        let pad_channels = |shape: MapShape| shape.channels.next_multiple_of(MAX_LANES) as f64;
        let stored_shapes = shapes.iter().zip(&fusion.buffer_indices).filter(|(_, index)| index.is_some());
        let map_lens: Vec<_> = stored_shapes.map(|(&shape, _)| pad_channels(shape) * shape.area() as f64).collect();
        // Two gradients are live along a chain, and a third at a shortcut with a node of its own.
        let gradient_count = if fusion.consumer_counts.iter().any(|&count| count > 1) { 3.0 } else { 2.0 };
        let image_len = map_lens.iter().sum::<f64>() + gradient_count * map_lens.iter().copied().fold(0.0, f64::max);

        let estimate_scratch_bytes = |(output, op): (TensorId, &Op)| {
            let Op::Conv2d(conv) = op else { return 0.0 };
            let shape = ConvShape::new(conv, [shapes[conv.input.0], shapes[output.0]], batch_size);
            let gram_matrices = 16.0 * pad_channels(shape.output).powi(2);
            self.isa.estimate_scratch_bytes(shape) + gram_matrices
        };
        let scratch_bytes = graph.list_nodes().map(estimate_scratch_bytes).fold(0.0, f64::max);
        batch_size as f64 * (image_len * value_bytes + (4 * INPUT_CHANNELS * size * size) as f64)
            + PARAM_COPIES * 4.0 * graph.param_len() as f64
            + scratch_bytes
    }
}
