//! A graph's forward pass on Burn's stock operations, with Burn's autodiff as its backward pass.
//! It specifies what every tuned executor must compute.

use crate::graph::{Activation, Affine, Graph, NORM_EPSILON, Op, ParamId, PoolKind, TensorId, Window};
use burn::tensor::activation::{relu, silu};
use burn::tensor::module::{conv2d, max_pool2d};
use burn::tensor::ops::{ConvOptions, MaxPoolOptions};
use burn::tensor::{Tensor, s};

pub struct ReferenceOutput {
    /// `[batch, classes]`.
    pub logits: Tensor<2>,
    /// The mean and the variance that each batch norm used, in the order of [`Graph::statistics`].
    pub statistics: Vec<Tensor<4>>,
}

/// `images` is `[batch, 3, size, size]`. Batch norm uses the flat `running_statistics`, except that with
/// `is_training` one that is not frozen uses the batch's own. `hook` may replace each feature map; a convolution's
/// passes it before the fused max-pool.
pub fn forward(
    graph: &Graph,
    images: Tensor<4>,
    params: Tensor<1>,
    running_statistics: Tensor<1>,
    is_training: bool,
    hook: &dyn Fn(TensorId, Tensor<4>) -> Tensor<4>,
) -> ReferenceOutput {
    let get_param = |id: ParamId| params.clone().slice(graph.param(id).range());
    let per_channel = |values: Tensor<1>| values.reshape([1, -1, 1, 1]);
    let (mut maps, mut statistics) = (vec![hook(TensorId::INPUT, images)], Vec::new());
    for (output, op) in graph.list_nodes() {
        let x = maps[op.inputs().next().expect("every operation has an input").0].clone();
        let x = match *op {
            Op::Conv2d(conv) => {
                let shape: [usize; 4] = std::array::from_fn(|axis| graph.param(conv.weight).shape[axis]);
                let weight = get_param(conv.weight).reshape(shape).permute([3, 0, 1, 2]);
                conv2d(x, weight, None, ConvOptions::new([conv.window.stride; 2], [conv.window.padding; 2], [1; 2], 1))
            }
            Op::Pointwise(pointwise) => {
                let x = match pointwise.affine {
                    Affine::Identity => x,
                    Affine::Bias(bias) => x + per_channel(get_param(bias)),
                    Affine::BatchNorm(norm) => {
                        let get_running = |index: usize| {
                            let values = running_statistics.clone().slice(graph.statistics[index].range.clone());
                            (norm.is_frozen || !is_training).then(|| per_channel(values))
                        };
                        let mean = get_running(statistics.len()).unwrap_or_else(|| x.clone().mean_dims(&[0, 2, 3]));
                        let centred = x - mean.clone();
                        let variance = get_running(statistics.len() + 1)
                            .unwrap_or_else(|| centred.clone().square().mean_dims(&[0, 2, 3]));
                        let xhat = centred / (variance.clone() + NORM_EPSILON).sqrt();
                        statistics.extend([mean, variance]);
                        let scaled = norm.scale.map_or(xhat.clone(), |scale| xhat * per_channel(get_param(scale)));
                        scaled + per_channel(get_param(norm.bias))
                    }
                };
                let x = pointwise.residual.map_or(x.clone(), |residual| x + maps[residual.0].clone());
                pointwise.activation.map_or(x.clone(), |function| activate(function, x))
            }
            Op::MaxPool2d { window, .. } => max_pool(x, window),
            Op::Subsample { stride, out_channels, .. } => {
                let x = x.slice(s![.., .., ..;stride, ..;stride]);
                let [batch_size, in_channels, size, _] = x.dims();
                let zeros = x.clone().slice(s![.., ..1]).expand([batch_size, out_channels, size, size]) * 0.0;
                zeros.slice_assign(s![.., ..in_channels], x)
            }
        };
        let x = hook(output, x);
        let is_pooled = matches!(op, Op::Conv2d(conv) if conv.fused_max_pool);
        maps.push(if is_pooled { max_pool(x, Window::FUSED_MAX_POOL) } else { x });
    }

    let (head, x) = (graph.head, maps.swap_remove(graph.head.input.0));
    let [batch_size, channels, size, _] = x.dims();
    let features = match head.pool {
        PoolKind::Max => max_pool(x, Window { kernel_size: size, stride: 1, padding: 0 }),
        PoolKind::Average => x.mean_dims(&[2, 3]),
    };
    let weight = get_param(head.weight).reshape([channels, graph.class_count()]);
    let logits = features.reshape([batch_size, channels]).matmul(weight) / head.divisor;
    let logits = head.bias.map_or(logits.clone(), |bias| logits + get_param(bias).unsqueeze());
    ReferenceOutput { logits, statistics }
}

pub fn activate<const D: usize>(function: Activation, x: Tensor<D>) -> Tensor<D> {
    match function {
        Activation::Relu => relu(x),
        Activation::Silu => silu(x),
        // The backward pass of Burn's `gelu` is that of the tanh approximation.
        Activation::Gelu => x.clone() * ((x / std::f64::consts::SQRT_2).erf() + 1.0) / 2.0,
    }
}

pub fn max_pool(x: Tensor<4>, Window { kernel_size, stride, padding }: Window) -> Tensor<4> {
    max_pool2d(x, MaxPoolOptions::new([kernel_size; 2]).with_stride([stride; 2]).with_padding([padding; 2]))
}
