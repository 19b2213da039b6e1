//! Keller Jordan's airbench network: a frozen whitening convolution, then blocks that each halve the image.

use super::{Architecture, BuildOptions, Violation, require};
use crate::graph::*;

/// Values in a 2x2 RGB patch.
pub const STEM_PATCH_LEN: usize = 12;
/// Each whitened direction of a patch, with both signs.
pub const STEM_CHANNELS: usize = 2 * STEM_PATCH_LEN;
/// The default widths, and the spatial size that they were tuned for.
pub const TUNED_WIDTHS: [usize; 3] = [64, 256, 256];
pub const TUNED_SIZE: usize = 32;
const MAX_BLOCKS: usize = 6;
const MAX_DEPTH: usize = 16;
const MAX_WIDTH: usize = 1 << 16;
/// One vector of the widest CPU kernels; a narrower block would cost as much.
const MIN_AUTO_WIDTH: usize = 16;

pub(super) fn build(&BuildOptions { architecture, class_count, .. }: &BuildOptions) -> Result<Graph, Violation> {
    validate(architecture)?;
    let Architecture { ref widths, depth, residual, activation, .. } = *architecture;
    let mut net = GraphBuilder::default();
    let mut x = add_stem(&mut net, activation);
    for (block, &width) in widths.iter().enumerate() {
        let mut previous_input = x;
        for layer in 0..depth {
            let mut output = add_conv_and_norm(&mut net, block * depth + layer, x, width, layer == 0);
            if residual && layer + 1 == depth {
                output = output.add_residual(previous_input);
            }
            (previous_input, x) = (x, output.activate(activation));
        }
    }
    let features = net.get_channels(x);
    // Unit variance.
    let weight = net.add_param("head", &[features, class_count], Init::Uniform(3f32.sqrt()), ParamRole::Head);
    Ok(net.finish(Head { input: x, pool: PoolKind::Max, weight, bias: None, divisor: features as f32 }))
}

/// The weight is random, with outputs of unit variance, until it is fitted to whiten the data.
fn add_stem(net: &mut GraphBuilder, activation: Activation) -> TensorId {
    let shape = [INPUT_CHANNELS, 2, 2, STEM_CHANNELS];
    let weight = net.add_param("stem.filter", &shape, Init::Uniform(0.5), ParamRole::Frozen);
    let bias = net.add_param("stem.bias", &[STEM_CHANNELS], Init::Constant(0.0), ParamRole::StemBias);
    let window = Window { kernel_size: 2, stride: 1, padding: 0 };
    let x = net.add_node(Op::Conv2d(Conv2d { input: TensorId::INPUT, weight, window, fused_max_pool: false }));
    net.pointwise(x, Affine::Bias(bias)).activate(activation)
}

/// A 3x3 convolution, an optional 2x2 max-pool, and a batch norm without a scale.
fn add_conv_and_norm(
    net: &mut GraphBuilder,
    index: usize,
    input: TensorId,
    out_channels: usize,
    fused_max_pool: bool,
) -> PointwiseBuilder<'_> {
    let [weight, bias, running_mean, running_var] =
        ["filter", "bias", "mean", "variance"].map(|tensor| format!("units.{index}.{tensor}"));
    let weight =
        net.add_param(weight, &[net.get_channels(input), 3, 3, out_channels], Init::Dirac, ParamRole::ConvWeight);
    let x = net.add_node(Op::Conv2d(Conv2d { input, weight, window: Window::padded(3, 1), fused_max_pool }));
    net.batch_norm_with_names(BatchNormNames { scale: None, bias, running_mean, running_var }, x)
}

fn validate(Architecture { widths, depth, residual, .. }: &Architecture) -> Result<(), Violation> {
    require((1..=MAX_BLOCKS).contains(&widths.len()), "model.widths", format!("must list 1 to {MAX_BLOCKS} widths"))?;
    let widths_in_range = widths.iter().all(|width| (1..=MAX_WIDTH).contains(width));
    require(widths_in_range, "model.widths", format!("must each be from 1 to {MAX_WIDTH}"))?;
    require((1..=MAX_DEPTH).contains(depth), "model.depth", format!("must be from 1 to {MAX_DEPTH}"))?;
    require(!residual || *depth >= 3, "model.residual", "needs a model.depth of 3 or more")
}

/// Prepends a narrower block for each doubling of `size`, so that the last block's receptive field covers the image.
pub fn choose_widths(tuned_widths: [usize; 3], size: usize) -> Vec<usize> {
    let doublings = (size / TUNED_SIZE).max(1).ilog2() as usize;
    let added = (1..=doublings.min(MAX_BLOCKS - tuned_widths.len())).rev();
    added.map(|halvings| (tuned_widths[0] >> halvings).max(MIN_AUTO_WIDTH)).chain(tuned_widths).collect()
}
