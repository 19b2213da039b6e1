//! Decides which feature maps are stored, and which are recomputed whenever a kernel loads them.

use crate::graph::{Affine, Conv2d, Graph, Op, Pointwise, TensorId, Window};

/// Every field is indexed by [`TensorId`].
pub struct Fusion {
    /// The index of the buffer that holds the feature map, or `None` if it is recomputed.
    pub buffer_indices: Vec<Option<usize>>,
    /// How many operands read the feature map, the head's included.
    pub consumer_counts: Vec<usize>,
}

impl Fusion {
    /// A backward pass needs every stored map. Without `keep_all`, a buffer is reused after its last reader.
    pub fn new(graph: &Graph, keep_all: bool) -> Self {
        let tensor_count = graph.nodes.len() + 1;
        let consumer_counts = graph.count_consumers();
        let is_stored = find_stored_maps(graph, &consumer_counts);
        // The last node that reads each map, directly or through maps that are recomputed.
        let mut last_readers = vec![0; tensor_count];
        last_readers[graph.head.input.0] = tensor_count;
        for (TensorId(output), op) in graph.list_nodes().rev() {
            let reader = if is_stored[output] { output } else { last_readers[output] };
            op.inputs().for_each(|input| last_readers[input.0] = reader.max(last_readers[input.0]));
        }

        let mut occupants: Vec<usize> = Vec::new();
        let mut assign_buffer = |tensor: usize| {
            let free = occupants.iter().position(|&occupant| !keep_all && last_readers[occupant] < tensor);
            match free {
                Some(index) => occupants[index] = tensor,
                None => occupants.push(tensor),
            }
            free.unwrap_or(occupants.len() - 1)
        };
        let buffer_indices = (0..tensor_count).map(|tensor| is_stored[tensor].then(|| assign_buffer(tensor))).collect();
        Self { buffer_indices, consumer_counts }
    }
}

/// Convolutions and pools store their outputs. An [`Operand`](super::operand::Operand) evaluates a
/// pointwise operation on load, if its input is stored and its residual is at most one pointwise
/// operation, with no residual of its own, away from a stored map.
fn find_stored_maps(graph: &Graph, consumer_counts: &[usize]) -> Vec<bool> {
    let mut is_stored = vec![false; graph.nodes.len() + 1];
    for (output, op) in graph.list_nodes() {
        let Op::Pointwise(Pointwise { input, affine, residual, .. }) = *op else {
            is_stored[output.0] = true;
            continue;
        };
        // A 2x2 convolution of the images with a bias costs less to recompute than to store.
        let is_stem = matches!(affine, Affine::Bias(_))
            && residual.is_none()
            && consumer_counts[input.0] == 1
            && matches!(
                graph.get_producer(input),
                Some(Op::Conv2d(Conv2d {
                    input: TensorId::INPUT,
                    window: Window { kernel_size: 2, stride: 1, padding: 0 },
                    fused_max_pool: false,
                    ..
                }))
            );
        is_stored[input.0] = !is_stem;
        if let Some(residual) = residual {
            is_stored[residual.0] |= !matches!(
                graph.get_producer(residual),
                Some(Op::Pointwise(Pointwise { input, residual: None, .. })) if is_stored[input.0]
            );
        }
    }
    is_stored
}
