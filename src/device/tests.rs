//! The GPU against the CPU, PyTorch and the reference executor, with every shader index checked.
//! The ignored tests need a Vulkan, Metal or DirectX adapter, and fail without one. `.ci/run` gives them lavapipe.

use super::Workload;
use super::benchmark::{NORMALISATION, generate_noise};
use super::gpu_selection::choose_precision;
use super::self_test::{Probe, SelfTestTolerances};
use crate::backend::Engine;
use crate::backend::gpu::{Gpu, list_adapters};
use crate::backend::update::LossScaler;
use crate::config::{DataProfile, PRESETS, Precision, RunPlan, Settings, create_plan};
use crate::dataset::augment::{AugmentParams, Framing};
use crate::model::conformance::{Tolerances, assert_random_graphs_match_reference, compute_relative_error};
use crate::model::initialise_weights;
use crate::monitor::NullMonitor;
use crate::optim::tests::{
    assert_matches_pytorch, mixing::assert_mixed_steps_match_definition, resnets::assert_resnets_match_pytorch,
};
use crate::optim::{Learner, Rates, create_zeros_like};
use anyhow::bail;
use std::sync::Arc;

fn open_gpu(precision: Precision) -> Gpu {
    let gpu = Gpu::open(list_adapters().first().expect("no graphics adapter")).unwrap();
    assert!(precision == Precision::F32 || gpu.has_tensor_cores(), "no tensor cores");
    gpu.with_precision(precision)
}

fn create_engine(gpu: Gpu) -> Engine {
    Engine::Gpu(Arc::new(gpu))
}

#[track_caller]
fn assert_step_matches_cpu(
    plan: &RunPlan,
    gpus: impl IntoIterator<Item = Gpu>,
    tolerances: impl Fn(Precision) -> SelfTestTolerances,
) {
    let workload = Workload::Training { plan, class_count: 10 };
    let expected = Probe::run_on_cpu(workload).unwrap();
    for (index, gpu) in gpus.into_iter().enumerate() {
        let tolerances = tolerances(gpu.precision());
        let actual = Probe::run(&create_engine(gpu), workload).unwrap();
        assert_eq!(actual.find_mismatch(&expected, tolerances), None, "GPU {index} on {:?}", plan.architecture());
    }
}

#[test]
#[ignore = "needs a graphics adapter"]
fn f32_matches_pytorch() {
    let engine = create_engine(open_gpu(Precision::F32));
    assert_matches_pytorch(&engine, [1e-5, 1e-4, 1e-4]);
    assert_resnets_match_pytorch(&engine, Tolerances { values: 1e-4, gradients: 1e-3 });
}

#[test]
#[ignore = "needs a graphics adapter"]
fn mixed_steps_match_the_definition_and_adamw_passes_the_self_test() {
    assert_mixed_steps_match_definition(&create_engine(open_gpu(Precision::F32)));
    let plan = create_plan(&[("optimizer.kind", "adamw"), ("augment.cutmix", "1"), ("model.widths", "[8, 8]")]);
    assert_step_matches_cpu(&plan, [Precision::F32, Precision::F16].map(open_gpu), SelfTestTolerances::for_precision);
}

#[test]
#[ignore = "needs a graphics adapter"]
fn f16_matches_pytorch() {
    // As in bf16, one flipped pool argmax separates the two runs over ten steps. A missing update has error 1.
    assert_matches_pytorch(&create_engine(open_gpu(Precision::F16)), [0.01, 0.1, 0.4]);
}

#[test]
#[ignore = "needs a graphics adapter"]
fn random_graphs_match_the_reference_in_f32() {
    let tolerances = Tolerances { values: 1e-4, gradients: 1e-3 };
    assert_random_graphs_match_reference(&create_engine(open_gpu(Precision::F32)), 0..40, false, tolerances);
    // Buffers that hold one or two images' maps.
    let sharded = create_engine(open_gpu(Precision::F32).with_max_buffer_bytes(12_000));
    assert_random_graphs_match_reference(&sharded, 40..60, false, tolerances);
}

#[test]
#[ignore = "needs a graphics adapter"]
fn random_graphs_match_the_reference_in_f16() {
    // Each stored map has a relative error of 2^-11, and a path through a graph rounds up to about 40 times.
    let tolerances = Tolerances { values: 0.01, gradients: 0.02 };
    assert_random_graphs_match_reference(&create_engine(open_gpu(Precision::F16)), 0..20, true, tolerances);
}

#[test]
#[ignore = "needs a graphics adapter"]
fn widths_across_tile_edges_match_the_cpu_with_large_tiles_small_tiles_and_shards() {
    let plan = create_plan(&[("model.widths", "[70, 131]"), ("data.size", "11")]);
    let gpus = [Precision::F32, Precision::F16].map(open_gpu).into_iter().flat_map(|gpu| {
        [
            gpu.clone().with_tile_batch_size(1),
            gpu.clone().with_tile_batch_size(100_000),
            gpu.with_max_buffer_bytes(32_000),
        ]
    });
    assert_step_matches_cpu(&plan, gpus, |precision| match precision {
        Precision::F32 => SelfTestTolerances { forward: 1e-4, backward: 2e-3 },
        Precision::F16 => SelfTestTolerances::for_precision(precision),
    });
}

#[test]
#[ignore = "needs a graphics adapter"]
fn every_preset_steps_as_on_the_cpu_at_its_real_widths_and_tiles() {
    for (name, _) in PRESETS {
        let plan = Settings::preset(name).unwrap().to_config().unwrap().resolve(DataProfile::TUNED);
        let batch_size = plan.train.batch_size;
        let gpus =
            [Precision::F32, Precision::F16].map(|precision| open_gpu(precision).with_tile_batch_size(batch_size));
        assert_step_matches_cpu(&plan, gpus, SelfTestTolerances::for_precision);
    }
}

#[test]
#[ignore = "needs a graphics adapter"]
fn an_overflow_skips_the_step_and_lowers_the_loss_scale_and_finite_steps_raise_it() {
    let plan = create_plan(&[("model.widths", "[16, 16]"), ("data.size", "12")]);
    let (engine, images) = (create_engine(open_gpu(Precision::F16)), generate_noise(12, 8));
    let before = initialise_weights(&plan.architecture(), 2, 0);
    let run_step = |scale: f32, finite_step_count| {
        let mut learner = Learner::new(&engine, &plan, before.clone(), create_zeros_like(&before), None);
        let initial_params = engine.read(learner.network.params.clone()).unwrap();
        learner.loss_scaler = engine.create_loss_scaler(scale, finite_step_count);
        let batch =
            engine.render_from_host(&images, NORMALISATION, &Vec::from_iter((0..8).map(AugmentParams::identity)), 12);
        learner.step(
            batch,
            &[0, 1].repeat(4),
            Rates { scale: 1.0, stem_scale: 1.0, batch_fraction: 1.0, average: 0.0 },
        );
        let [params, gradient, state] =
            [learner.network.params, learner.velocity.params, learner.loss_scaler.unwrap().state]
                .map(|tensor| engine.read(tensor).unwrap());
        (params != initial_params, gradient, state)
    };
    let scale = LossScaler::INITIAL_SCALE;
    let (has_moved, gradient, state) = run_step(scale, 0);
    assert_eq!((has_moved, state), (true, vec![scale, 1.0]));

    // A power of two changes no rounding, except of values below f16's smallest normal number.
    let (_, rescaled_gradient, state) = run_step(8.0 * scale, 1999);
    assert!(compute_relative_error(&rescaled_gradient, &gradient, 0.0) < 1e-3);
    assert_eq!(state, [16.0 * scale, 0.0]);

    let (has_moved, velocity, state) = run_step(2f32.powi(30), 5);
    assert_eq!((has_moved, state), (false, vec![2f32.powi(28), 0.0]));
    assert!(velocity.iter().all(|&value| value == 0.0));
}

#[test]
#[ignore = "needs a graphics adapter"]
fn images_in_several_buffers_render_as_on_the_cpu() {
    let images = generate_noise(9, 20);
    let (cpu, gpu) = (Engine::cpu().unwrap(), create_engine(open_gpu(Precision::F32).with_max_buffer_bytes(1000)));
    for (padding, size, crop_area) in [
        ("reflect", 6, "1"),
        ("reflect", 9, "1"),
        ("zero", 6, "1"),
        ("zero", 9, "1"),
        ("reflect", 20, "1"),
        ("zero", 9, "0.3"),
        ("reflect", 14, "0.3"),
    ] {
        let settings = [
            ("augment.cutout", "4"),
            ("augment.contrast", "0.2"),
            ("augment.brightness", "0.2"),
            ("augment.padding", padding),
            ("augment.crop_area", crop_area),
        ];
        let augment = create_plan(&settings).augment;
        let augmentations: Vec<_> =
            (0..20).rev().map(|image| AugmentParams::sample(&augment, Framing::whole(9), 0, 0, image)).collect();
        let render = |engine: &Engine| {
            engine.read(engine.upload_dataset(&images, NORMALISATION).render_batch(&augmentations, size)).unwrap()
        };
        assert!(compute_relative_error(&render(&gpu), &render(&cpu), 0.0) < 1e-5, "{padding} at {size}");
    }
}

#[test]
fn the_self_test_notices_a_wrong_step() {
    let run_probe = |activation| {
        let plan = create_plan(&[("model.activation", activation), ("model.widths", "[8, 8]")]);
        Probe::run_on_cpu(Workload::Training { plan: &plan, class_count: 10 }).unwrap()
    };
    let expected = run_probe("silu");
    assert_eq!(run_probe("silu").find_mismatch(&expected, SelfTestTolerances::for_precision(Precision::F32)), None);
    assert!(run_probe("gelu").find_mismatch(&expected, SelfTestTolerances::for_precision(Precision::F16)).is_some());
}

#[test]
fn f16_is_chosen_only_if_it_is_correct_and_not_slower() {
    use Precision::{F16, F32};
    let choose = |correct: &[Precision], f16_seconds: f64| {
        let run_self_test = |precision| if correct.contains(&precision) { Ok(()) } else { bail!("wrong") };
        let time_batch = |precision| Ok(if precision == F16 { f16_seconds } else { 1.0 });
        choose_precision(F16, run_self_test, time_batch, 0.1, &NullMonitor).ok()
    };
    assert_eq!(choose(&[F16, F32], 0.5), Some(F16));
    assert_eq!(choose(&[F16, F32], 2.0), Some(F32));
    assert_eq!(choose(&[F16], 2.0), Some(F16));
    assert_eq!(choose(&[F32], 0.5), Some(F32));
    assert_eq!(choose(&[], 0.5), None);
}
