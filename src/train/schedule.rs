//! What each step does, as a function of its index.

use crate::config::{Decay, RunPlan};
use crate::monitor::format_count;
use crate::optim::Rates;
use std::fmt;
use std::ops::Range;

/// Warm-up starts at this fraction of the peak rates.
const WARMUP_START: f64 = 0.2;
/// Keeps a product that should be an integer, such as 0.1 x 30, from rounding in the wrong direction.
const ROUNDING_EPSILON: f64 = 1e-9;

pub struct Schedule<'a> {
    plan: &'a RunPlan,
    image_count: usize,
    pub steps_per_epoch: usize,
    pub step_count: usize,
}

pub struct Step {
    pub epoch: usize,
    /// The part of the epoch's order that it trains on.
    pub samples: Range<usize>,
    pub ends_epoch: bool,
    /// Whether `train.hard_start` has been reached.
    pub is_hard_phase: bool,
    /// The input's height and width.
    pub spatial_size: usize,
    pub rates: Rates,
}

/// What is planned from step `first_step` on. A run that is never revised has one segment.
struct Segment {
    first_step: usize,
    /// The schedule's progress at that step, from 0 to 1.
    progress: f64,
    step_count: usize,
}

impl Segment {
    fn compute_progress(&self, index: usize) -> f64 {
        self.progress
            + (1.0 - self.progress) * (index - self.first_step) as f64 / (self.step_count - self.first_step) as f64
    }
}

impl<'a> Schedule<'a> {
    pub fn new(plan: &'a RunPlan, image_count: usize) -> Self {
        let steps_per_epoch = plan.count_steps_per_epoch(image_count);
        let step_count = (plan.train.epochs * steps_per_epoch as f64 - ROUNDING_EPSILON).ceil().max(1.0) as usize;
        Self { plan, image_count, steps_per_epoch, step_count }
    }

    /// The last may be partial.
    pub fn count_epochs(&self) -> usize {
        self.step_count.div_ceil(self.steps_per_epoch)
    }

    /// Images trained on by the steps before `step`.
    pub fn count_images_before(&self, step: usize) -> usize {
        step / self.steps_per_epoch * self.image_count + step % self.steps_per_epoch * self.plan.train.batch_size
    }

    /// The learning rate that logs show: that of the convolution weights.
    pub fn compute_conv_rate(&self, rates: Rates) -> f64 {
        rates.scale * self.get_peak_conv_rate()
    }

    pub fn get_peak_conv_rate(&self) -> f64 {
        self.plan.optimizer.get_conv_rate().1
    }

    /// The step at which each earlier segment was replaced, and the step count that it planned.
    fn list_revisions(&self) -> impl Iterator<Item = [usize; 2]> {
        self.plan.schedule.revisions.iter().map(|ratios| {
            let [end_step, step_count] = ratios.map(|ratio| (ratio * self.step_count as f64).round() as usize);
            [end_step, step_count.max(end_step + 1)]
        })
    }

    fn find_segment(&self, index: usize) -> Segment {
        let mut segment = Segment { first_step: 0, progress: 0.0, step_count: self.step_count };
        for [end_step, step_count] in self.list_revisions() {
            segment.step_count = step_count;
            if index < end_step {
                break;
            }
            segment = Segment {
                first_step: end_step,
                progress: segment.compute_progress(end_step),
                step_count: self.step_count,
            };
        }
        segment
    }

    /// The settings of a run that has the same first `completed_count` steps, and `step_count` in total.
    pub fn revise_plan(&self, completed_count: usize, step_count: usize) -> RunPlan {
        // With just enough decimals to recover the count by rounding.
        let compute_ratio = |count: usize, total: usize| {
            let denominator = 10usize.pow(total.ilog10() + 2);
            (count * denominator / total) as f64 / denominator as f64
        };
        let mut plan = self.plan.clone();
        plan.train.epochs = compute_ratio(step_count, self.steps_per_epoch);
        let revisions = self.list_revisions().chain([[completed_count, self.step_count]]);
        plan.schedule.revisions =
            revisions.map(|counts| counts.map(|count| compute_ratio(count, step_count))).collect();
        plan
    }

    pub fn get_step(&self, index: usize) -> Step {
        let RunPlan { train, schedule, optimizer, .. } = self.plan;
        let batch_size = self.plan.get_batch_size(self.image_count);
        let start = index % self.steps_per_epoch * batch_size;
        let samples = start..self.image_count.min(start + batch_size);

        let segment = self.find_segment(index);
        let progress = segment.compute_progress(index);
        let decay_progress = (progress - schedule.warmup) / (1.0 - schedule.warmup);
        let decay_factor = match schedule.decay {
            Decay::Linear => 1.0 - decay_progress,
            Decay::Cosine => 0.5 + 0.5 * (std::f64::consts::PI * decay_progress).cos(),
            Decay::Constant => 1.0,
            Decay::Step => {
                let passed = schedule.milestones.iter().filter(|&&milestone| progress + ROUNDING_EPSILON >= milestone);
                passed.map(|_| schedule.gamma).product()
            }
        };
        let scale = if progress < schedule.warmup {
            WARMUP_START + (1.0 - WARMUP_START) * progress / schedule.warmup
        } else {
            schedule.floor + (1.0 - schedule.floor) * decay_factor
        };
        let averaged_count = (index + 1 + (schedule.average * segment.step_count as f64).round() as usize)
            .saturating_sub(segment.step_count);
        let rates = Rates {
            scale,
            stem_scale: if progress < optimizer.stem_bias_share {
                1.0 - progress / optimizer.stem_bias_share
            } else {
                0.0
            },
            batch_fraction: samples.len() as f64 / batch_size as f64,
            average: if averaged_count == 0 { 0.0 } else { 1.0 / averaged_count as f64 },
        };
        // Counted back from the end, so that even the shortest run finishes at the last size.
        let phases_left = (1.0 - segment.compute_progress(index + 1)) * train.scales.len() as f64 + ROUNDING_EPSILON;
        let phase = (train.scales.len() - 1).saturating_sub(phases_left as usize);
        Step {
            epoch: index / self.steps_per_epoch,
            ends_epoch: samples.end == self.image_count || index + 1 == self.step_count,
            is_hard_phase: progress + ROUNDING_EPSILON >= train.hard_start,
            samples,
            spatial_size: self.plan.scale_spatial_size(train.scales[phase]),
            rates,
        }
    }
}

impl fmt::Display for Schedule<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let epochs = (self.plan.train.epochs * 100.0).round() / 100.0;
        let [batch_size, step_count] = [self.plan.get_batch_size(self.image_count), self.step_count].map(format_count);
        write!(formatter, "{epochs} epochs in batches of {batch_size}, which is {step_count} steps")
    }
}
