//! Builds a [`Graph`]. Each tensor is named and given its initialiser once, here.

use super::*;

#[derive(Default)]
pub struct GraphBuilder {
    nodes: Vec<Op>,
    /// Each node's output channels.
    node_channels: Vec<usize>,
    params: Vec<ParamSpec>,
    statistics: Vec<StatisticSpec>,
}

/// The stored names of a batch norm's tensors.
pub struct BatchNormNames {
    /// `None` for a batch norm without a learned scale.
    pub scale: Option<String>,
    pub bias: String,
    pub running_mean: String,
    pub running_var: String,
}

/// A pointwise operation that is not yet in the graph.
#[must_use]
pub struct PointwiseBuilder<'a> {
    builder: &'a mut GraphBuilder,
    op: Pointwise,
}

impl GraphBuilder {
    pub fn get_channels(&self, tensor: TensorId) -> usize {
        tensor.0.checked_sub(1).map_or(INPUT_CHANNELS, |node| self.node_channels[node])
    }

    pub fn add_param(&mut self, name: impl Into<String>, shape: &[usize], init: Init, role: ParamRole) -> ParamId {
        let offset = self.params.last().map_or(0, |param| param.range().end);
        let random_stream = (self.params.len() + self.statistics.len()) as u64;
        self.params.push(ParamSpec { name: name.into(), shape: shape.into(), offset, init, role, random_stream });
        ParamId(self.params.len() - 1)
    }

    pub fn add_node(&mut self, op: Op) -> TensorId {
        self.node_channels.push(match op {
            Op::Conv2d(conv) => self.params[conv.weight.0].shape[3],
            Op::Pointwise(Pointwise { input, .. }) | Op::MaxPool2d { input, .. } => self.get_channels(input),
            Op::Subsample { out_channels, .. } => out_channels,
        });
        self.nodes.push(op);
        TensorId(self.nodes.len())
    }

    /// The newest node, so that a following operation can be fused into it.
    pub fn get_last_node_mut(&mut self) -> Option<&mut Op> {
        self.nodes.last_mut()
    }

    /// A convolution without a bias. Its tensor is `{name}.weight`, with He's variance of `2 / fan_in`.
    pub fn conv2d(&mut self, name: &str, input: TensorId, out_channels: usize, window: Window) -> TensorId {
        let shape = [self.get_channels(input), window.kernel_size, window.kernel_size, out_channels];
        let init = Init::Uniform((6.0 / (shape[0] * shape[1] * shape[2]) as f32).sqrt());
        let weight = self.add_param(format!("{name}.weight"), &shape, init, ParamRole::ConvWeight);
        self.add_node(Op::Conv2d(Conv2d { input, weight, window, fused_max_pool: false }))
    }

    pub fn max_pool2d(&mut self, input: TensorId, window: Window) -> TensorId {
        self.add_node(Op::MaxPool2d { input, window })
    }

    pub fn subsample(&mut self, input: TensorId, stride: usize, out_channels: usize) -> TensorId {
        self.add_node(Op::Subsample { input, stride, out_channels })
    }

    pub fn pointwise(&mut self, input: TensorId, affine: Affine) -> PointwiseBuilder<'_> {
        PointwiseBuilder { builder: self, op: Pointwise { input, affine, residual: None, activation: None } }
    }

    /// A batch norm with PyTorch's tensor names under `name`.
    pub fn batch_norm(&mut self, name: &str, input: TensorId) -> PointwiseBuilder<'_> {
        let [scale, bias, running_mean, running_var] =
            ["weight", "bias", "running_mean", "running_var"].map(|tensor| format!("{name}.{tensor}"));
        self.batch_norm_with_names(BatchNormNames { scale: Some(scale), bias, running_mean, running_var }, input)
    }

    pub fn batch_norm_with_names(&mut self, names: BatchNormNames, input: TensorId) -> PointwiseBuilder<'_> {
        let channels = self.get_channels(input);
        let scale = names.scale.map(|name| self.add_param(name, &[channels], Init::Constant(1.0), ParamRole::Scale));
        let bias = self.add_param(names.bias, &[channels], Init::Constant(0.0), ParamRole::Bias);
        let statistics_offset = self.statistics.last().map_or(0, |statistic| statistic.range.end);
        for (index, (name, initial_value)) in
            [(names.running_mean, 0.0), (names.running_var, 1.0)].into_iter().enumerate()
        {
            let start = statistics_offset + index * channels;
            self.statistics.push(StatisticSpec { name, range: start..start + channels, initial_value });
        }
        self.pointwise(input, Affine::BatchNorm(BatchNorm { scale, bias, statistics_offset, is_frozen: false }))
    }

    /// Ends the graph with a global average pool and a linear layer, initialised as PyTorch's is.
    pub fn finish_with_linear(mut self, name: &str, input: TensorId, class_count: usize) -> Graph {
        let features = self.get_channels(input);
        let init = Init::Uniform((features as f32).sqrt().recip());
        let weight = self.add_param(format!("{name}.weight"), &[features, class_count], init, ParamRole::Head);
        let bias = self.add_param(format!("{name}.bias"), &[class_count], init, ParamRole::Head);
        self.finish(Head { input, pool: PoolKind::Average, weight, bias: Some(bias), divisor: 1.0 })
    }

    pub fn finish(self, head: Head) -> Graph {
        let graph = Graph { nodes: self.nodes, head, params: self.params, statistics: self.statistics };
        let unused = graph.count_consumers().into_iter().position(|count| count == 0);
        assert!(unused.is_none(), "no operation reads feature map {unused:?}");
        graph
    }
}

impl PointwiseBuilder<'_> {
    /// Adds `residual` before the activation. It must have the input's shape.
    pub fn add_residual(mut self, residual: TensorId) -> Self {
        let [actual, expected] = [residual, self.op.input].map(|tensor| self.builder.get_channels(tensor));
        assert_eq!(actual, expected, "a residual must have as many channels as the feature map that it is added to");
        self.op.residual = Some(residual);
        self
    }

    pub fn activate(mut self, activation: Activation) -> TensorId {
        self.op.activation = Some(activation);
        self.finish()
    }

    /// Adds the operation without an activation.
    pub fn finish(self) -> TensorId {
        self.builder.add_node(Op::Pointwise(self.op))
    }
}
