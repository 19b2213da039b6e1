//! A network that the user describes as `[[model.layers]]`. The head is a global average pool and a linear layer.

use super::resnet::{add_basic_block, add_projection};
use super::{BuildOptions, Violation};
use crate::graph::{Activation, Affine, Conv2d, Graph, GraphBuilder, Init, Op, ParamRole, TensorId, Window};
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;

pub const LAYERS_KEY: &str = "model.layers";
const MAX_LAYERS: usize = 1000;
const MAX_CHANNELS: usize = 1 << 16;
const MAX_KERNEL_SIZE: usize = 7;
const MAX_STRIDE: usize = 4;

/// One entry of `model.layers`. Its tensors are named `layers.INDEX.*`, counting from 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Layer {
    Conv {
        channels: usize,
        /// 3 by default.
        kernel_size: Option<usize>,
        /// 1 by default.
        stride: Option<usize>,
        /// `kernel_size / 2` by default.
        padding: Option<usize>,
        #[serde(default)]
        bias: bool,
    },
    BatchNorm {},
    Activation {
        /// `model.activation` by default.
        function: Option<Activation>,
    },
    MaxPool {
        /// 2 by default.
        kernel_size: Option<usize>,
        /// `kernel_size` by default.
        stride: Option<usize>,
        /// 0 by default.
        padding: Option<usize>,
    },
    /// torchvision's basic block. Its shortcut is a 1x1 convolution if the shape changes.
    Residual {
        channels: usize,
        /// 1 by default.
        stride: Option<usize>,
    },
}

impl Layer {
    fn get_type_name(self) -> &'static str {
        match self {
            Self::Conv { .. } => "conv",
            Self::BatchNorm {} => "batch_norm",
            Self::Activation { .. } => "activation",
            Self::MaxPool { .. } => "max_pool",
            Self::Residual { .. } => "residual",
        }
    }

    /// The window that decides the output's spatial size.
    fn get_window(self) -> Window {
        match self {
            Self::Conv { kernel_size, stride, padding, .. } => {
                let kernel_size = kernel_size.unwrap_or(3);
                Window { kernel_size, stride: stride.unwrap_or(1), padding: padding.unwrap_or(kernel_size / 2) }
            }
            Self::MaxPool { kernel_size, stride, padding } => {
                let kernel_size = kernel_size.unwrap_or(2);
                Window { kernel_size, stride: stride.unwrap_or(kernel_size), padding: padding.unwrap_or(0) }
            }
            Self::Residual { stride, .. } => Window::padded(3, stride.unwrap_or(1)),
            Self::BatchNorm {} | Self::Activation { .. } => Window::padded(1, 1),
        }
    }

    pub fn validate(self) -> Result<(), String> {
        let check = |field: &str, value: usize, range: RangeInclusive<usize>| match range.contains(&value) {
            true => Ok(()),
            false => Err(format!("has {field} = {value}, which must be from {} to {}", range.start(), range.end())),
        };
        if let Self::Conv { channels, .. } | Self::Residual { channels, .. } = self {
            check("channels", channels, 1..=MAX_CHANNELS)?;
        }
        let Window { kernel_size, stride, padding } = self.get_window();
        check("kernel_size", kernel_size, 1..=MAX_KERNEL_SIZE)?;
        check("stride", stride, 1..=MAX_STRIDE)?;
        check("padding", padding, 0..=kernel_size / 2)
    }
}

/// Names the layer at `index` for a message. People count a file's entries from 1.
pub fn describe_position(index: usize) -> String {
    format!("layer {}", index + 1)
}

fn create_violation(index: usize, layer: Layer, problem: &str) -> Violation {
    (LAYERS_KEY, format!("is wrong: {} ({}) {problem}", describe_position(index), layer.get_type_name()))
}

/// Checks that images of spatial size `input_size` leave each of the validated `layers` a pixel.
pub(super) fn check_spatial_sizes(layers: &[Layer], input_size: usize) -> Result<(), Violation> {
    let mut size = input_size;
    for (index, &layer) in layers.iter().enumerate() {
        let window = layer.get_window();
        if window.compute_output_size(size) == 0 {
            let problem = format!(
                "has kernel_size = {}, but its input is {size}x{size} when data.size is {input_size}. Downsample less before it, or raise data.size",
                window.kernel_size
            );
            return Err(create_violation(index, layer, &problem));
        }
        size = window.compute_output_size(size);
    }
    Ok(())
}

pub(super) fn build(&BuildOptions { architecture, class_count, .. }: &BuildOptions) -> Result<Graph, Violation> {
    let layers = &architecture.layers;
    let has_convolution = layers.iter().any(|layer| matches!(layer, Layer::Conv { .. } | Layer::Residual { .. }));
    if !has_convolution || layers.len() > MAX_LAYERS {
        let rule = format!(
            "must list up to {MAX_LAYERS} layers, with at least one conv or residual, when model.architecture is \"custom\". configs/vgg16.toml is an example"
        );
        return Err((LAYERS_KEY, rule));
    }
    for (index, &layer) in layers.iter().enumerate() {
        layer.validate().map_err(|problem| create_violation(index, layer, &problem))?;
    }

    let (mut net, mut x) = (GraphBuilder::default(), TensorId::INPUT);
    for (index, &layer) in layers.iter().enumerate() {
        let (name, window) = (format!("layers.{index}"), layer.get_window());
        x = match layer {
            Layer::Conv { channels, bias, .. } => {
                let output = net.conv2d(&name, x, channels, window);
                if bias {
                    let bias = net.add_param(format!("{name}.bias"), &[channels], Init::Constant(0.0), ParamRole::Bias);
                    net.pointwise(output, Affine::Bias(bias)).finish()
                } else {
                    output
                }
            }
            Layer::BatchNorm {} => net.batch_norm(&name, x).finish(),
            Layer::Activation { function } => {
                let function = function.unwrap_or(architecture.activation);
                match net.get_last_node_mut() {
                    Some(Op::Pointwise(previous)) if previous.activation.is_none() => {
                        previous.activation = Some(function);
                        x
                    }
                    _ => net.pointwise(x, Affine::Identity).activate(function),
                }
            }
            Layer::MaxPool { .. } => match net.get_last_node_mut() {
                Some(Op::Conv2d(Conv2d { fused_max_pool: is_fused @ false, .. }))
                    if window == Window::FUSED_MAX_POOL =>
                {
                    *is_fused = true;
                    x
                }
                _ => net.max_pool2d(x, window),
            },
            Layer::Residual { channels, .. } => {
                let shortcut = add_projection(&mut net, &name, x, channels, window.stride);
                add_basic_block(&mut net, &name, x, shortcut, window.stride, architecture.activation)
            }
        };
    }
    Ok(net.finish_with_linear("fc", x, class_count))
}
