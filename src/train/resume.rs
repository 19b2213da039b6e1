//! Verifies that a resumed run has the settings and the data that it was started with.

use super::setup::{Origin, Setup};
use crate::config::{Config, PATH_KEYS, RunPlan, Settings, Stage};
use crate::dataset::split::SplitVersion;
use crate::error::usage;
use crate::monitor::Monitor;
use crate::run::{Checkpoint, RunDirectory, Summary};
use anyhow::Result;

/// The settings that a time budget decides, and changes as the run goes.
const BUDGET_KEYS: [&str; 2] = ["train.epochs", "schedule.revisions"];

/// Data may move, since its content is checked instead.
fn may_move(key: &str) -> bool {
    PATH_KEYS.contains(&key) && key.starts_with("data.")
}

/// The run's stored settings, unless the caller chose others. A time budget overrides a preset's
/// values, so under one only the user's own count.
pub fn read_stored_config(
    run: &RunDirectory,
    settings: &Settings,
    mut requested: Config,
    has_budget: bool,
) -> Result<Config> {
    let mut stored = run.read_settings()?.to_config()?;
    let (stored_values, requested_values) = (stored.to_flat_map(), requested.to_flat_map());
    let overrides_preset = has_budget || !stored.model.init.is_empty();
    for (key, value) in stored_values {
        let is_requested = if overrides_preset || stored.is_unused(&key) {
            settings.is_user_set(&key)
        } else {
            settings.is_overridden(&key)
        };
        let may_differ = may_move(&key) || has_budget && BUDGET_KEYS.contains(&key.as_str());
        if is_requested && !may_differ && requested_values[&key] != value {
            let problem = format!(
                "conflicts with the run in {}, which has {value}. Leave it out to resume, or choose another --run directory",
                run.path.display()
            );
            return Err(settings.create_error(&key, &problem));
        }
    }
    for (key, (stored, requested)) in
        PATH_KEYS.into_iter().zip(stored.paths_mut().into_iter().zip(requested.paths_mut()))
    {
        if settings.is_user_set(key) {
            std::mem::swap(stored, requested);
        }
    }
    Ok(stored)
}

/// Rejects a checkpoint that was trained on other data or under other settings.
pub fn verify_checkpoint(
    run: &RunDirectory,
    checkpoint: &Checkpoint,
    plan: &RunPlan,
    train_fingerprint: &str,
) -> Result<()> {
    let (directory, current_values) = (run.path.display(), plan.to_flat_map());
    let trained: Config = toml::from_str(&checkpoint.settings)?;
    // A revision changes only the steps after it, so the checkpoints from before it still hold.
    let is_revised = plan.schedule.revisions.len() > trained.schedule.revisions.len();
    for (key, value) in trained.to_flat_map() {
        let may_differ = may_move(&key) || is_revised && BUDGET_KEYS.contains(&key.as_str());
        if !may_differ && current_values[&key] != value {
            return Err(usage!(
                "config.toml in {directory} now has {key} = {}, but the run was trained with {value}. Change it back, or start a new run",
                current_values[&key]
            ));
        }
    }
    if checkpoint.train_fingerprint != train_fingerprint {
        return Err(create_changed_data_error(run, plan));
    }
    Ok(())
}

fn create_changed_data_error(run: &RunDirectory, plan: &RunPlan) -> anyhow::Error {
    let indices = match (plan.data.labels.is_empty(), plan.data.indices.is_empty()) {
        (true, true) => "",
        (true, false) => ", or data.indices,",
        (false, true) => ", or data.labels,",
        (false, false) => ", data.labels or data.indices",
    };
    usage!(
        "the data in {}{indices} has changed since the run in {} began. Restore it, or start a new run",
        plan.data.source,
        run.path.display()
    )
}

fn has_moved(run: &RunDirectory, config: &Config<impl Stage>) -> Result<bool> {
    let stored = run.read_settings()?.to_config()?.data;
    Ok([&stored.source, &stored.labels, &stored.indices]
        != [&config.data.source, &config.data.labels, &config.data.indices])
}

/// Stores `plan`, whose data has been verified, if its paths differ from the stored ones.
pub fn store_moved_paths(run: &RunDirectory, plan: &RunPlan, split_version: SplitVersion) -> Result<()> {
    if has_moved(run, plan)? { run.write_config(plan, split_version) } else { Ok(()) }
}

/// Reads a finished run's summary. If `config` names new paths, verifies their data and stores them.
pub fn reopen_finished(run: &RunDirectory, config: &Config, monitor: &dyn Monitor) -> Result<Summary> {
    let summary = run.read_summary()?;
    if has_moved(run, config)? {
        let checkpoint = run.read_checkpoint(monitor)?;
        let without_checkpoint = Origin::NewRun { init: None, split_version: run.read_split_version()? };
        let setup =
            Setup::load(config, checkpoint.as_ref().map_or(without_checkpoint, Origin::Checkpoint), None, monitor)?;
        let plan = setup.create_plan(config);
        let is_same_subset =
            checkpoint.is_none_or(|checkpoint| checkpoint.train_fingerprint == setup.compute_train_fingerprint());
        if setup.dataset.fingerprint != summary.data_fingerprint || !is_same_subset {
            return Err(create_changed_data_error(run, &plan));
        }
        run.write_config(&plan, setup.split_version)?;
    }
    Ok(summary)
}
