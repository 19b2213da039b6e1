//! Runs a graph on the CPU: the tuned kernels up to the pooled features, then Burn's operations for the linear head.

use super::adapter::{CpuBackend, Primitive, values, wrap};
use super::kernels::{NetworkInputs, Workspace};
use super::{Cpu, primitive};
use crate::backend::executor::{Executor, InputGradients, NetworkTensors, Plan, TrainOutput};
use crate::graph::{GradientMask, ParamId};
use burn::backend::TensorMetadata;
use burn::tensor::Tensor;

#[derive(Debug)]
pub struct Tape {
    tensors: NetworkTensors<Primitive>,
    plan: Plan,
    workspace: Workspace,
}

impl Tape {
    fn new(tensors: NetworkTensors<Primitive>, plan: Plan) -> Self {
        Self { workspace: get_cpu(&plan).take_workspace(), tensors, plan }
    }

    /// Lends the tensors to the kernels as slices.
    fn run_kernels<R>(&mut self, run: impl FnOnce(&Cpu, &NetworkInputs, &mut Workspace) -> R) -> R {
        let NetworkTensors { images, params, running_statistics } = &self.tensors;
        let (size, graph) = (images.shape()[3], &self.plan.graph);
        let inputs = NetworkInputs {
            graph,
            images: &values(images),
            size,
            params: &values(params),
            frozen_statistics: &values(running_statistics),
        };
        run(get_cpu(&self.plan), &inputs, &mut self.workspace)
    }

    /// A head parameter as a matrix with a column for each class.
    fn get_head_param(&self, id: ParamId) -> Tensor<2> {
        let (range, class_count) = (self.plan.graph.param(id).range(), self.plan.graph.class_count());
        let shape = [range.len() / class_count, class_count];
        get_cpu(&self.plan).create_tensor(values(&self.tensors.params)[range].into(), shape)
    }

    /// Returns the features, `[batch, channels]`, and the logits.
    fn run_forward(&mut self, running_statistics: Option<&[f32]>) -> (Tensor<2>, Primitive) {
        let features =
            self.run_kernels(|cpu, inputs, workspace| cpu.isa.forward(inputs, running_statistics, workspace));
        let (head, batch_size) = (self.plan.graph.head, self.tensors.images.shape()[0]);
        let shape = [batch_size, features.len() / batch_size];
        let features = get_cpu(&self.plan).create_tensor(features, shape);
        let mut logits = features.clone().matmul(self.get_head_param(head.weight)) / f64::from(head.divisor);
        if let Some(bias) = head.bias {
            logits = logits + self.get_head_param(bias);
        }
        (features, primitive(logits))
    }
}

impl Drop for Tape {
    fn drop(&mut self) {
        get_cpu(&self.plan).return_workspace(std::mem::take(&mut self.workspace));
    }
}

fn get_cpu(plan: &Plan) -> &Cpu {
    plan.engine.as_cpu().expect("CPU tensors come from a CPU engine")
}

impl Executor for CpuBackend {
    /// With the pooled features.
    type Tape = (Tape, Primitive);

    fn infer(tensors: NetworkTensors<Primitive>, plan: Plan) -> Primitive {
        let running_statistics = tensors.running_statistics.clone();
        Tape::new(tensors, plan).run_forward(Some(&values(&running_statistics))).1
    }

    fn forward(tensors: NetworkTensors<Primitive>, plan: Plan) -> (TrainOutput<Primitive>, Self::Tape) {
        let mut tape = Tape::new(tensors, plan);
        let (features, logits) = tape.run_forward(None);
        let batch_statistics = wrap(tape.workspace.statistics.clone(), [tape.workspace.statistics.len()]);
        (TrainOutput { logits, batch_statistics }, (tape, primitive(features)))
    }

    fn backward(
        (mut tape, features): Self::Tape,
        grad_logits: Primitive,
        mask: &GradientMask,
    ) -> InputGradients<Primitive> {
        let graph = tape.plan.graph.clone();
        let [features, grad_logits] = [features, grad_logits].map(Tensor::<2>::from_primitive::<CpuBackend>);
        let mut grad_params = vec![0.0; graph.param_len()];
        let mut write_gradient = |param: ParamId, gradient: Tensor<2>| {
            grad_params[graph.param(param).range()].copy_from_slice(&values(&primitive(gradient)));
        };
        if let Some(bias) = graph.head.bias {
            write_gradient(bias, grad_logits.clone().sum_dim(0));
        }
        let grad_product = grad_logits * f64::from(graph.head.divisor).recip();
        write_gradient(graph.head.weight, features.transpose().matmul(grad_product.clone()));
        let grad_features = primitive(grad_product.matmul(tape.get_head_param(graph.head.weight).transpose()));

        let grad_images = tape.run_kernels(|cpu, inputs, workspace| {
            cpu.isa.backward(inputs, &values(&grad_features), mask, &mut grad_params, workspace)
        });
        InputGradients {
            images: grad_images.map(|gradient| wrap(gradient, tape.tensors.images.shape())),
            params: wrap(grad_params, [graph.param_len()]),
        }
    }
}
