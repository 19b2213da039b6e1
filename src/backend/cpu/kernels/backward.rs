//! A graph's backward pass, from the pooled features' gradient to those of the parameters and the images.
//!
//! A pointwise operation usually runs no kernel of its own. The consumer that completes its
//! gradient applies the activation's derivative on store, and the producer of its input applies
//! batch norm's backward pass on load.

use super::batch_norm::{ChannelMeans, Sums};
use super::buffer::Buffer;
use super::conv::ConvGradients;
use super::conv_dispatch::run_conv_backward;
use super::forward::{Lowering, NetworkInputs, Workspace};
use super::gradient::{BatchNormBackward, GradInput, GradOutput};
use super::simd::Simd;
use crate::graph::{Affine, GradientMask, INPUT_CHANNELS, Op, ParamId, Pointwise, TensorId};
use std::rc::Rc;

/// The terms of one feature map's gradient that have been added so far.
struct Gradient<S: Simd> {
    /// Shared, since a sum's gradient is also that of both its terms.
    buffer: Rc<Buffer>,
    content: Content<S>,
}

/// What the buffer is the gradient of.
enum Content<S: Simd> {
    /// The feature map itself.
    Output,
    /// The input of its pointwise operation's activation. Holds the partial sums of `dy` and `dy * xhat`.
    PreActivation(Vec<Sums<S>>),
    /// The output of its only consumer's batch norm. Holds that consumer, and the means of `dy` and `dy * xhat`.
    BatchNormOutput(TensorId, Vec<Sums<S>>),
}

struct BackwardPass<'a, S: Simd> {
    lowering: &'a Lowering<'a, S>,
    maps: &'a [Buffer],
    free_buffers: &'a mut Vec<Buffer>,
    /// These three are indexed by [`TensorId`].
    is_required: Vec<bool>,
    gradients: Vec<Option<Gradient<S>>>,
    pending_term_counts: Vec<usize>,
}

pub fn run_backward<S: Simd>(
    s: S,
    inputs: &NetworkInputs,
    grad_features: &[f32],
    mask: &GradientMask,
    grad_params: &mut [f32],
    workspace: &mut Workspace,
) -> Option<Vec<f32>> {
    let Workspace { maps, argmax_masks, statistics, free_gradients, conv_scratch } = workspace;
    let (graph, mut lowering) = (inputs.graph, Lowering::new(s, inputs, true));
    for (output, op) in graph.list_nodes() {
        if let Op::Pointwise(pointwise) = op {
            lowering.set_affine(output, pointwise.affine, statistics);
        }
    }
    let (lowering, maps) = (&lowering, &maps[..]);
    let mut pass = BackwardPass {
        lowering,
        maps,
        free_buffers: free_gradients,
        is_required: graph.find_required_gradients(mask),
        gradients: lowering.shapes.iter().map(|_| None).collect(),
        pending_term_counts: lowering.fusion.consumer_counts.clone(),
    };

    pass.add_term(graph.head.input, |grad_input, output| {
        lowering.build_global_pool(maps).backward(s, grad_features, grad_input, output)
    });
    for (tensor, op) in graph.list_nodes().rev() {
        let Some(gradient) = pass.gradients[tensor.0].take() else { continue };
        match op {
            Op::Pointwise(pointwise) => {
                pass.run_pointwise(tensor, pointwise, gradient, grad_params);
                continue;
            }
            Op::Conv2d(conv) => {
                let (kernel, grad_output) =
                    (lowering.build_convolution(conv, tensor, maps), pass.view(tensor, &gradient));
                let argmax =
                    lowering.fusion.buffer_indices[tensor.0].map_or(&[][..], |index| argmax_masks[index].view());
                let grad_weight =
                    mask.params[conv.weight.0].then(|| &mut grad_params[graph.param(conv.weight).range()]);
                pass.add_optional_term(conv.input, |grad_input| {
                    let grad_input = grad_input.map(|(grad_input, output)| (grad_input, &mut *output));
                    let gradients = ConvGradients { grad_output: &grad_output, argmax, grad_input, grad_weight };
                    run_conv_backward(&kernel, conv_scratch, gradients)
                });
            }
            Op::MaxPool2d { input, .. } | Op::Subsample { input, .. } => {
                let grad_output = pass.view(tensor, &gradient);
                pass.add_term(*input, |grad_input, output| {
                    lowering.build_resample(tensor, maps).backward(s, &grad_output, grad_input, output)
                });
            }
        }
        pass.release(gradient.buffer);
    }

    let Gradient { buffer, .. } = pass.gradients[TensorId::INPUT.0].take()?;
    let grad_images =
        to_planar(s, &buffer.view()[..lowering.compute_map_len(TensorId::INPUT)], lowering.shapes[0].area());
    pass.release(buffer);
    Some(grad_images)
}

impl<'a, S: Simd> BackwardPass<'a, S> {
    fn release(&mut self, buffer: Rc<Buffer>) {
        self.free_buffers.extend(Rc::into_inner(buffer));
    }

    /// The gradient of `tensor` as a kernel reads it.
    fn view<'b>(&self, tensor: TensorId, gradient: &'b Gradient<S>) -> GradOutput<'b, S>
    where
        'a: 'b,
    {
        let batch_norm = match &gradient.content {
            Content::BatchNormOutput(consumer, means) => {
                Some(BatchNormBackward { input: self.lowering.get_affine_input(tensor, *consumer, self.maps), means })
            }
            _ => None,
        };
        GradOutput { values: gradient.buffer.view(), batch_norm, shape: self.lowering.shapes[tensor.0] }
    }

    /// Runs `kernel`, which writes one term of the gradient of `tensor`, if that gradient is required.
    fn add_term(&mut self, tensor: TensorId, kernel: impl FnOnce(&GradInput<S>, &mut [S::Stored]) -> Vec<Sums<S>>) {
        self.add_optional_term(tensor, |destination| {
            destination.map(|(grad_input, output)| kernel(grad_input, output)).unwrap_or_default()
        });
    }

    /// Always runs `kernel`, and gives it a destination if the gradient of `tensor` is required.
    fn add_optional_term(
        &mut self,
        tensor: TensorId,
        kernel: impl FnOnce(Option<(&GradInput<S>, &mut [S::Stored])>) -> Vec<Sums<S>>,
    ) {
        if !self.is_required[tensor.0] {
            kernel(None);
            return;
        }
        self.pending_term_counts[tensor.0] -= 1;
        let (lowering, partial) = (self.lowering, self.gradients[tensor.0].take());
        let is_last_term = self.pending_term_counts[tensor.0] == 0;
        let pointwise =
            lowering.inputs.graph.get_producer(tensor).filter(|op| is_last_term && matches!(op, Op::Pointwise(_)));
        let grad_input = GradInput {
            activation: pointwise.map(|_| lowering.build_expression(tensor, self.maps)),
            accumulate: partial.is_some(),
            shape: lowering.shapes[tensor.0],
        };
        // If only the pointwise operation's own parameters need the gradient, its sums are enough.
        let is_stored =
            partial.is_some() || pointwise.is_none_or(|op| op.inputs().any(|input| self.is_required[input.0]));
        let len = if is_stored { lowering.compute_map_len(tensor) } else { 0 };
        let mut buffer = match partial.map(|partial| Rc::try_unwrap(partial.buffer)) {
            Some(Ok(buffer)) => buffer,
            Some(Err(shared)) => {
                let mut copy = self.free_buffers.pop().unwrap_or_default();
                copy.reserve::<S::Stored>(len).copy_from_slice(&shared.view()[..len]);
                copy
            }
            None => self.free_buffers.pop().unwrap_or_default(),
        };
        let sums = kernel(Some((&grad_input, buffer.reserve(len))));
        let content = if pointwise.is_some() { Content::PreActivation(sums) } else { Content::Output };
        self.gradients[tensor.0] = Some(Gradient { buffer: Rc::new(buffer), content });
    }

    /// Adds `term` to the gradient of `tensor`. A first term is kept as it is where the next kernel can read it.
    fn add_stored_term(&mut self, tensor: TensorId, term: Gradient<S>) {
        let producer = self.lowering.inputs.graph.get_producer(tensor);
        let can_keep = match (self.pending_term_counts[tensor.0], &term.content) {
            (1, _) if matches!(producer, Some(Op::Pointwise(_))) => false,
            (1, Content::BatchNormOutput(..)) => producer.is_some(),
            (_, content) => matches!(content, Content::Output),
        };
        if can_keep && self.is_required[tensor.0] && self.gradients[tensor.0].is_none() {
            self.pending_term_counts[tensor.0] -= 1;
            self.gradients[tensor.0] = Some(term);
            return;
        }
        let (grad_output, lowering) = (self.view(tensor, &term), self.lowering);
        self.add_term(tensor, |grad_input, output| {
            grad_output.copy_to(lowering.s, lowering.batch_size, grad_input, output)
        });
        self.release(term.buffer);
    }

    fn run_pointwise(&mut self, tensor: TensorId, op: &Pointwise, gradient: Gradient<S>, grad_params: &mut [f32]) {
        let Gradient { buffer, content: Content::PreActivation(sums) } = gradient else {
            unreachable!("the last term of a pointwise operation's gradient goes through its activation")
        };
        let (lowering, channels) = (self.lowering, self.lowering.shapes[tensor.0].channels);
        let mut write_gradient = |param: ParamId, means: &[f64], count: f64| {
            let gradient = &mut grad_params[lowering.inputs.graph.param(param).range()];
            gradient.iter_mut().zip(means).for_each(|(gradient, mean)| *gradient = (mean * count) as f32);
        };
        let content = match op.affine {
            Affine::Identity => Content::Output,
            Affine::Bias(bias) => {
                write_gradient(bias, &ChannelMeans::reduce(&sums, channels, 1.0).mean, 1.0);
                Content::Output
            }
            Affine::BatchNorm(norm) => {
                let count = lowering.count_pixels(tensor);
                let means = ChannelMeans::reduce(&sums, channels, count);
                write_gradient(norm.bias, &means.mean, count);
                if let Some(scale) = norm.scale {
                    write_gradient(scale, &means.mean_products, count);
                }
                let mut means = means.to_vectors(lowering.s);
                if norm.is_frozen {
                    means.fill(Sums::zero());
                }
                Content::BatchNormOutput(tensor, means)
            }
        };
        if let Some(residual) = op.residual {
            self.add_stored_term(residual, Gradient { buffer: buffer.clone(), content: Content::Output });
        }
        self.add_stored_term(op.input, Gradient { buffer, content });
    }
}

/// Converts the images' gradient from `[image][y][x]` vectors to `[batch, 3, size, size]`.
fn to_planar<S: Simd>(s: S, gradient: &[S::Stored], area: usize) -> Vec<f32> {
    let mut planar = vec![0.0; gradient.len() * INPUT_CHANNELS];
    for (index, &pixel) in gradient.iter().enumerate() {
        let mut colours = [0.0; INPUT_CHANNELS];
        s.store(&mut colours, 0, s.widen(pixel));
        for (channel, value) in colours.into_iter().enumerate() {
            planar[(index / area * INPUT_CHANNELS + channel) * area + index % area] = value;
        }
    }
    planar
}
