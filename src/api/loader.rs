//! A data set as Burn tensors.

use crate::backend::Engine;
use crate::config::{RunPlan, Settings};
use crate::dataset::Normalisation;
use crate::dataset::augment::{AugmentParams, Framing, shuffle_epoch};
use crate::dataset::split::Split;
use crate::monitor::NullMonitor;
use crate::train::{Origin, Setup};
use anyhow::Result;
use burn::tensor::{Int, Tensor, TensorData};

/// Images with their labels, on Burn's CPU device, without autodiff.
pub struct Batch {
    /// `[batch, 3, size, size]`, normalised by the training split's mean and standard deviation.
    pub images: Tensor<4>,
    /// Indices into [`DataLoader::classes`].
    pub labels: Tensor<1, Int>,
}

/// Loads, splits and augments data as `cifar train` does, for a training loop of your own.
///
/// It reads `seed`, `train.batch_size`, and the settings under `data` and `augment`, except mixup and CutMix.
///
/// ```
/// let settings = cifar::Settings::default().set("data.source", "shapes")?.set("train.batch_size", "50")?;
/// let loader = cifar::DataLoader::new(&settings)?;
/// let batch = loader.iter_epoch(0).next().unwrap();
/// assert_eq!(batch.images.dims(), [50, 3, 32, 32]);
/// assert_eq!(loader.iter_split(cifar::Split::Test).count(), 10);
/// # anyhow::Ok(())
/// ```
pub struct DataLoader {
    engine: Engine,
    setup: Setup,
    plan: RunPlan,
    normalisation: Normalisation,
}

impl DataLoader {
    /// Downloads a published data set if it is not cached.
    pub fn new(settings: &Settings) -> Result<Self> {
        let (config, origin) =
            (settings.to_config()?, Origin::NewRun { init: None, split_version: Default::default() });
        let setup = Setup::load(&config, origin, None, &NullMonitor)?;
        let normalisation = Normalisation::fit(&setup.dataset.images, &setup.splits.train);
        Ok(Self { engine: Engine::cpu()?, plan: setup.create_plan(&config), setup, normalisation })
    }

    /// The class names, by label.
    pub fn classes(&self) -> &[String] {
        &self.setup.dataset.classes
    }

    /// The training split, shuffled and augmented. The batches are a function of `seed` and `epoch` alone.
    pub fn iter_epoch(&self, epoch: usize) -> impl Iterator<Item = Batch> {
        let (RunPlan { seed, augment, .. }, framing) = (&self.plan, self.get_framing());
        let order = shuffle_epoch(&self.setup.splits.train, *seed, epoch).into_iter();
        self.iter_views(order.map(|image| AugmentParams::sample(augment, framing, *seed, epoch, image)).collect())
    }

    /// The images of `split`, unchanged and in order.
    pub fn iter_split(&self, split: Split) -> impl Iterator<Item = Batch> {
        let create_view = |&image| self.get_framing().get_plain_view(image);
        self.iter_views(self.setup.splits.get(split).iter().map(create_view).collect())
    }

    fn get_framing(&self) -> Framing {
        self.setup.preprocessing.get_framing(self.plan.data.size)
    }

    fn iter_views(&self, views: Vec<AugmentParams>) -> impl Iterator<Item = Batch> {
        let (dataset, batch_size) = (&self.setup.dataset, self.plan.train.batch_size);
        let device_dataset = self.engine.upload_dataset(&dataset.images, self.normalisation);
        (0..views.len()).step_by(batch_size).map(move |start| {
            let views = &views[start..views.len().min(start + batch_size)];
            let images = device_dataset.render_batch(views, self.plan.data.size);
            let labels: Vec<_> = views.iter().map(|view| dataset.labels[view.image] as i64).collect();
            Batch { labels: Tensor::from_data(TensorData::new(labels, [views.len()]), &images.device()), images }
        })
    }
}
