//! A whole graph, from images to logits, as one operation of Burn's autodiff. One operation, rather
//! than one a layer, lets each backend keep its feature maps in its own layout and precision.
// The extension macro must name the CPU backend, which upstream has deprecated.
#![allow(deprecated)]

use super::Engine;
use crate::graph::{GradientMask, Graph};
use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug)]
pub struct NetworkTensors<T> {
    /// `[batch, 3, size, size]`.
    pub images: T,
    /// Both are flat, in the layouts of [`Graph::params`] and [`Graph::statistics`].
    pub params: T,
    pub running_statistics: T,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub engine: Engine,
    pub graph: Arc<Graph>,
    /// What the backward pass will compute, so that the forward pass need keep no more. `None` in inference.
    pub gradient_mask: Option<GradientMask>,
}

pub struct TrainOutput<T> {
    /// `[batch, classes]`.
    pub logits: T,
    /// In the layout of the running statistics.
    pub batch_statistics: T,
}

pub struct InputGradients<T> {
    /// Present if [`GradientMask::input`] is set.
    pub images: Option<T>,
    /// Flat.
    pub params: T,
}

/// A forward pass that autodiff has recorded.
pub struct TrackedForward {
    pub logits: Tensor<2>,
    pub batch_statistics: Tensor<1>,
    /// The leaf that receives the flat parameter gradient.
    pub params: Tensor<1>,
}

/// A backend's implementation of any [`Graph`]. All tensors are f32.
pub trait Executor: Backend {
    /// What the forward pass saves for the backward pass.
    type Tape: Debug + Send + 'static;

    /// Returns the logits, with batch norm on the running statistics.
    fn infer(tensors: NetworkTensors<FloatTensor<Self>>, plan: Plan) -> FloatTensor<Self>;

    /// Batch norm uses the batch's own statistics, unless it is frozen.
    fn forward(tensors: NetworkTensors<FloatTensor<Self>>, plan: Plan) -> (TrainOutput<FloatTensor<Self>>, Self::Tape);

    fn backward(
        tape: Self::Tape,
        grad_logits: FloatTensor<Self>,
        mask: &GradientMask,
    ) -> InputGradients<FloatTensor<Self>>;
}

impl Engine {
    /// Runs [`Executor::infer`] on tensors without autodiff.
    pub fn infer(
        &self,
        graph: &Arc<Graph>,
        images: Tensor<4>,
        params: Tensor<1>,
        running_statistics: Tensor<1>,
    ) -> Tensor<2> {
        let plan = Plan { engine: self.clone(), graph: graph.clone(), gradient_mask: None };
        let [params, running_statistics] = [params, running_statistics].map(Tensor::into_dispatch);
        Tensor::from_dispatch(Dispatch::run_graph(images.into_dispatch(), params, running_statistics, plan).remove(0))
    }

    /// Runs [`Executor::forward`] under autodiff. `trainable` becomes [`GradientMask::params`], and the
    /// images get a gradient if autodiff tracks them.
    pub fn forward(
        &self,
        graph: &Arc<Graph>,
        images: Tensor<4>,
        params: Tensor<1>,
        running_statistics: Tensor<1>,
        trainable: &[bool],
    ) -> TrackedForward {
        let images = images.autodiff();
        let mask = GradientMask { input: images.is_tracked(), params: trainable.into() };
        let plan = Plan { engine: self.clone(), graph: graph.clone(), gradient_mask: Some(mask) };
        let leaf = params.autodiff().require_grad();
        let [params, running_statistics] = [leaf.clone(), running_statistics.autodiff()].map(Tensor::into_dispatch);
        let outputs = Dispatch::run_graph(images.into_dispatch(), params, running_statistics, plan);
        let [logits, batch_statistics] = outputs.try_into().expect("autodiff returns two tensors");
        let batch_statistics = Tensor::from_dispatch(batch_statistics).without_autodiff();
        TrackedForward { logits: Tensor::from_dispatch(logits), batch_statistics, params: leaf }
    }
}

#[backend_extension(Autodiff, NdArray, Cube: cfg(feature = "gpu"))]
pub trait GraphOps: Backend {
    /// Returns the logits, followed under autodiff by the batch statistics.
    fn run_graph(
        images: FloatTensor<Self>,
        params: FloatTensor<Self>,
        running_statistics: FloatTensor<Self>,
        plan: Plan,
    ) -> Vec<FloatTensor<Self>>;
}

impl<B: Executor> GraphOps for B {
    fn run_graph(
        images: FloatTensor<B>,
        params: FloatTensor<B>,
        running_statistics: FloatTensor<B>,
        plan: Plan,
    ) -> Vec<FloatTensor<B>> {
        vec![B::infer(NetworkTensors { images, params, running_statistics }, plan)]
    }
}

impl<B: Executor, C: CheckpointStrategy> GraphOps for Autodiff<B, C> {
    fn run_graph(
        images: FloatTensor<Self>,
        params: FloatTensor<Self>,
        running_statistics: FloatTensor<Self>,
        plan: Plan,
    ) -> Vec<FloatTensor<Self>> {
        let parents = [images.node(), params.node()];
        let [images, params, running_statistics] =
            [images, params, running_statistics].map(FloatTensor::<Self>::into_primitive);
        let mask = plan.gradient_mask.clone().expect("a tracked pass has a gradient mask");
        let (output, tape) = B::forward(NetworkTensors { images, params, running_statistics }, plan);
        let logits = match Backward::<B, 2>::prepare::<C>(GraphBackward, parents).compute_bound().stateful() {
            OpsKind::Tracked(operation) => operation.finish((Arc::new(Mutex::new(Some(tape))), mask), output.logits),
            OpsKind::UnTracked(operation) => operation.finish(output.logits),
        };
        vec![logits, FloatTensor::<Self>::new(output.batch_statistics)]
    }
}

#[derive(Debug)]
struct GraphBackward;

impl<B: Executor> Backward<B, 2> for GraphBackward {
    /// The tape, and which gradients are required. Burn requires `Clone`.
    type State = (Arc<Mutex<Option<B::Tape>>>, GradientMask);

    fn backward(self, ops: Ops<Self::State, 2>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let ((tape, mask), [images, params]) = (ops.state, ops.parents);
        let tape = tape.lock().ok().and_then(|mut tape| tape.take()).expect("one backward pass follows a forward pass");
        let input_gradients = B::backward(tape, gradients.consume::<B>(&ops.node), &mask);
        for (parent, gradient) in
            images.zip(input_gradients.images).into_iter().chain(params.zip(Some(input_gradients.params)))
        {
            gradients.register::<B>(parent.id, gradient);
        }
    }
}
