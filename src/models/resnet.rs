//! ResNet-18 and ResNet-34, with torchvision's tensor names.

use super::{BuildOptions, Violation};
use crate::graph::{Activation, Graph, GraphBuilder, TensorId, Window};

pub(super) fn build(options: &BuildOptions, block_counts: [usize; 4]) -> Result<Graph, Violation> {
    let (mut net, activation) = (GraphBuilder::default(), options.architecture.activation);
    let imagenet_stem = options.architecture.imagenet_stem;
    let x = net.conv2d(
        "conv1",
        TensorId::INPUT,
        64,
        if imagenet_stem { Window::padded(7, 2) } else { Window::padded(3, 1) },
    );
    let mut x = net.batch_norm("bn1", x).activate(activation);
    if imagenet_stem {
        x = net.max_pool2d(x, Window::padded(3, 2));
    }
    for (stage, block_count) in block_counts.into_iter().enumerate() {
        for block in 0..block_count {
            let name = format!("layer{}.{block}", stage + 1);
            let stride = if stage > 0 && block == 0 { 2 } else { 1 };
            let shortcut = add_projection(&mut net, &name, x, 64 << stage, stride);
            x = add_basic_block(&mut net, &name, x, shortcut, stride, activation);
        }
    }
    Ok(net.finish_with_linear("fc", x, options.class_count))
}

/// A block's shortcut: `input` itself, or a 1x1 convolution with batch norm if the shape changes.
pub(super) fn add_projection(
    net: &mut GraphBuilder,
    name: &str,
    input: TensorId,
    width: usize,
    stride: usize,
) -> TensorId {
    if stride == 1 && net.get_channels(input) == width {
        return input;
    }
    let x = net.conv2d(&format!("{name}.downsample.0"), input, width, Window::padded(1, stride));
    net.batch_norm(&format!("{name}.downsample.1"), x).finish()
}

/// Two 3x3 convolutions with batch norm, added to `shortcut`, which has the output's shape.
pub(super) fn add_basic_block(
    net: &mut GraphBuilder,
    name: &str,
    input: TensorId,
    shortcut: TensorId,
    stride: usize,
    activation: Activation,
) -> TensorId {
    let width = net.get_channels(shortcut);
    let x = net.conv2d(&format!("{name}.conv1"), input, width, Window::padded(3, stride));
    let x = net.batch_norm(&format!("{name}.bn1"), x).activate(activation);
    let x = net.conv2d(&format!("{name}.conv2"), x, width, Window::padded(3, 1));
    net.batch_norm(&format!("{name}.bn2"), x).add_residual(shortcut).activate(activation)
}
