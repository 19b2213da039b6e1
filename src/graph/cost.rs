//! What a graph needs: arithmetic, and a smallest input.

use super::{Conv2d, Graph, Op, ParamRole, Pointwise, Window};

impl Graph {
    /// Floating-point operations of the trainable convolutions on one image, counted as for a direct convolution.
    pub fn count_flops(&self, input_size: usize) -> f64 {
        let shapes = self.infer_shapes(input_size);
        let count_conv_flops = |op: &Op| match *op {
            Op::Conv2d(Conv2d { input, weight, window, .. }) if self.param(weight).role != ParamRole::Frozen => {
                let output_size = window.compute_output_size(shapes[input.0].spatial_size);
                2.0 * output_size.pow(2) as f64 * self.param(weight).range().len() as f64
            }
            _ => 0.0,
        };
        self.nodes.iter().map(count_conv_flops).sum()
    }

    /// The smallest `input_size` for which every feature map has a pixel.
    pub fn compute_min_input_size(&self) -> usize {
        let mut min_sizes = vec![1; self.nodes.len() + 1];
        for (output, op) in self.list_nodes().rev() {
            let (window, output_size) = match *op {
                Op::Conv2d(conv) => (conv.window, min_sizes[output.0] << u32::from(conv.fused_max_pool)),
                Op::Pointwise(Pointwise { .. }) => (Window::padded(1, 1), min_sizes[output.0]),
                Op::MaxPool2d { window, .. } => (window, min_sizes[output.0]),
                Op::Subsample { stride, .. } => (Window::padded(1, stride), min_sizes[output.0]),
            };
            let input_size =
                ((output_size - 1) * window.stride + window.kernel_size).saturating_sub(2 * window.padding);
            op.inputs().for_each(|input| min_sizes[input.0] = input_size.max(min_sizes[input.0]));
        }
        min_sizes[0]
    }
}
