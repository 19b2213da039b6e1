//! Times steps and inference on generated images, through the code that training and prediction use.

use super::{Job, Workload};
use crate::backend::{DeviceDataset, Engine};
use crate::config::RunPlan;
use crate::dataset::augment::{AugmentParams, Framing};
use crate::dataset::{Images, Normalisation};
use crate::infer::{Classifier, ImageSource, start_logits};
use crate::model::initialise_weights;
use crate::monitor::NullMonitor;
use crate::optim::{Learner, Rates, create_zeros_like};
use crate::random::{Random, RandomStream};
use anyhow::Result;
use std::time::Instant;

pub const NORMALISATION: Normalisation = Normalisation { mean: [0.5; 3], std: [0.29; 3] };

pub fn generate_noise(size: usize, image_count: usize) -> Images {
    let mut random = Random::new(RandomStream::Probe, &[]);
    Images { size, pixels: (0..image_count * 3 * size * size).map(|_| random.next_u64() as u8).collect() }
}

pub struct Benchmark<'a> {
    engine: &'a Engine,
    plan: &'a RunPlan,
    batch_size: usize,
    images: &'a Images,
    class_count: usize,
    device_dataset: DeviceDataset<'a>,
    learner: Learner<'a>,
}

impl<'a> Benchmark<'a> {
    /// `batch_size` overrides that of `plan`, and `images` come from [`generate_noise`].
    pub fn new(
        engine: &'a Engine,
        plan: &'a RunPlan,
        batch_size: usize,
        images: &'a Images,
        class_count: usize,
    ) -> Self {
        let weights = initialise_weights(&plan.architecture(), class_count, plan.seed);
        let velocity = create_zeros_like(&weights);
        let (device_dataset, learner) =
            (engine.upload_dataset(images, NORMALISATION), Learner::new(engine, plan, weights, velocity, None));
        Self { engine, plan, batch_size, images, class_count, device_dataset, learner }
    }

    /// Seconds for a whole optimiser step on images of `size`, augmentation included, halfway through a
    /// run: the mean of as many as the engine queues at a time.
    pub fn time_step(&mut self, size: usize) -> Result<f64> {
        self.time_steps(size, self.engine.steps_in_flight())
    }

    fn time_steps(&mut self, size: usize, step_count: usize) -> Result<f64> {
        let RunPlan { augment, data, seed, .. } = self.plan;
        let (start, batch_size) = (Instant::now(), self.batch_size);
        let mut last_output = None;
        for step in 0..step_count {
            let augmentation = |index| {
                AugmentParams::sample(
                    augment,
                    Framing::whole(data.size),
                    *seed,
                    step + index,
                    index % self.images.count(),
                )
            };
            let augmentations: Vec<_> = (0..batch_size).map(augmentation).collect();
            let labels: Vec<_> = (0..batch_size).map(|index| index % self.class_count).collect();
            let rates = Rates { scale: 0.5, stem_scale: 0.0, batch_fraction: 1.0, average: 0.0 };
            last_output =
                Some(self.learner.step(self.device_dataset.render_batch(&augmentations, size), &labels, rates));
        }
        last_output.map(|output| self.engine.read(output.loss)).transpose()?;
        Ok(start.elapsed().as_secs_f64() / step_count as f64)
    }

    /// Seconds for a single view of each of `image_count` images in main memory, as `eval` and `predict` classify them.
    pub fn time_inference(&self, image_count: usize) -> Result<f64> {
        let indices: Vec<_> = (0..image_count).map(|index| index % self.images.count()).collect();
        let (start, source) = (Instant::now(), ImageSource::Host(self.images, NORMALISATION));
        start_logits(self.engine, &self.learner.network, source, Framing::whole(self.images.size), &indices)?.wait()?;
        Ok(start.elapsed().as_secs_f64())
    }
}

/// Runs one batch of `job`, which also allocates its memory, and returns the minimum seconds of `repeat_count` more.
#[cfg(feature = "gpu")]
pub(super) fn time_job(engine: &Engine, job: Job, repeat_count: usize) -> Result<f64> {
    let images = generate_noise(job.workload.describe_network().1, 1);
    let find_minimum = |time: &mut dyn FnMut() -> Result<f64>| {
        time()?;
        (0..repeat_count).try_fold(f64::INFINITY, |minimum, _| Ok(minimum.min(time()?)))
    };
    match job.workload {
        Workload::Training { plan, class_count } => {
            let mut benchmark = Benchmark::new(engine, plan, job.batch_size, &images, class_count);
            find_minimum(&mut || benchmark.time_steps(plan.data.size, 1))
        }
        Workload::Inference(model) => {
            let classifier = Classifier::new(engine.clone(), model.clone());
            find_minimum(&mut || {
                let start = Instant::now();
                classifier.classify(&images, &vec![0; job.batch_size], false, &NullMonitor)?;
                Ok(start.elapsed().as_secs_f64())
            })
        }
    }
}

/// The median of at minimum `min_count` timings, and of as many as fit in `seconds`.
pub fn measure_median(min_count: usize, seconds: f64, mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < min_count || start.elapsed().as_secs_f64() < seconds {
        times.push(time()?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[(times.len() - 1) / 2])
}
