//! Revises a run's step count to meet its deadline when throughput differs from the initial timing, as it does
//! under thermal throttling.

use super::schedule::Schedule;
use std::collections::BTreeMap;
use std::ops::Range;

/// How many times in a run its throughput is measured.
const CHECK_COUNT: f64 = 12.0;
/// A forecast within this fraction of the budget needs no revision.
const TOLERANCE: f64 = 0.025;
/// The largest factor by which one revision changes the remaining steps, some of which the rate decay needs.
const MAX_STEP_RATIO: f64 = 4.0;

/// Seconds that the parts of a run take.
#[derive(Clone)]
pub struct Costs {
    /// By the input's spatial size.
    pub step: BTreeMap<usize, f64>,
    /// Validation and saving.
    pub epoch_end: f64,
    /// Calibration and the test score.
    pub finish: f64,
}

impl Costs {
    fn estimate_seconds(&self, schedule: &Schedule, step_range: Range<usize>) -> f64 {
        let steps = step_range.map(|index| schedule.get_step(index));
        steps.map(|step| self.step[&step.spatial_size] + if step.ends_epoch { self.epoch_end } else { 0.0 }).sum()
    }
}

/// Times are seconds of training.
pub struct DeadlineController {
    costs: Costs,
    budget_seconds: f64,
    /// The completed steps and the time at the last check.
    checked_step_count: usize,
    checked_seconds: f64,
}

impl DeadlineController {
    pub fn new(costs: Costs, budget_seconds: f64) -> Self {
        Self { costs, budget_seconds, checked_step_count: 0, checked_seconds: 0.0 }
    }

    /// A new step count for the whole run, if `schedule` would end early or late.
    pub fn revise_step_count(&mut self, schedule: &Schedule, completed_count: usize, seconds: f64) -> Option<usize> {
        let Self { ref costs, budget_seconds, checked_step_count, checked_seconds } = *self;
        let interval = seconds - checked_seconds;
        if interval < budget_seconds / CHECK_COUNT
            || checked_seconds > budget_seconds
            || completed_count == schedule.step_count
        {
            return None;
        }
        (self.checked_step_count, self.checked_seconds) = (completed_count, seconds);
        let slowdown = interval / costs.estimate_seconds(schedule, checked_step_count..completed_count);
        let available_seconds = budget_seconds - seconds - slowdown * costs.finish;
        let required_seconds = slowdown * costs.estimate_seconds(schedule, completed_count..schedule.step_count);
        let is_averaging = schedule.get_step(completed_count).rates.average > 0.0;
        let ratio = (available_seconds / required_seconds).clamp(1.0 / MAX_STEP_RATIO, MAX_STEP_RATIO);
        let step_count = completed_count + ((schedule.step_count - completed_count) as f64 * ratio).ceil() as usize;
        let misses_deadline = (available_seconds - required_seconds).abs() > TOLERANCE * budget_seconds;
        (misses_deadline && !is_averaging && step_count != schedule.step_count).then_some(step_count)
    }
}
