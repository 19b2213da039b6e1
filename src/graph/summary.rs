//! A graph as a table of layers, for people.

use super::{Affine, Graph, Op, ParamId, ParamSpec, Pointwise, PoolKind, Window};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct LayerSummary {
    /// The common prefix of its tensors' names; empty if it has no parameter.
    pub name: String,
    pub operation: String,
    /// Of one image.
    pub output_shape: String,
    pub parameter_count: usize,
}

impl ParamSpec {
    /// The tensor's name without its last component.
    pub fn get_layer_name(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(layer, _)| layer)
    }
}

impl Graph {
    /// A row for each node and one for the head, for images of `input_size` pixels a side.
    pub fn summarize_layers(&self, input_size: usize) -> Vec<LayerSummary> {
        let summarize = |params: Vec<ParamId>, operation: String, output_shape: String| LayerSummary {
            name: params.first().map_or("", |&id| self.param(id).get_layer_name()).into(),
            operation,
            output_shape,
            parameter_count: params.iter().map(|&id| self.param(id).range().len()).sum(),
        };
        let nodes = self.nodes.iter().zip(self.infer_shapes(input_size).into_iter().skip(1)).map(|(op, shape)| {
            summarize(
                op.params().collect(),
                describe_op(op),
                format!("{0}×{1}×{1}", shape.channels, shape.spatial_size),
            )
        });
        let pool = if self.head.pool == PoolKind::Max { "max" } else { "average" };
        let head_params = [self.head.weight].into_iter().chain(self.head.bias).collect();
        nodes
            .chain([summarize(head_params, format!("global {pool} pool, linear"), self.class_count().to_string())])
            .collect()
    }
}

fn describe_op(op: &Op) -> String {
    let describe_window = |kind: &str, Window { kernel_size, stride, .. }: Window| {
        format!("{kernel_size}×{kernel_size} {kind}{}", if stride > 1 { format!(" /{stride}") } else { String::new() })
    };
    let parts = match *op {
        Op::Conv2d(conv) => vec![
            Some(describe_window("convolution", conv.window)),
            conv.fused_max_pool.then(|| describe_window("max-pool", Window::FUSED_MAX_POOL)),
        ],
        Op::Pointwise(Pointwise { affine, residual, activation, .. }) => vec![
            match affine {
                Affine::Identity => None,
                Affine::Bias(_) => Some("bias".into()),
                Affine::BatchNorm(_) => Some("batch norm".into()),
            },
            residual.map(|_| "add shortcut".into()),
            activation.map(|function| format!("{function:?}").to_lowercase()),
        ],
        Op::MaxPool2d { window, .. } => vec![Some(describe_window("max-pool", window))],
        Op::Subsample { stride, .. } => vec![Some(format!("subsample /{stride}"))],
    };
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
