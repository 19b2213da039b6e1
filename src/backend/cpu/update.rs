//! The optimisers' updates on the CPU.

use super::adapter::{into_values, values};
use super::kernels::elementwise::{axpby, axpby_in_place, compute_rescale_factor, rescale};
use super::{Cpu, primitive};
use crate::backend::update::{AdamwParams, MuonParams, ParamState, SgdParams, UpdateRule};
use crate::graph::Graph;
use burn::tensor::Tensor;
use rayon::prelude::*;

/// One parameter's parts of the flat buffers.
struct ParamSlices<'a> {
    param: &'a mut [f32],
    velocity: &'a mut [f32],
    /// Empty except for AdamW.
    second_moment: &'a mut [f32],
    gradient: &'a [f32],
}

impl Cpu {
    pub(in crate::backend) fn axpby<const D: usize>(
        &self,
        alpha: f32,
        x: Tensor<D>,
        beta: f32,
        y: Tensor<D>,
    ) -> Tensor<D> {
        let (shape, mut x) = (x.dims(), into_values(primitive(x)));
        axpby_in_place(alpha, &mut x, beta, &values(&primitive(y)));
        self.create_tensor(x, shape)
    }

    pub(in crate::backend) fn update_params(
        &self,
        graph: &Graph,
        rules: &[UpdateRule],
        state: ParamState,
        gradient: Tensor<1>,
    ) -> ParamState {
        let [mut params, mut velocity] = [state.params, state.velocity].map(|tensor| into_values(primitive(tensor)));
        let gradient = primitive(gradient);
        let gradient = values(&gradient);
        let mut remaining = [&mut params[..], &mut velocity[..]];
        let mut second_moments = state.second_moment.map(|tensor| into_values(primitive(tensor)));
        let mut remaining_moments = second_moments.as_deref_mut().unwrap_or_default();
        let mut updates = Vec::new();
        for (spec, &rule) in graph.params.iter().zip(rules) {
            let [param, velocity] = remaining
                .each_mut()
                .map(|buffer| buffer.split_off_mut(..spec.range().len()).expect("the buffers have the graph's layout"));
            let second_moment = remaining_moments.split_off_mut(..param.len()).unwrap_or_default();
            updates.push((
                spec,
                rule,
                ParamSlices { param, velocity, second_moment, gradient: &gradient[spec.range()] },
            ));
        }
        // Parameters are updated concurrently, since one Newton-Schulz iteration has few tasks.
        updates.into_par_iter().with_max_len(1).for_each(|(spec, rule, slices)| match rule {
            UpdateRule::Frozen => {}
            UpdateRule::Sgd(sgd) => apply_sgd(slices, sgd),
            UpdateRule::Adamw(adamw) => apply_adamw(slices, adamw),
            UpdateRule::Muon(muon) => self.apply_muon(slices, spec.shape[spec.shape.len() - 1], muon),
        });
        let wrap = |values| self.create_tensor(values, [graph.param_len()]);
        ParamState { params: wrap(params), velocity: wrap(velocity), second_moment: second_moments.map(wrap) }
    }

    fn apply_muon(
        &self,
        ParamSlices { param, velocity, gradient, .. }: ParamSlices,
        out_channels: usize,
        muon: MuonParams,
    ) {
        axpby_in_place(muon.momentum, velocity, 1.0, gradient);
        let direction = rescale(&axpby(1.0, gradient, muon.momentum, velocity), 1.0);
        let direction = self.isa.orthogonalise(&direction, out_channels, muon.newton_schulz_steps);
        let factor = compute_rescale_factor(param, (out_channels as f32).sqrt());
        axpby_in_place(factor, param, -muon.learning_rate, &direction);
    }
}

fn apply_sgd(ParamSlices { param, velocity, gradient, .. }: ParamSlices, sgd: SgdParams) {
    for ((param, velocity), gradient) in param.iter_mut().zip(velocity).zip(gradient) {
        let gradient = gradient + sgd.weight_decay * *param;
        *velocity = sgd.momentum * *velocity + gradient;
        *param -= sgd.learning_rate * if sgd.nesterov { gradient + sgd.momentum * *velocity } else { *velocity };
    }
}

fn apply_adamw(ParamSlices { param, velocity, second_moment, gradient }: ParamSlices, adamw: AdamwParams) {
    /// The moments of a gradient that stays 0 would decay into subnormal numbers, on which a CPU is far slower.
    const MIN_MOMENT: f32 = 1e-36;
    let flush = |moment: f32| if moment.abs() < MIN_MOMENT { 0.0 } else { moment };
    let [first_rate, second_rate] = adamw.moment_rates;
    for (((param, first), second), gradient) in param.iter_mut().zip(velocity).zip(second_moment).zip(gradient) {
        let gradient = gradient * adamw.gradient_scale;
        *first = flush(*first + first_rate * (gradient - *first));
        *second = flush(*second + second_rate * (gradient * gradient - *second));
        *param -= adamw.step_size * *first / (second.sqrt() + adamw.epsilon) + adamw.decay_rate * *param;
    }
}
