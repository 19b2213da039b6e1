//! VGG-11 with batch norm and a single linear layer, as is usual for CIFAR.

use super::{BuildOptions, Violation};
use crate::graph::{Graph, GraphBuilder, TensorId, Window};

pub(super) fn build(options: &BuildOptions) -> Result<Graph, Violation> {
    let (mut net, mut x) = (GraphBuilder::default(), TensorId::INPUT);
    for (stage, (width, layer_count)) in [(64, 1), (128, 1), (256, 2), (512, 2), (512, 2)].into_iter().enumerate() {
        for layer in 0..layer_count {
            x = net.conv2d(&format!("stage{stage}.conv{layer}"), x, width, Window::padded(3, 1));
            x = net.batch_norm(&format!("stage{stage}.bn{layer}"), x).activate(options.architecture.activation);
        }
        x = net.max_pool2d(x, Window { kernel_size: 2, stride: 2, padding: 0 });
    }
    Ok(net.finish_with_linear("fc", x, options.class_count))
}
