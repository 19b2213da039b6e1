//! Chooses the images of each step: shuffled epochs, or hard-example sampling.
//!
//! Hard-example sampling trains in passes. Each pass is drawn from the images whose label had the lowest
//! probability at their last visit, so it needs no extra forward pass.

use super::schedule::Step;
use crate::config::RunPlan;
use crate::dataset::augment::shuffle_epoch;
use crate::infer::softmax;
use crate::random::{Random, RandomStream};
use crate::run::SamplerState;
use std::collections::VecDeque;

/// The range of the uniform noise that is added to each rank, as a fraction of the image count. It gives an
/// image with a stale score a chance to be scored again.
const RANK_NOISE: f32 = 0.5;
/// Ranks above any error, so that each image is visited once before any is visited twice.
const UNVISITED_ERROR: f32 = 2.0;

/// One image of a batch.
pub struct Sample {
    /// Its index in the data set.
    pub image: usize,
    /// How often it was trained on before, which keys its augmentation.
    pub visit_index: usize,
}

pub struct Sampler<'a> {
    /// The training split. A *position* is an index into it.
    images: &'a [usize],
    seed: u64,
    pass_len: usize,
    /// The positions of the current shuffled epoch.
    epoch_order: Vec<usize>,
    /// `None` if the run never samples hard examples.
    state: Option<SamplerState>,
    /// The positions of each batch whose logits have not been recorded, oldest first.
    unscored_batches: VecDeque<Vec<usize>>,
}

impl<'a> Sampler<'a> {
    /// `stored` is the state in the run's checkpoint.
    pub fn new(plan: &RunPlan, images: &'a [usize], stored: Option<SamplerState>) -> Self {
        let create_state = || SamplerState {
            errors: vec![UNVISITED_ERROR; images.len()],
            visit_counts: vec![0; images.len()],
            queue: Vec::new(),
        };
        let batch_size = plan.get_batch_size(images.len());
        let batch_count = (plan.train.hard_fraction * images.len() as f64) as usize / batch_size;
        Self {
            images,
            seed: plan.seed,
            pass_len: batch_count.max(1) * batch_size,
            epoch_order: Vec::new(),
            state: (plan.train.hard_fraction < 1.0).then(|| stored.unwrap_or_else(create_state)),
            unscored_batches: VecDeque::new(),
        }
    }

    /// Whether each batch's logits must be given to [`record_logits`](Self::record_logits).
    pub fn needs_logits(&self) -> bool {
        self.state.is_some()
    }

    /// Whether `step` begins a pass, which needs the logits of every earlier step.
    pub fn begins_pass(&self, step: &Step) -> bool {
        step.is_hard_phase && self.state.as_ref().is_some_and(|state| state.queue.len() < step.samples.len())
    }

    /// For a checkpoint, once every batch has been recorded.
    pub fn get_state(&self) -> Option<SamplerState> {
        assert!(self.unscored_batches.is_empty(), "a checkpoint needs the logits of every step");
        self.state.clone()
    }

    pub fn sample_batch(&mut self, step: &Step) -> Vec<Sample> {
        let begins_pass = self.begins_pass(step);
        let positions = match &mut self.state {
            Some(state) if step.is_hard_phase => {
                if begins_pass {
                    assert!(self.unscored_batches.is_empty(), "a pass needs the logits of every earlier step");
                    let key = [self.seed, step.epoch as u64, step.samples.start as u64];
                    state.queue = select_pass(&state.errors, self.pass_len, Random::new(RandomStream::Pass, &key));
                }
                state.queue.split_off(state.queue.len() - step.samples.len())
            }
            _ => {
                if self.epoch_order.is_empty() || step.samples.start == 0 {
                    self.epoch_order = shuffle_epoch(&Vec::from_iter(0..self.images.len()), self.seed, step.epoch);
                }
                self.epoch_order[step.samples.clone()].to_vec()
            }
        };
        let visit = |&position: &usize| {
            let visit_index = self.state.as_mut().map_or(step.epoch, |state| {
                state.visit_counts[position] += 1;
                state.visit_counts[position] - 1
            });
            Sample { image: self.images[position], visit_index }
        };
        let samples = positions.iter().map(visit).collect();
        if self.needs_logits() {
            self.unscored_batches.push_back(positions);
        }
        samples
    }

    /// `logits` is `[batch, classes]`, for the oldest batch not yet recorded. `labels` is the data set's.
    pub fn record_logits(&mut self, logits: &[f32], labels: &[usize]) {
        let (Some(state), Some(positions)) = (&mut self.state, self.unscored_batches.pop_front()) else { return };
        for (row, &position) in logits.chunks(logits.len() / positions.len()).zip(&positions) {
            state.errors[position] = 1.0 - softmax(row, 1.0)[labels[self.images[position]]] as f32;
        }
    }
}

/// The `pass_len` positions with the highest noisy rank by error, shuffled.
fn select_pass(errors: &[f32], pass_len: usize, mut random: Random) -> Vec<usize> {
    let mut positions = Vec::from_iter(0..errors.len());
    positions.sort_by(|&a, &b| errors[a].total_cmp(&errors[b]));
    let noise_limit = RANK_NOISE * errors.len() as f32 / 2.0;
    let add_noise = |(rank, position)| (rank as f32 + random.sample_symmetric(noise_limit), position);
    let mut ranked: Vec<(f32, usize)> = positions.into_iter().enumerate().map(add_noise).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut pass: Vec<_> = ranked[..pass_len].iter().map(|&(_, position)| position).collect();
    random.shuffle(&mut pass);
    pass
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::create_plan;
    use crate::train::schedule::Schedule;

    #[test]
    fn hard_images_are_in_every_pass_and_easy_ones_in_none() {
        const IMAGE_COUNT: usize = 400;
        let settings = [
            ("train.hard_fraction", "0.5"),
            ("train.hard_start", "0.25"),
            ("train.epochs", "4"),
            ("train.batch_size", "20"),
        ];
        let plan = create_plan(&settings);
        // Every second image of the data set is held out, and an image's error rises with its index.
        let images: Vec<_> = (0..IMAGE_COUNT).map(|position| 2 * position).collect();
        let (schedule, labels) = (Schedule::new(&plan, IMAGE_COUNT), vec![0; 2 * IMAGE_COUNT]);
        let (mut sampler, mut visit_counts) = (Sampler::new(&plan, &images, None), vec![0; IMAGE_COUNT]);
        for index in 0..schedule.step_count {
            let batch = sampler.sample_batch(&schedule.get_step(index));
            for sample in &batch {
                assert_eq!(sample.visit_index, visit_counts[sample.image / 2]);
                visit_counts[sample.image / 2] += 1;
            }
            let logits: Vec<_> = batch.iter().flat_map(|sample| [0.0, sample.image as f32 / 400.0]).collect();
            sampler.record_logits(&logits, &labels);
        }
        // One shuffled epoch and six passes. Noise moves a rank by at most 100, and the cut lies near rank 200.
        assert!(visit_counts[..70].iter().all(|&count| count == 1), "{visit_counts:?}");
        assert!(visit_counts[330..].iter().all(|&count| count == 7), "{visit_counts:?}");
        assert!(visit_counts[170..230].iter().any(|count| (2..7).contains(count)), "{visit_counts:?}");
    }
}
