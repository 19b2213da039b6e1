//! The training loop.

use super::deadline::DeadlineController;
use super::divergence::create_divergence_error;
use super::recorder::{PendingCheckpoint, Record, record_run};
use super::sampler::{Sample, Sampler};
use super::schedule::Schedule;
use super::setup::Setup;
use super::{Interrupted, Observer, Progress};
use crate::backend::{DeviceDataset, Engine, PendingRead};
use crate::config::RunPlan;
use crate::dataset::augment::{AugmentParams, Framing};
use crate::infer::{ImageSource, start_logits};
use crate::monitor::ProgressUnit;
use crate::optim::{Learner, StepOutput};
use crate::run::{Checkpoint, History, ModelCard, ModelFile, RunDirectory, StepRow};
use anyhow::{Context, Result};
use std::collections::VecDeque;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

/// Long epochs are also saved this often, so that a kill loses under a minute.
const MAX_SAVE_INTERVAL: Duration = Duration::from_secs(40);
/// A checkpoint holds the whole history. Beyond this many epochs, saves are spaced in proportion to the epoch
/// count, which keeps the bytes written linear in it.
const MAX_EPOCHS_SAVED_SINGLY: usize = 50;
/// Records that may wait for the recorder, for each step that the engine queues. It bounds their memory.
const RECORDS_PER_QUEUED_STEP: usize = 2;

/// A run's description and its history so far. The recorder owns it while the loop runs.
pub struct RunState<'a> {
    pub run: &'a RunDirectory,
    /// As last revised.
    pub plan: RunPlan,
    pub setup: &'a Setup,
    pub engine: &'a Engine,
    pub observer: &'a dyn Observer,
    pub card: ModelCard,
    pub history: History,
}

impl RunState<'_> {
    pub fn create_schedule(&self) -> Schedule<'_> {
        Schedule::new(&self.plan, self.setup.splits.train.len())
    }

    pub fn get_progress(&self) -> Progress<'_> {
        let Self { run, plan, setup: Setup { dataset, splits, .. }, engine, card, history, .. } = self;
        Progress {
            run,
            config: plan,
            dataset,
            splits,
            engine,
            card,
            history,
            epochs: self.create_schedule().count_epochs(),
        }
    }
}

pub struct Session<'a> {
    pub state: RunState<'a>,
    pub device_dataset: DeviceDataset<'a>,
    pub learner: Learner<'a>,
    sampler: Sampler<'a>,
}

impl<'a> Session<'a> {
    pub fn new(
        run: &'a RunDirectory,
        plan: &'a RunPlan,
        setup: &'a Setup,
        engine: &'a Engine,
        observer: &'a dyn Observer,
        checkpoint: Checkpoint,
    ) -> Self {
        let Checkpoint {
            model: ModelFile { card, weights },
            velocity,
            second_moment,
            average,
            history,
            loss_scale,
            sampler,
            ..
        } = checkpoint;
        let mut learner = Learner::new(engine, plan, weights, velocity, average);
        learner.restore_progress(history.steps.len(), second_moment);
        learner.balance_classes(&setup.dataset.collect_labels(&setup.splits.train));
        if let Some(loss_scale) = loss_scale {
            learner.loss_scaler = engine.create_loss_scaler(loss_scale.scale, loss_scale.finite_step_count);
        }
        let device_dataset = engine.upload_dataset(&setup.dataset.images, card.normalisation);
        Self {
            state: RunState { run, plan: plan.clone(), setup, engine, observer, card, history },
            device_dataset,
            learner,
            sampler: Sampler::new(plan, &setup.splits.train, sampler),
        }
    }

    /// Returns once every step is recorded and the last checkpoint is written.
    pub fn train(&mut self, controller: Option<DeadlineController>) -> Result<()> {
        let Self { state, device_dataset, learner, sampler } = self;
        let (sender, receiver) = sync_channel(RECORDS_PER_QUEUED_STEP * state.engine.steps_in_flight());
        let mut training_loop = TrainingLoop {
            run: state.run,
            plan: state.plan.clone(),
            setup: state.setup,
            engine: state.engine,
            observer: state.observer,
            framing: state.card.get_framing(),
            sampler,
            outputs: Vec::new(),
            queue: VecDeque::new(),
            sender,
            completed_step_count: state.history.steps.len(),
            start: Instant::now(),
            previous_seconds: state.history.seconds(),
        };
        // A pool of its own, so that the recorder's parallel iterators never wait for a thread that waits for it.
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(1).build().context("cannot start the recorder's thread")?;
        let mut recording_result = Ok(());
        let (recording, epoch_count) = (&mut recording_result, state.history.epochs.len());
        let training_result = pool.in_place_scope(move |scope| {
            scope.spawn(move |_| *recording = record_run(state, receiver));
            training_loop.run_steps(device_dataset, learner, epoch_count, controller)
        });
        // A failed recorder also stops the loop, with a less specific error.
        recording_result.and(training_result)
    }
}

/// Device work that is not yet recorded, in its order.
enum Queued<'a> {
    /// For each of several steps: the loss, the count of correct predictions and, if the sampler needs them, the logits.
    Outcomes(PendingRead<'a>),
    Record(Record<'a>),
}

struct TrainingLoop<'a, 's> {
    run: &'a RunDirectory,
    /// As last revised.
    plan: RunPlan,
    setup: &'a Setup,
    engine: &'a Engine,
    observer: &'a dyn Observer,
    framing: Framing,
    sampler: &'s mut Sampler<'a>,
    /// Of the steps since the last entry of `queue`.
    outputs: Vec<StepOutput>,
    queue: VecDeque<Queued<'a>>,
    sender: SyncSender<Record<'a>>,
    /// Steps whose outcomes have been read.
    completed_step_count: usize,
    /// When this process began training, and the seconds trained before that.
    start: Instant,
    previous_seconds: f64,
}

impl<'a> TrainingLoop<'a, '_> {
    fn run_steps(
        &mut self,
        device_dataset: &DeviceDataset,
        learner: &mut Learner<'a>,
        mut saved_epoch_count: usize,
        mut controller: Option<DeadlineController>,
    ) -> Result<()> {
        let (RunPlan { seed, augment, .. }, Setup { dataset, splits, .. }) = (&self.plan.clone(), self.setup);
        let (mut step_count, mut last_save) = (self.completed_step_count, Instant::now());
        // A GPU keeps working on one group of steps while the one before is read. A time budget needs exact clocks.
        let unread_group_count = usize::from(self.engine.as_cpu().is_none() && controller.is_none());
        self.show_progress();
        while step_count < self.create_schedule().step_count {
            let step = self.create_schedule().get_step(step_count);
            if self.sampler.begins_pass(&step) {
                self.queue_outputs();
                self.forward_records(0)?;
            }
            let (augmentations, labels): (Vec<_>, Vec<_>) = (self.sampler.sample_batch(&step).into_iter())
                .map(|Sample { image, visit_index }| {
                    (AugmentParams::sample(augment, self.framing, *seed, visit_index, image), dataset.labels[image])
                })
                .unzip();
            let images = device_dataset.render_batch(&augmentations, step.spatial_size);
            self.outputs.push(learner.step(images, &labels, step.rates));
            step_count += 1;

            let (is_stopping, epoch_count) = (self.observer.should_stop(), step.epoch + 1);
            let is_last = is_stopping || step_count == self.create_schedule().step_count;
            let is_epoch_saved =
                step.ends_epoch && (epoch_count - saved_epoch_count) * MAX_EPOCHS_SAVED_SINGLY >= epoch_count;
            let saves_model = step.ends_epoch && epoch_count.is_multiple_of(self.plan.train.save_every);
            let saves = is_last || saves_model || is_epoch_saved || last_save.elapsed() > MAX_SAVE_INTERVAL;
            if !saves && !step.ends_epoch && self.outputs.len() < self.engine.steps_in_flight() {
                continue;
            }
            self.queue_outputs();
            if saves && self.sampler.needs_logits() {
                self.forward_records(0)?;
            }
            let state = saves.then(|| {
                Box::new(PendingCheckpoint {
                    learner: learner.start_read(),
                    sampler: self.sampler.get_state(),
                    saves_model,
                })
            });
            if saves {
                (last_save, saved_epoch_count) = (Instant::now(), step.epoch + usize::from(step.ends_epoch));
            }
            if step.ends_epoch {
                let (source, images) = (ImageSource::Resident(device_dataset), &splits.validation);
                let start = || start_logits(self.engine, learner.get_eval_network(), source, self.framing, images);
                let validation = (!images.is_empty()).then(start).transpose()?;
                self.queue.push_back(Queued::Record(Record::EpochEnd { last_step: Box::new(step), validation, state }));
            } else {
                self.queue.extend(state.map(|state| Queued::Record(Record::Checkpoint(state))));
            }
            self.forward_records(if is_last { 0 } else { unread_group_count })?;
            if is_stopping {
                return Err(Interrupted { step: step_count }.into());
            }
            if let Some(revised_step_count) = controller.as_mut().and_then(|controller| {
                controller.revise_step_count(&self.create_schedule(), step_count, self.get_seconds())
            }) {
                self.revise_step_count(revised_step_count)?;
            }
        }
        Ok(())
    }

    fn create_schedule(&self) -> Schedule<'_> {
        Schedule::new(&self.plan, self.setup.splits.train.len())
    }

    fn get_seconds(&self) -> f64 {
        self.previous_seconds + self.start.elapsed().as_secs_f64()
    }

    fn show_progress(&self) {
        let schedule = self.create_schedule();
        let [done, total] =
            [self.completed_step_count, schedule.step_count].map(|step| schedule.count_images_before(step) as u64);
        self.observer.monitor().begin_task("training", ProgressUnit::Images, done, total);
    }

    fn revise_step_count(&mut self, step_count: usize) -> Result<()> {
        self.plan = self.create_schedule().revise_plan(self.completed_step_count, step_count);
        self.observer.monitor().log_status(&format!("To end on time, the plan is now {}.", self.create_schedule()));
        self.show_progress();
        self.send(Record::Revision(Box::new(self.plan.clone())))
    }

    fn send(&self, record: Record<'a>) -> Result<()> {
        self.sender.send(record).ok().context("the run's recorder has stopped")
    }

    fn queue_outputs(&mut self) {
        let needs_logits = self.sampler.needs_logits();
        let list_tensors = |StepOutput { loss, correct_count, logits }| {
            [loss, correct_count].into_iter().chain(needs_logits.then(|| logits.flatten(0, 1)))
        };
        let tensors: Vec<_> = self.outputs.drain(..).flat_map(list_tensors).collect();
        if !tensors.is_empty() {
            self.queue.push_back(Queued::Outcomes(self.engine.start_read(tensors)));
        }
    }

    /// Sends the queue to the recorder, up to its last `unread_group_count` groups of outcomes.
    fn forward_records(&mut self, unread_group_count: usize) -> Result<()> {
        let mut group_count = self.queue.iter().filter(|queued| matches!(queued, Queued::Outcomes(_))).count();
        while let Some(queued) =
            self.queue.pop_front_if(|queued| matches!(queued, Queued::Record(_)) || group_count > unread_group_count)
        {
            let record = match queued {
                Queued::Record(record) => record,
                Queued::Outcomes(wait) => {
                    group_count -= 1;
                    let (values, mut rows) = (wait()?, Vec::new());
                    let mut outcomes = values.as_slice();
                    while !outcomes.is_empty() {
                        rows.push(self.complete_step(&mut outcomes)?);
                    }
                    Record::Steps(rows)
                }
            };
            self.send(record)?;
        }
        Ok(())
    }

    /// Takes the next step's values from the front of `outcomes`.
    fn complete_step(&mut self, outcomes: &mut &[f32]) -> Result<StepRow> {
        let (step, dataset) = (self.create_schedule().get_step(self.completed_step_count), &self.setup.dataset);
        let logit_count = if self.sampler.needs_logits() { step.samples.len() * dataset.classes.len() } else { 0 };
        let Some(&[loss, correct_count, ref logits @ ..]) = outcomes.split_off(..2 + logit_count) else {
            unreachable!("outcomes hold whole steps");
        };
        self.sampler.record_logits(logits, &dataset.labels);
        self.completed_step_count += 1;
        if !loss.is_finite() {
            return Err(create_divergence_error(self.run, &self.plan.optimizer, self.completed_step_count));
        }
        self.observer.monitor().advance_task(step.samples.len() as u64);
        let (image_count, lr) =
            (step.samples.len() as f32, self.create_schedule().compute_conv_rate(step.rates) as f32);
        Ok(StepRow {
            loss: loss / image_count,
            accuracy: correct_count / image_count,
            lr,
            seconds: self.get_seconds() as f32,
        })
    }
}
