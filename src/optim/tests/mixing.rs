//! A step with mixup, CutMix and class weights, against explicit copies of the images and the loss's definition.

use crate::backend::Engine;
use crate::config::create_plan;
use crate::dataset::mix::BatchMix;
use crate::infer::softmax;
use crate::model::{compute_relative_error, initialise_weights};
use crate::optim::{Learner, Rates, create_zeros_like};

const SIZE: usize = 9;
const LABELS: [usize; 5] = [0, 1, 0, 2, 0];
/// `5 / (3 * count)`, for each class.
const CLASS_WEIGHTS: [f64; 3] = [5.0 / 9.0, 5.0 / 3.0, 5.0 / 3.0];
const LABEL_SMOOTHING: f64 = 0.1;

pub fn assert_mixed_steps_match_definition(engine: &Engine) {
    let (shape, image_len) = ([LABELS.len(), 3, SIZE, SIZE], 3 * SIZE * SIZE);
    let mut rng = fastrand::Rng::with_seed(0);
    let pixels: Vec<_> = (0..LABELS.len() * image_len).map(|_| rng.f32() - 0.5).collect();
    for key in ["augment.mixup", "augment.cutmix"] {
        let plan = create_plan(&[
            ("model.architecture", "wrn-10-1"),
            ("optimizer.kind", "classic_sgd"),
            ("optimizer.l2_penalty", "0"),
            ("train.class_balance", "1"),
            ("train.label_smoothing", &LABEL_SMOOTHING.to_string()),
            (key, "4"),
        ]);
        let mix = BatchMix::sample(&plan.augment, SIZE, plan.seed, 0).unwrap();
        let get_partner_weight = |index: usize| {
            let is_inside = mix.rows.contains(&(index / SIZE % SIZE)) && mix.columns.contains(&(index % SIZE));
            f32::from(is_inside) * mix.partner_weight
        };
        let mut partners = pixels.clone();
        partners.rotate_right(image_len);
        let mix_pixel =
            |index| (1.0 - get_partner_weight(index)) * pixels[index] + get_partner_weight(index) * partners[index];
        let mixed = engine.create_tensor((0..pixels.len()).map(mix_pixel).collect(), shape);
        let fraction = f64::from((0..image_len).map(get_partner_weight).sum::<f32>()) / image_len as f64;
        assert!((0.05..0.95).contains(&fraction), "{mix:?}");

        let weights = initialise_weights(&plan.architecture(), CLASS_WEIGHTS.len(), 0);
        let mut learner = Learner::new(engine, &plan, weights.clone(), create_zeros_like(&weights), None);
        learner.balance_classes(&LABELS);
        let tracked = learner.network.forward_tracked(engine, mixed, &vec![true; learner.network.graph.params.len()]);
        let logits = engine.read(tracked.logits.without_autodiff()).unwrap();
        let (mut expected_loss, mut expected_grad_bias) = (0.0, [0.0; 3]);
        for (image, row) in logits.chunks(3).enumerate() {
            for (label, weight) in [(LABELS[image], 1.0 - fraction), (LABELS[(image + 4) % 5], fraction)] {
                for (class, probability) in softmax(row, 1.0).into_iter().enumerate() {
                    let target = f64::from(class == label) * (1.0 - LABEL_SMOOTHING) + LABEL_SMOOTHING / 3.0;
                    expected_loss -= (weight * CLASS_WEIGHTS[label] * target * probability.ln()) as f32;
                    expected_grad_bias[class] += (weight * CLASS_WEIGHTS[label] * (probability - target)) as f32;
                }
            }
        }

        let rates = Rates { scale: 1.0, stem_scale: 1.0, batch_fraction: 1.0, average: 0.0 };
        let output = learner.step(engine.create_tensor(pixels.clone(), shape), &LABELS, rates);
        // After the first step, the velocity is the gradient.
        let grad_bias = learner.velocity.to_weights(engine).unwrap().remove("fc.bias").unwrap().values;
        for (name, actual, expected) in [
            ("logits", engine.read(output.logits).unwrap(), &logits[..]),
            ("loss", engine.read(output.loss).unwrap(), &[expected_loss]),
            ("gradient", grad_bias, &expected_grad_bias),
        ] {
            let error = compute_relative_error(&actual, expected, 0.0);
            assert!(error < 1e-4, "{key}: {name} has error {error:.1e}");
        }
    }
}

#[test]
fn mixed_steps_match_the_definition() {
    assert_mixed_steps_match_definition(&super::create_f32_engine());
}
