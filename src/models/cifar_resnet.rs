//! He et al.'s ResNets for CIFAR-10 (2015, section 4.2), with parameter-free shortcuts.

use super::resnet::add_basic_block;
use super::{BuildOptions, Violation};
use crate::graph::{Graph, GraphBuilder, TensorId, Window};

/// `DEPTH` is `6 * blocks_per_stage + 2`.
pub(super) fn build<const DEPTH: usize>(options: &BuildOptions) -> Result<Graph, Violation> {
    let (mut net, activation) = (GraphBuilder::default(), options.architecture.activation);
    let x = net.conv2d("conv1", TensorId::INPUT, 16, Window::padded(3, 1));
    let mut x = net.batch_norm("bn1", x).activate(activation);
    for (stage, width) in [16, 32, 64].into_iter().enumerate() {
        for block in 0..(DEPTH - 2) / 6 {
            let stride = if stage > 0 && block == 0 { 2 } else { 1 };
            let shortcut = if stride == 1 { x } else { net.subsample(x, stride, width) };
            x = add_basic_block(&mut net, &format!("layer{}.{block}", stage + 1), x, shortcut, stride, activation);
        }
    }
    Ok(net.finish_with_linear("fc", x, options.class_count))
}
