//! Zagoruyko and Komodakis's wide residual networks (2016): pre-activation blocks, without dropout.

use super::{BuildOptions, Violation, require};
use crate::graph::{Affine, Graph, GraphBuilder, TensorId, Window};

pub(super) fn build(options: &BuildOptions) -> Result<Graph, Violation> {
    let (depth, width_factor) = (options.name_numbers[0], options.name_numbers[1]);
    require(
        depth % 6 == 4 && (10..=1000).contains(&depth) && (1..=64).contains(&width_factor),
        "model.architecture",
        "must have a DEPTH of 10, 16, 22 and so on up to 1000, and a WIDTH from 1 to 64, as in wrn-16-4",
    )?;
    let (mut net, activation) = (GraphBuilder::default(), options.architecture.activation);
    let mut x = net.conv2d("conv1", TensorId::INPUT, 16, Window::padded(3, 1));
    for stage in 0..3 {
        let width = (16 << stage) * width_factor;
        for block in 0..(depth - 4) / 6 {
            let name = format!("layer{}.{block}", stage + 1);
            let stride = if stage > 0 && block == 0 { 2 } else { 1 };
            let activated = net.batch_norm(&format!("{name}.bn1"), x).activate(activation);
            if net.get_channels(x) != width {
                x = net.conv2d(&format!("{name}.shortcut"), activated, width, Window::padded(1, stride));
            }
            let y = net.conv2d(&format!("{name}.conv1"), activated, width, Window::padded(3, stride));
            let y = net.batch_norm(&format!("{name}.bn2"), y).activate(activation);
            let y = net.conv2d(&format!("{name}.conv2"), y, width, Window::padded(3, 1));
            x = net.pointwise(y, Affine::Identity).add_residual(x).finish();
        }
    }
    let x = net.batch_norm("bn", x).activate(activation);
    Ok(net.finish_with_linear("fc", x, options.class_count))
}
