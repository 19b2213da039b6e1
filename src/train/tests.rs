//! The schedule, and its revisions under a deadline.

use super::deadline::{Costs, DeadlineController};
use super::schedule::Schedule;
use crate::config::{DataProfile, RunPlan, Settings, create_plan};

#[test]
fn a_schedule_covers_each_epoch_once_and_ends_at_full_size() {
    let plan = create_plan(&[
        ("train.epochs", "2.5"),
        ("train.batch_size", "30"),
        ("train.scales", "[0.5, 1.0]"),
        ("schedule.average", "0.2"),
        ("schedule.floor", "0"),
        ("schedule.warmup", "0"),
    ]);
    let schedule = Schedule::new(&plan, 100);
    let steps: Vec<_> = (0..schedule.step_count).map(|index| schedule.get_step(index)).collect();
    assert_eq!(Vec::from_iter(steps[4..8].iter().map(|step| step.samples.clone())), [0..30, 30..60, 60..90, 90..100]);
    assert_eq!(Vec::from_iter((0..10).filter(|&index| steps[index].ends_epoch)), [3, 7, 9]);
    assert_eq!(Vec::from_iter(steps.iter().map(|step| step.spatial_size)), [[16; 5], [32; 5]].concat());
    assert_eq!(Vec::from_iter(steps[7..].iter().map(|step| step.rates.average)), [0.0, 1.0, 0.5]);
    assert_eq!((steps[0].rates.scale, steps[5].rates.scale, schedule.count_images_before(10)), (1.0, 0.5, 260));
}

#[test]
fn the_resnet20_preset_follows_the_papers_schedule() {
    let plan = Settings::preset("resnet20").unwrap().to_config().unwrap().resolve(DataProfile::TUNED);
    let schedule = Schedule::new(&plan, 50_000);
    assert_eq!(schedule.step_count, 64_000);
    for (step, expected) in [(0, 0.1), (31_999, 0.1), (32_000, 0.01), (47_999, 0.01), (48_000, 0.001), (63_999, 0.001)]
    {
        assert!((schedule.compute_conv_rate(schedule.get_step(step).rates) - expected).abs() < 1e-12, "step {step}");
    }
}

#[test]
fn revisions_keep_earlier_steps_and_finish_the_decay() {
    let mut random = fastrand::Rng::with_seed(0);
    let list_steps = |plan: &RunPlan, image_count| {
        let schedule = Schedule::new(plan, image_count);
        let steps = (0..schedule.step_count).map(|index| schedule.get_step(index));
        Vec::from_iter(steps.map(|step| (step.rates.scale, step.rates.stem_scale, step.spatial_size, step.samples)))
    };
    for _ in 0..50 {
        let image_count = random.usize(100..3000);
        let (mut plan, mut completed_count) = (create_plan(&[("train.epochs", "9.3"), ("train.batch_size", "7")]), 0);
        for _ in 0..4 {
            let before = list_steps(&plan, image_count);
            completed_count += random.usize(1..=(before.len() - completed_count) / 2);
            let steps = completed_count + random.usize(4..2 * before.len());
            // As it comes back from config.toml.
            plan = toml::from_str::<RunPlan>(
                &Schedule::new(&plan, image_count).revise_plan(completed_count, steps).to_toml(),
            )
            .unwrap();
            assert_eq!(plan.validate(), Ok(()));
            let after = list_steps(&plan, image_count);
            assert_eq!((after.len(), &after[..completed_count]), (steps, &before[..completed_count]));
            assert!(after.is_sorted_by(|a, b| a.0 > b.0 && a.2 <= b.2));
            let (rate, _, spatial_size, _) = after[steps - 1];
            assert!(
                (rate - before[completed_count].0 / (steps - completed_count) as f64).abs() < 1e-9
                    && spatial_size == 32
            );
        }
    }
}

#[test]
fn a_budgeted_run_meets_its_deadline_when_throughput_changes() {
    // A simulated clock: 100 s fit 900 steps and the final score, at the timed speed.
    let costs = Costs { step: [(25, 0.1), (32, 0.1)].into(), epoch_end: 0.0, finish: 10.0 };
    for (slowdown, onset_seconds) in [(1.0, 0.0), (1.5, 20.0), (0.6, 0.0), (3.0, 0.0), (1.3, 60.0)] {
        let mut plan = create_plan(&[("train.epochs", "9"), ("train.batch_size", "10")]);
        let (mut controller, mut completed_count, mut seconds) =
            (DeadlineController::new(costs.clone(), 100.0), 0, 0.0);
        while completed_count < Schedule::new(&plan, 1000).step_count {
            (completed_count, seconds) =
                (completed_count + 1, seconds + if seconds < onset_seconds { 0.1 } else { 0.1 * slowdown });
            let schedule = Schedule::new(&plan, 1000);
            if let Some(steps) = controller.revise_step_count(&schedule, completed_count, seconds) {
                plan = schedule.revise_plan(completed_count, steps);
            }
        }
        assert!((seconds + 10.0 * slowdown - 100.0).abs() < 3.0, "{slowdown}: {seconds}");
        assert_eq!(plan.schedule.revisions.is_empty(), slowdown == 1.0);
    }
}
