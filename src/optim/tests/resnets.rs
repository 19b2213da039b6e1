//! Each ResNet family, a custom network, both kinds of SGD and AdamW against the fixture of `make_pytorch_resnet_fixture.py`.

use crate::backend::Engine;
use crate::config::create_plan;
use crate::model::conformance::Tolerances;
use crate::model::{Array, Weights, compute_relative_error, list_tensor_shapes};
use crate::optim::{Learner, Rates, create_zeros_like};

const CLASS_COUNT: usize = 4;
const BATCH_SIZE: usize = 8;
const STEP_COUNT: usize = 10;
const SAMPLE_COUNT: usize = 24;
const SAMPLE_STRIDE: usize = 7919;
const CUSTOM_LAYERS: &str = r#"[
    {type = "conv", channels = 6, kernel_size = 5, padding = 1, bias = true}, {type = "activation", function = "gelu"},
    {type = "conv", channels = 10}, {type = "max_pool"}, {type = "batch_norm"}, {type = "activation"},
    {type = "residual", channels = 12}, {type = "max_pool", kernel_size = 3, stride = 2, padding = 1},
]"#;

/// A hash of `index`, uniform from -1 to 1.
fn generate_value(index: usize, stream: u64) -> f32 {
    let hashed = (index as u64 + (stream << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hashed ^ hashed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

fn generate_weights(mut shapes: Vec<(String, Vec<usize>)>) -> Weights {
    shapes.sort();
    let generate_tensor = |((name, shape), stream): ((String, Vec<usize>), u64)| {
        let (scale, offset) = match shape[..] {
            [_] => (0.5, f32::from(name.ends_with("weight") || name.ends_with("running_var"))),
            _ => ((3.0 / shape[..shape.len() - 1].iter().product::<usize>() as f32).sqrt(), 0.0),
        };
        (name, Array::from_fn(shape, |index| generate_value(index, stream) * scale + offset))
    };
    shapes.into_iter().zip(1..).map(generate_tensor).collect()
}

fn sample_values(values: &[f32]) -> impl Iterator<Item = f32> {
    (0..SAMPLE_COUNT).map(|sample| values[sample * SAMPLE_STRIDE % values.len()])
}

/// `tolerances.gradients` also bounds each tensor's update over ten steps.
pub fn assert_resnets_match_pytorch(engine: &Engine, tolerances: Tolerances) {
    let fixture = include_bytes!("../../../tests/fixtures/pytorch_resnets.safetensors");
    let fixture = safetensors::SafeTensors::deserialize(fixture).unwrap();
    for (name, kind, size, nesterov) in [
        ("resnet20", "classic_sgd", 15, false),
        ("wrn-16-2", "classic_sgd", 12, true),
        ("resnet18", "classic_sgd", 66, false),
        ("resnet20", "adamw", 15, false),
        ("custom", "sgd", 17, true),
    ] {
        let get_expected = |key: &str| {
            bytemuck::pod_collect_to_vec::<_, f32>(fixture.tensor(&format!("{name}.{kind}.{key}")).unwrap().data())
        };
        let check = |what: &str, actual: &[f32], expected: &[f32], tolerance: f64| {
            let error = compute_relative_error(actual, expected, 0.0);
            assert!(
                error < tolerance,
                "{name} with {kind} on {}: {what} has error {error:.1e}",
                engine.describe_kernels()
            );
        };
        let plan = create_plan(&[
            ("model.architecture", name),
            ("model.activation", "silu"),
            ("data.size", &size.to_string()),
            ("train.label_smoothing", "0"),
            ("model.layers", if name == "custom" { CUSTOM_LAYERS } else { "[]" }),
            ("optimizer.kind", kind),
            ("optimizer.filter_lr", "0.001"),
            ("optimizer.bias_lr", "0.002"),
            ("optimizer.head_lr", "0.003"),
            ("optimizer.weight_decay", "1e-4"),
            ("optimizer.adamw_lr", "0.001"),
            ("optimizer.adamw_betas", "[0.8, 0.99]"),
            // A gradient's rounding error is divided by this, so a small one would loosen the tolerance.
            ("optimizer.adamw_epsilon", "0.01"),
            ("optimizer.adamw_weight_decay", "0.3"),
            ("optimizer.head_lr_ratio", "3"),
            ("optimizer.lr", "0.002"),
            ("optimizer.momentum", "0.9"),
            ("optimizer.l2_penalty", "0.05"),
            ("optimizer.nesterov", &nesterov.to_string()),
        ]);
        let before = generate_weights(list_tensor_shapes(&plan.architecture(), CLASS_COUNT));
        let pixels = (0..BATCH_SIZE * 3 * size * size).map(|index| generate_value(index, 0)).collect();
        let images = engine.create_tensor(pixels, [BATCH_SIZE, 3, size, size]);
        let labels: Vec<_> = (0..BATCH_SIZE).map(|image| image % CLASS_COUNT).collect();
        let mut learner = Learner::new(engine, &plan, before.clone(), create_zeros_like(&before), None);
        let logits = engine.read(learner.network.infer(engine, images.clone())).unwrap();
        check("logits", &logits, &get_expected("logits"), tolerances.values);

        let mut params = learner.network.graph.params.clone();
        params.sort_by(|a, b| a.name.cmp(&b.name));
        let tracked = learner.network.forward_tracked(engine, images.clone(), &vec![true; params.len()]);
        let gradients = engine.cross_entropy(tracked.logits, &labels, 0.0, None).loss.backward();
        let gradient = engine.read(tracked.params.grad(&gradients).unwrap()).unwrap();
        for (param, expected) in params.iter().zip(get_expected("gradients").chunks(SAMPLE_COUNT)) {
            let actual: Vec<_> = sample_values(&gradient[param.range()]).map(|sum| sum / BATCH_SIZE as f32).collect();
            check(&format!("the gradient of {}", param.name), &actual, expected, tolerances.gradients);
        }

        let rates = Rates { scale: 1.0, stem_scale: 1.0, batch_fraction: 1.0, average: 0.0 };
        let run_step =
            |_| engine.read(learner.step(images.clone(), &labels, rates).loss).unwrap()[0] / BATCH_SIZE as f32;
        check("losses", &Vec::from_iter((0..STEP_COUNT).map(run_step)), &get_expected("losses"), tolerances.values);
        let after = learner.network.to_weights(engine).unwrap();
        for (param, expected) in params.iter().zip(get_expected("updates").chunks(SAMPLE_COUNT)) {
            let [after, before] = [&after, &before].map(|weights| sample_values(&weights[&param.name].values));
            let actual: Vec<_> = after.zip(before).map(|(after, before)| after - before).collect();
            check(&format!("the update of {}", param.name), &actual, expected, tolerances.gradients);
        }
    }
}

#[test]
fn logits_gradients_and_ten_steps_match_pytorch() {
    // A scale near 1 is rounded by up to 6e-8 in each step, and its whole update is about 2e-3.
    assert_resnets_match_pytorch(&super::create_f32_engine(), Tolerances { values: 2e-5, gradients: 1e-3 });
}
