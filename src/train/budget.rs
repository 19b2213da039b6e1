//! Times the device, and chooses the settings of a run that fits a time budget.

use super::deadline::Costs;
use super::setup::Setup;
use crate::backend::Engine;
use crate::config::{
    Auto, Config, DataProfile, Mirror, RunPlan, Settings, TUNED_WIDTHS, balance_batch_size, choose_batch_size,
    choose_widths,
};
use crate::device::benchmark::{Benchmark, generate_noise, measure_median};
use crate::error::usage;
use crate::infer::{count_batch_views, estimate_tta_views};
use crate::models::AIRBENCH;
use crate::monitor::Monitor;
use anyhow::Result;
use std::collections::BTreeSet;
use std::time::Instant;

/// Widths in ascending order, each with an estimate of the minimum epochs for which it is the best choice.
const CANDIDATE_WIDTHS: [([usize; 3], f64); 4] =
    [([32, 64, 128], 0.0), ([64, 128, 128], 2.0), (TUNED_WIDTHS, 5.0), ([128, 384, 384], 14.0)];
/// The batch size is lowered until a run has this many steps.
const TARGET_STEP_COUNT: f64 = 400.0;
const MIN_BATCH_SIZE: usize = 64;
/// The fraction of the budget spent on timing, and its upper limit.
const TIMING_FRACTION: f64 = 0.04;
const MAX_TIMING_SECONDS: f64 = 15.0;
/// A shorter step is mostly overhead, as on a large GPU, and does not extrapolate to larger networks.
const MIN_RELIABLE_STEP_SECONDS: f64 = 0.01;
/// The cost of saving and reporting an epoch: a constant, and a term for each parameter.
const SAVE_SECONDS: f64 = 0.02;
const SAVE_SECONDS_PER_PARAM: f64 = 2e-8;

pub fn get_remaining_seconds(deadline: Instant) -> f64 {
    deadline.saturating_duration_since(Instant::now()).as_secs_f64()
}

/// Resolves `config`, choosing the epochs, and the widths and batch size unless the user set them.
pub fn fit_plan(
    config: &Config,
    setup: &Setup,
    engine: &Engine,
    settings: &Settings,
    deadline: Instant,
    monitor: &dyn Monitor,
) -> Result<(RunPlan, Costs)> {
    let mut config = config.clone();
    config.schedule.revisions.clear();
    if settings.is_user_set("train.epochs") {
        monitor.log_note("--time decides the epochs, so train.epochs is replaced.");
    }
    let (image_count, size) = (setup.splits.train.len(), config.data.size);
    let chooses_widths = config.model.architecture == AIRBENCH
        && !settings.is_user_set("model.widths")
        && config.model.init.is_empty()
        && size > 1 << CANDIDATE_WIDTHS[0].0.len();
    let chooses_batch_size = !settings.is_user_set("train.batch_size");
    let max_batch_size = choose_batch_size(image_count, size);

    // A rough timing of a small network, scaled by FLOPs, selects the widths and the batch size.
    let mut trial = setup.create_plan(&config);
    if chooses_widths {
        trial.model.widths = choose_widths(CANDIDATE_WIDTHS[1].0, size);
    }
    if chooses_batch_size {
        trial.train.batch_size = max_batch_size.min(2 * MIN_BATCH_SIZE);
    }
    let mut trial_costs = measure_costs(&trial, setup, engine, 0.0)?;
    let is_unreliable = trial_costs.step.values().all(|&seconds| seconds < MIN_RELIABLE_STEP_SECONDS);
    if chooses_batch_size && is_unreliable && trial.train.batch_size < max_batch_size {
        trial.train.batch_size = max_batch_size;
        trial_costs = measure_costs(&trial, setup, engine, 0.0)?;
    }
    let extrapolate_epochs = |config: &Config| {
        let flop_ratio = config.architecture().count_flops(size) / trial.architecture().count_flops(size);
        estimate_epochs(get_remaining_seconds(deadline) / flop_ratio, &trial_costs, &trial, image_count)
    };
    if chooses_widths {
        // Small data sets need more epochs for as many steps.
        let epoch_scale = (DataProfile::TUNED.train_count as f64 / image_count as f64).max(1.0);
        // The smallest candidate remains if none fits.
        for (widths, min_epochs) in CANDIDATE_WIDTHS.into_iter().rev() {
            config.model.widths = Auto::of(choose_widths(widths, size));
            if extrapolate_epochs(&config) >= min_epochs * epoch_scale {
                break;
            }
        }
    }
    if chooses_batch_size {
        let batch_size = (extrapolate_epochs(&config) * image_count as f64 / TARGET_STEP_COUNT) as usize;
        let batch_size = batch_size.max(MIN_BATCH_SIZE).min(max_batch_size);
        config.train.batch_size = Auto::of(balance_batch_size(batch_size, image_count));
    }

    let mut plan = setup.create_plan(&config);
    let timing_seconds = (get_remaining_seconds(deadline) * TIMING_FRACTION).min(MAX_TIMING_SECONDS);
    let costs = measure_costs(&plan, setup, engine, timing_seconds)?;
    let epochs = estimate_epochs(get_remaining_seconds(deadline), &costs, &plan, image_count);
    let epochs_per_step = 1.0 / plan.count_steps_per_epoch(image_count) as f64;
    if epochs < epochs_per_step {
        return Err(usage!(
            "--time leaves no room to train: {:.1} s are left after starting up, and scoring the model takes {:.1} s on this machine. Give a longer --time",
            get_remaining_seconds(deadline),
            costs.finish
        ));
    }
    plan.train.epochs = ((epochs * 100.0).floor() / 100.0).max(epochs_per_step);
    Ok((plan, costs))
}

/// The epochs of `plan` that fit in `seconds`, together with the final scoring.
fn estimate_epochs(seconds: f64, costs: &Costs, plan: &RunPlan, image_count: usize) -> f64 {
    let scales = &plan.train.scales;
    let step_seconds =
        scales.iter().map(|&scale| costs.step[&plan.scale_spatial_size(scale)]).sum::<f64>() / scales.len() as f64;
    (seconds - costs.finish) / (step_seconds * plan.count_steps_per_epoch(image_count) as f64 + costs.epoch_end)
}

/// Times `plan` for about `seconds`.
fn measure_costs(plan: &RunPlan, setup: &Setup, engine: &Engine, seconds: f64) -> Result<Costs> {
    let (splits, size, architecture) = (&setup.splits, plan.data.size, plan.architecture());
    let batch_size = plan.get_batch_size(splits.train.len());
    engine.check_memory(&architecture, size, batch_size, setup.dataset.images.pixels.len())?;
    let images = generate_noise(size, batch_size.min(MIN_BATCH_SIZE));
    let mut benchmark = Benchmark::new(engine, plan, batch_size, &images, setup.dataset.classes.len());

    // The first step also allocates.
    benchmark.time_step(size)?;
    let spatial_sizes: BTreeSet<_> = plan.train.scales.iter().map(|&scale| plan.scale_spatial_size(scale)).collect();
    let seconds_per_timing = seconds / (spatial_sizes.len() + 1) as f64;
    let time_step = |size| Ok((size, measure_median(1, seconds_per_timing, || benchmark.time_step(size))?));
    let step = spatial_sizes.into_iter().map(time_step).collect::<Result<_>>()?;
    let tta_threshold = if splits.validation.is_empty() { 1.0 } else { plan.train.tta_threshold };
    let held_out_count = splits.validation.len() + splits.test.len();
    let final_view_count =
        splits.validation.len() + estimate_tta_views(held_out_count, plan.augment.mirror != Mirror::Off, tta_threshold);
    let view_count = count_batch_views(engine.as_cpu().is_none(), size).min(final_view_count);
    // The median of two timings is the lower, which excludes allocation.
    let view_seconds =
        measure_median(2, seconds_per_timing, || benchmark.time_inference(view_count))? / view_count as f64;

    let param_count = architecture.build_graph(setup.dataset.classes.len()).param_len();
    let save_seconds = SAVE_SECONDS + SAVE_SECONDS_PER_PARAM * param_count as f64;
    Ok(Costs {
        step,
        epoch_end: view_seconds * splits.validation.len() as f64 + save_seconds,
        finish: view_seconds * final_view_count as f64 + 3.0 * save_seconds,
    })
}
