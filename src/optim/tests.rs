//! Whole steps against PyTorch.

pub mod mixing;
pub mod resnets;

use super::{Learner, Rates, create_zeros_like};
use crate::backend::{Cpu, Engine, Isa};
use crate::config::create_plan;
use crate::model::{Array, Weights, compute_relative_error};
use std::sync::Arc;

fn create_f32_engine() -> Engine {
    let isa = Isa::supported().into_iter().find(|isa| isa.value_bytes() == 4).unwrap();
    Engine::Cpu(Arc::new(Cpu::with(isa)))
}

/// The tensors under `prefix` in the file that `make_pytorch_fixture.py` wrote.
fn read_fixture(prefix: &str) -> Weights {
    let file =
        safetensors::SafeTensors::deserialize(include_bytes!("../../tests/fixtures/pytorch.safetensors")).unwrap();
    let array = |view: safetensors::tensor::TensorView| Array {
        shape: view.shape().into(),
        values: bytemuck::pod_collect_to_vec(view.data()),
    };
    file.iter().filter_map(|(name, view)| Some((name.strip_prefix(prefix)?.into(), array(view)))).collect()
}

/// Relative errors allowed in logits and losses, in gradients, and in each tensor's update over ten steps.
pub fn assert_matches_pytorch(engine: &Engine, [value_tolerance, gradient_tolerance, update_tolerance]: [f64; 3]) {
    let plan = create_plan(&[
        ("model.widths", "[10, 18]"),
        ("model.depth", "3"),
        ("model.residual", "true"),
        ("train.label_smoothing", "0.1"),
        ("train.norm_momentum", "0.4"),
        ("optimizer.muon_lr", "0.03"),
        ("optimizer.muon_momentum", "0.6"),
        ("optimizer.newton_schulz_steps", "3"),
        ("optimizer.bias_lr", "0.005"),
        ("optimizer.head_lr", "0.05"),
        ("optimizer.momentum", "0.8"),
        ("optimizer.weight_decay", "1e-4"),
    ]);
    let (expected, before) = (read_fixture(""), read_fixture("before."));
    let check = |name: &str, actual: Vec<f32>, tolerance: f64| {
        let error = compute_relative_error(&actual, &expected[name].values, 0.0);
        assert!(error < tolerance, "{}: {name} has error {error}", engine.describe_kernels());
    };
    let (images, labels) =
        (engine.create_tensor(expected["images"].values.clone(), [12, 3, 12, 12]), [0, 1, 2, 3].repeat(3));
    let mut learner = Learner::new(engine, &plan, before.clone(), create_zeros_like(&before), None);
    check("logits", engine.read(learner.network.infer(engine, images.clone())).unwrap(), value_tolerance);

    let graph = learner.network.graph.clone();
    let tracked = learner.network.forward_tracked(engine, images.clone(), &vec![true; graph.params.len()]);
    let gradients = engine.cross_entropy(tracked.logits, &labels, 0.1, None).loss.backward();
    let gradient = engine.read(tracked.params.grad(&gradients).unwrap()).unwrap();
    for param in &graph.params[1..] {
        check(&format!("gradient.{}", param.name), gradient[param.range()].into(), gradient_tolerance);
    }

    let rates = Rates { scale: 1.0, stem_scale: 1.0, batch_fraction: 1.0, average: 0.0 };
    check(
        "losses",
        (0..10).map(|_| engine.read(learner.step(images.clone(), &labels, rates).loss).unwrap()[0]).collect(),
        value_tolerance,
    );
    for (name, array) in learner.network.to_weights(engine).unwrap() {
        // The weights themselves would hide a step that does nothing.
        let subtract_before =
            |after: &[f32]| Vec::from_iter(after.iter().zip(&before[&name].values).map(|(a, b)| a - b));
        let expected_update = subtract_before(&expected[&format!("after.{name}")].values);
        let error = compute_relative_error(&subtract_before(&array.values), &expected_update, 0.0);
        assert!(error < update_tolerance, "{}: the update of {name} has error {error}", engine.describe_kernels());
    }
}

#[test]
fn logits_gradients_and_ten_steps_match_pytorch_on_every_instruction_set() {
    for isa in Isa::supported() {
        // In bf16 a few pool maxima flip, and each redirects a whole gradient. A missing update has error 1.
        let tolerances = if isa.value_bytes() == 4 { [1e-5, 1e-4, 1e-4] } else { [0.02, 0.4, 0.4] };
        assert_matches_pytorch(&Engine::Cpu(Arc::new(Cpu::with(isa))), tolerances);
    }
}
