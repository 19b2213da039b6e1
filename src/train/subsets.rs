//! Trains throwaway models on subsets of one data set, as cross-validation needs.

use super::session::Session;
use super::setup::Setup;
use super::{Event, Observer, Progress, planning};
use crate::config::Config;
use crate::dataset::{Dataset, Preprocessing};
use crate::device::BackendChoice;
use crate::infer::Classifier;
use crate::monitor::{Monitor, NullMonitor};
use crate::run::RunDirectory;
use anyhow::{Context, Result};

pub struct SubsetTrainer<'a> {
    setup: Setup,
    backend: BackendChoice,
    monitor: &'a dyn Monitor,
    should_stop: fn() -> bool,
}

impl<'a> SubsetTrainer<'a> {
    /// Once `should_stop` is true, training ends with [`Interrupted`](super::Interrupted).
    pub fn new(
        dataset: Dataset,
        preprocessing: Preprocessing,
        backend: BackendChoice,
        monitor: &'a dyn Monitor,
        should_stop: fn() -> bool,
    ) -> Self {
        Self { setup: Setup::without_splits(dataset, preprocessing), backend, monitor, should_stop }
    }

    pub fn dataset(&self) -> &Dataset {
        &self.setup.dataset
    }

    pub fn into_dataset(self) -> Dataset {
        self.setup.dataset
    }

    /// Trains from scratch on the ascending indices `images`. The model is uncalibrated, and is not stored.
    pub fn train(&mut self, config: &Config, images: Vec<usize>) -> Result<Classifier> {
        let is_first = std::mem::replace(&mut self.setup.splits.train, images).is_empty();
        let setup = &self.setup;
        let planned =
            planning::plan_run(self.backend, config, setup, if is_first { self.monitor } else { &NullMonitor })?;
        let (plan, engine) = (&planned.plan, &planned.engine);
        let batch_size = plan.get_batch_size(setup.splits.train.len());
        engine.check_memory(&plan.architecture(), plan.data.size, batch_size, setup.dataset.images.pixels.len())?;
        let directory = tempfile::tempdir().context("cannot create a temporary directory; set TMPDIR")?;
        let (run, checkpoint) =
            (RunDirectory::new(directory.path()), setup.create_initial_checkpoint(plan, None, &NullMonitor));
        let mut session = Session::new(&run, plan, setup, engine, self, checkpoint);
        session.train(None)?;
        Ok(Classifier {
            engine: engine.clone(),
            network: session.learner.get_eval_network().clone(),
            card: session.state.card.clone(),
        })
    }
}

impl Observer for SubsetTrainer<'_> {
    fn monitor(&self) -> &dyn Monitor {
        self.monitor
    }

    fn event(&self, _progress: &Progress, _event: Event) -> Result<()> {
        Ok(())
    }

    fn should_stop(&self) -> bool {
        (self.should_stop)()
    }
}
