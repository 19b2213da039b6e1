//! A network with its optimiser's state, and one step of training.

use super::{Rates, build_update_rules, compute_class_weights};
use crate::backend::update::{LossScaler, ParamState, UpdateRule};
use crate::backend::{Engine, LossOutput, PendingRead, Target, TrackedForward};
use crate::config::{OptimizerKind, RunPlan};
use crate::dataset::mix::BatchMix;
use crate::model::{Array, Network, Weights, count_classes};
use crate::run::LossScaleState;
use burn::tensor::Tensor;
use std::sync::Arc;

pub struct Learner<'a> {
    engine: &'a Engine,
    plan: &'a RunPlan,
    pub network: Network,
    /// In the network's layout. Its statistics are unused.
    pub velocity: Network,
    /// AdamW's, in the layout of the parameters.
    second_moment: Option<Tensor<1>>,
    pub average: Option<Network>,
    pub loss_scaler: Option<LossScaler>,
    /// The steps so far, over all resumptions.
    step_count: usize,
    /// By label, the factor of an image's loss.
    class_weights: Vec<f32>,
}

pub struct StepOutput {
    /// One value: the sum over the batch.
    pub loss: Tensor<1>,
    /// One value.
    pub correct_count: Tensor<1>,
    /// `[batch, classes]`, from before the update.
    pub logits: Tensor<2>,
}

/// The velocity before the first step.
pub fn create_zeros_like(weights: &Weights) -> Weights {
    weights.iter().map(|(name, array)| (name.clone(), Array::from_fn(array.shape.clone(), |_| 0.0))).collect()
}

/// A learner's state while it is copied from the device.
pub struct PendingState<'a> {
    pub weights: PendingRead<'a, Weights>,
    pub velocity: PendingRead<'a, Weights>,
    pub second_moment: Option<PendingRead<'a, Weights>>,
    pub average: Option<PendingRead<'a, Weights>>,
    pub loss_scale: Option<PendingRead<'a, LossScaleState>>,
}

impl<'a> Learner<'a> {
    pub fn new(
        engine: &'a Engine,
        plan: &'a RunPlan,
        weights: Weights,
        velocity: Weights,
        average: Option<Weights>,
    ) -> Self {
        let graph = plan.build_training_graph(count_classes(&plan.architecture(), &weights));
        let network = Network::from_graph(engine, Arc::new(graph.expect("a plan is validated")), weights);
        let load = |weights| Network::from_graph(engine, network.graph.clone(), weights);
        let loss_scaler = engine.create_loss_scaler(LossScaler::INITIAL_SCALE, 0);
        let param_len = network.graph.param_len();
        let is_adamw = plan.optimizer.kind == OptimizerKind::Adamw;
        Self {
            engine,
            plan,
            velocity: load(velocity),
            second_moment: is_adamw.then(|| engine.create_tensor(vec![0.0; param_len], [param_len])),
            average: average.map(load),
            loss_scaler,
            step_count: 0,
            class_weights: vec![1.0; network.graph.class_count()],
            network,
        }
    }

    /// Continues from a checkpoint that was saved after `step_count` steps.
    pub fn restore_progress(&mut self, step_count: usize, second_moment: Option<Weights>) {
        self.step_count = step_count;
        if let Some(weights) = second_moment {
            self.second_moment = Some(Network::from_graph(self.engine, self.network.graph.clone(), weights).params);
        }
    }

    /// Applies `train.class_balance`, given the label of each training image.
    pub fn balance_classes(&mut self, labels: &[usize]) {
        self.class_weights = compute_class_weights(labels, self.class_weights.len(), self.plan.train.class_balance);
    }

    /// The network to evaluate and save: the weight average, once averaging has begun.
    pub fn get_eval_network(&self) -> &Network {
        self.average.as_ref().unwrap_or(&self.network)
    }

    /// Queues a copy of the state as it is after the steps so far.
    pub fn start_read(&self) -> PendingState<'a> {
        let read_loss_scale = |scaler: &LossScaler| -> PendingRead<'a, _> {
            let wait = self.engine.start_read(vec![scaler.state.clone()]);
            Box::new(|| wait().map(|values| LossScaleState { scale: values[0], finite_step_count: values[1] as u32 }))
        };
        PendingState {
            weights: self.network.start_read(self.engine),
            velocity: self.velocity.start_read(self.engine),
            second_moment: (self.second_moment.clone())
                .map(|params| Network { params, ..self.velocity.clone() }.start_read(self.engine)),
            average: self.average.as_ref().map(|average| average.start_read(self.engine)),
            loss_scale: self.loss_scaler.as_ref().map(read_loss_scale),
        }
    }

    /// Trains on one batch. It does not wait for the results.
    pub fn step(&mut self, images: Tensor<4>, labels: &[usize], rates: Rates) -> StepOutput {
        self.engine.submit_work(|| self.run_step(images, labels, rates))
    }

    /// Applies mixup or CutMix, if they are enabled, and the class weights.
    fn prepare_batch(&self, images: Tensor<4>, labels: &[usize]) -> (Tensor<4>, Vec<Target>) {
        let size = images.dims()[3];
        let mix = BatchMix::sample(&self.plan.augment, size, self.plan.seed, self.step_count);
        let partner_fraction = mix.as_ref().map_or(0.0, |mix| mix.compute_partner_fraction(size));
        let create_target = |index: usize| {
            let pair = [labels[index], labels[BatchMix::get_partner_index(index, labels.len())]];
            let [weight, partner_weight] = pair.map(|label| self.class_weights[label]);
            Target { labels: pair, weights: [weight * (1.0 - partner_fraction), partner_weight * partner_fraction] }
        };
        let targets = (0..labels.len()).map(create_target).collect();
        (mix.iter().fold(images, |images, mix| self.engine.mix_batch(images, mix)), targets)
    }

    fn run_step(&mut self, images: Tensor<4>, labels: &[usize], rates: Rates) -> StepOutput {
        let (images, targets) = self.prepare_batch(images, labels);
        let (engine, plan, network) = (self.engine, self.plan, &mut self.network);
        let rules = build_update_rules(&plan.optimizer, &network.graph, rates, labels.len(), self.step_count);
        self.step_count += 1;
        let trainable: Vec<_> = rules.iter().map(|&rule| rule != UpdateRule::Frozen).collect();
        let TrackedForward { logits, batch_statistics, params } = network.forward_tracked(engine, images, &trainable);
        let LossOutput { loss, correct_count } =
            engine.cross_entropy(logits.clone(), &targets, plan.train.label_smoothing, self.loss_scaler.as_ref());
        let gradient = params.grad_remove(&mut loss.backward()).expect("the loss depends on the parameters");
        drop(params);

        let state = ParamState {
            params: take_tensor(&mut network.params, &batch_statistics),
            velocity: take_tensor(&mut self.velocity.params, &batch_statistics),
            second_moment: self.second_moment.take(),
        };
        ParamState { params: network.params, velocity: self.velocity.params, second_moment: self.second_moment } =
            engine.update_params(&network.graph, &rules, state, gradient, self.loss_scaler.as_mut());
        // Only the second form leaves a value unrounded that equals its target, as a frozen one does.
        let has_frozen_layers = plan.train.freeze_statistics || !plan.train.freeze.is_empty();
        let lerp = |tensor: &mut Tensor<1>, target: &Tensor<1>, weight: f64| {
            *tensor = match has_frozen_layers {
                false => engine.axpby(1.0 - weight, take_tensor(tensor, target), weight, target.clone()),
                true => {
                    engine.axpby(weight, engine.axpby(1.0, target.clone(), -1.0, tensor.clone()), 1.0, tensor.clone())
                }
            };
        };
        let norm_momentum = plan.train.norm_momentum * rates.batch_fraction;
        lerp(&mut network.running_statistics, &batch_statistics, norm_momentum);
        if rates.average > 0.0 {
            let average = self.average.get_or_insert_with(|| network.clone());
            lerp(&mut average.params, &network.params, rates.average);
            lerp(&mut average.running_statistics, &network.running_statistics, rates.average);
        }
        StepOutput { loss: loss.without_autodiff(), correct_count, logits: logits.without_autodiff() }
    }
}

/// Moves a tensor out without sharing its buffer, so that it can be updated in place.
fn take_tensor(tensor: &mut Tensor<1>, placeholder: &Tensor<1>) -> Tensor<1> {
    std::mem::replace(tensor, placeholder.clone())
}
