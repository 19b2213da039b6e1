//! The cross-entropy loss on a GPU, as an operation of Burn's autodiff.

use super::buffers::{bind, count_cubes, count_cubes_for_threads, get_buffer, get_cube_dim};
use super::kernels::head;
use super::{Gpu, into_primitive};
use crate::backend::update::LossScaler;
use crate::backend::{LossOutput, Target};
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Cube};
use burn::tensor::Tensor;
use cubecl::server::Handle;
use std::sync::Arc;

/// Multiplies the gradient that the forward kernel computed by that of the loss.
#[derive(Debug)]
struct CrossEntropyBackward {
    gpu: Arc<Gpu>,
    grad_logits: Handle,
    shape: [usize; 2],
}

impl Backward<Cube, 1> for CrossEntropyBackward {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let ([Some(logits)], Self { gpu, grad_logits, shape }) = (ops.parents, self) else { return };
        let (grad_loss, len) = (get_buffer(gradients.consume::<Cube>(&ops.node)), shape.iter().product());
        let scaled = gpu.allocate_f32(len);
        head::scale::launch(
            &gpu.client,
            count_cubes_for_threads(len),
            get_cube_dim(),
            bind(&grad_logits),
            bind(&grad_loss),
            bind(&scaled),
            gpu.bind_bounds_check(),
        );
        gradients.register::<Cube>(logits.id, gpu.wrap(scaled, shape));
    }
}

fn pack_target(Target { labels, weights }: Target) -> [u32; head::TARGET_LEN] {
    [labels[0] as u32, labels[1] as u32, weights[0].to_bits(), weights[1].to_bits()]
}

pub fn cross_entropy(
    gpu: &Arc<Gpu>,
    logits: Tensor<2>,
    targets: impl Iterator<Item = Target>,
    label_smoothing: f64,
    loss_scaler: Option<&LossScaler>,
) -> LossOutput {
    let shape = logits.dims();
    let [loss, correct_count, grad_logits] = [1, 1, shape.iter().product()].map(|len| gpu.allocate_f32(len));
    head::cross_entropy::launch(
        &gpu.client,
        count_cubes(1),
        get_cube_dim(),
        bind(&get_buffer(into_primitive(logits.clone().without_autodiff()))),
        bind(&gpu.upload(&targets.map(pack_target).collect::<Vec<_>>())),
        bind(&gpu.get_loss_scale(loss_scaler)),
        bind(&loss),
        bind(&correct_count),
        bind(&grad_logits),
        label_smoothing as f32,
        gpu.bind_bounds_check(),
    );
    let (loss, correct_count) = (gpu.wrap(loss, [1]), gpu.wrap_tensor(correct_count, [1]));
    let Ok(logits) = logits.try_into_primitive::<Autodiff<Cube>>() else {
        return LossOutput { loss: Tensor::from_primitive::<Cube>(loss), correct_count };
    };
    let backward = CrossEntropyBackward { gpu: gpu.clone(), grad_logits, shape };
    let loss = match backward.prepare::<NoCheckpointing>([logits.node()]).compute_bound().stateful() {
        OpsKind::Tracked(operation) => operation.finish((), loss),
        OpsKind::UnTracked(operation) => operation.finish(loss),
    };
    LossOutput { loss: Tensor::from_primitive::<Autodiff<Cube>>(loss), correct_count }
}
