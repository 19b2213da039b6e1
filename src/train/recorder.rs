//! Records a run off the training thread: its history, logs, checkpoints and epoch events.

use super::Event;
use super::divergence::create_divergence_error;
use super::schedule::Step;
use super::session::RunState;
use crate::config::RunPlan;
use crate::infer::{Metrics, PendingLogits, fit_temperature};
use crate::optim::PendingState;
use crate::run::{Checkpoint, EpochRow, Logs, ModelFile, SamplerState, StepRow};
use anyhow::Result;

/// The parts of a checkpoint that the training loop holds.
pub struct PendingCheckpoint<'a> {
    pub learner: PendingState<'a>,
    pub sampler: Option<SamplerState>,
    /// Whether `train.save_every` asks for a model of this epoch.
    pub saves_model: bool,
}

/// What the training loop reports. Records are handled in their order, so a checkpoint follows its steps.
pub enum Record<'a> {
    Steps(Vec<StepRow>),
    EpochEnd {
        last_step: Box<Step>,
        validation: Option<PendingLogits<'a>>,
        state: Option<Box<PendingCheckpoint<'a>>>,
    },
    Checkpoint(Box<PendingCheckpoint<'a>>),
    /// The settings after a time budget changed the schedule.
    Revision(Box<RunPlan>),
}

/// Handles `records` until they end or one fails.
pub fn record_run<'a>(state: &mut RunState, records: impl IntoIterator<Item = Record<'a>>) -> Result<()> {
    let (mut logs, observer) = (Logs::new(state.run), state.observer);
    logs.update(&state.history, observer.monitor());
    for record in records {
        match record {
            Record::Steps(rows) => {
                state.history.steps.extend(rows);
                logs.update(&state.history, observer.monitor());
            }
            Record::EpochEnd { last_step, validation, state: pending } => {
                let metrics = validation.map(|logits| compute_validation_metrics(state, logits)).transpose()?;
                state.history.epochs.push(summarize_epoch(state, &last_step, metrics.as_ref()));
                pending.map(|pending| write_checkpoint(state, *pending)).transpose()?;
                logs.update(&state.history, observer.monitor());
                observer.event(&state.get_progress(), Event::Epoch { validation: metrics.as_ref() })?;
            }
            Record::Checkpoint(pending) => write_checkpoint(state, *pending)?,
            Record::Revision(plan) => {
                state.plan = *plan;
                state.run.write_config(&state.plan, state.setup.split_version)?;
            }
        }
    }
    Ok(())
}

fn compute_validation_metrics(state: &RunState, logits: PendingLogits) -> Result<Metrics> {
    let (logits, labels) = (logits.wait()?, state.setup.dataset.collect_labels(&state.setup.splits.validation));
    Ok(Metrics::new(&logits, &labels, fit_temperature(&logits, &labels)))
}

fn summarize_epoch(state: &RunState, last_step: &Step, metrics: Option<&Metrics>) -> EpochRow {
    let (schedule, history, image_count) = (state.create_schedule(), &state.history, last_step.samples.end as f64);
    let steps = last_step.epoch * schedule.steps_per_epoch..history.steps.len();
    let compute_mean = |get_field: fn(&StepRow) -> f32| {
        let compute_weighted =
            |index: usize| f64::from(get_field(&history.steps[index])) * schedule.get_step(index).samples.len() as f64;
        steps.clone().map(compute_weighted).sum::<f64>() / image_count
    };
    let (seconds, previous_seconds) = (history.seconds(), history.epochs.last().map_or(0.0, |row| row.seconds));
    EpochRow {
        epoch: last_step.epoch + 1,
        step: steps.end,
        seconds,
        lr: schedule.compute_conv_rate(last_step.rates),
        train_loss: compute_mean(|step| step.loss),
        train_accuracy: compute_mean(|step| step.accuracy),
        val_loss: metrics.map(|metrics| metrics.loss),
        val_accuracy: metrics.map(|metrics| metrics.accuracy),
        images_per_second: image_count / (seconds - previous_seconds).max(f64::from(f32::EPSILON) * seconds),
    }
}

fn write_checkpoint(state: &RunState, pending: PendingCheckpoint) -> Result<()> {
    let PendingState { weights, velocity, second_moment, average, loss_scale } = pending.learner;
    let checkpoint = Checkpoint {
        model: ModelFile { card: state.card.clone(), weights: weights()? },
        velocity: velocity()?,
        second_moment: second_moment.map(|wait| wait()).transpose()?,
        average: average.map(|wait| wait()).transpose()?,
        history: state.history.clone(),
        settings: state.plan.to_toml(),
        train_fingerprint: state.setup.compute_train_fingerprint(),
        train_ids: Some(state.setup.train_ids.clone()),
        loss_scale: loss_scale.map(|wait| wait()).transpose()?,
        sampler: pending.sampler,
    };
    if checkpoint.model.weights.values().flat_map(|array| &array.values).any(|value| !value.is_finite()) {
        return Err(create_divergence_error(state.run, &state.plan.optimizer, state.history.steps.len()));
    }
    // Before the checkpoint, so that a resumed run has every model.
    if pending.saves_model {
        state.run.write_epoch_model(state.history.epochs.len(), &checkpoint.to_model())?;
    }
    state.run.write_checkpoint(&checkpoint)
}
