//! Compute backends. An [`Engine`] dispatches each fused operation to the CPU or the GPU kernels.

mod cpu;
pub mod executor;
#[cfg(feature = "gpu")]
pub mod gpu;
mod loss;
pub mod update;

pub use cpu::{Cpu, Isa, describe_threads, profile};
pub use executor::TrackedForward;
pub use loss::{LossOutput, Target};

use crate::config::Architecture;
use crate::dataset::augment::AugmentParams;
use crate::dataset::mix::BatchMix;
use crate::dataset::{Images, Normalisation};
use anyhow::Result;
use burn::tensor::Tensor;
use std::sync::Arc;

/// Waits for a read that [`Engine::start_read`] queued.
pub type PendingRead<'a, T = Vec<f32>> = Box<dyn FnOnce() -> Result<T> + Send + 'a>;

#[derive(Clone, Debug)]
pub enum Engine {
    Cpu(Arc<Cpu>),
    #[cfg(feature = "gpu")]
    Gpu(Arc<gpu::Gpu>),
}

/// Images in an engine's memory, from which it renders batches.
pub enum DeviceDataset<'a> {
    Cpu(&'a Cpu, &'a Images, Normalisation),
    #[cfg(feature = "gpu")]
    Gpu(&'a gpu::Gpu, gpu::ImageBuffers, Normalisation),
}

impl Engine {
    pub fn cpu() -> Result<Self> {
        Ok(Self::Cpu(Arc::new(Cpu::new()?)))
    }

    pub fn as_cpu(&self) -> Option<&Cpu> {
        match self {
            Self::Cpu(cpu) => Some(cpu),
            #[cfg(feature = "gpu")]
            Self::Gpu(_) => None,
        }
    }

    #[cfg(feature = "gpu")]
    pub fn as_gpu(&self) -> Option<&Arc<gpu::Gpu>> {
        match self {
            Self::Cpu(_) => None,
            Self::Gpu(gpu) => Some(gpu),
        }
    }

    pub fn uses_f16(&self) -> bool {
        match self {
            Self::Cpu(_) => false,
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.precision() == crate::config::Precision::F16,
        }
    }

    /// The name that `--backend` takes.
    pub fn backend_name(&self) -> &'static str {
        match self {
            Self::Cpu(_) => "ndarray",
            #[cfg(feature = "gpu")]
            Self::Gpu(_) => "wgpu",
        }
    }

    /// The CPU kernel family, or the GPU's shader language and precision.
    pub fn describe_kernels(&self) -> String {
        match self {
            Self::Cpu(cpu) => cpu.isa.name().into(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.describe_kernels(),
        }
    }

    pub fn describe_hardware(&self) -> String {
        match self {
            Self::Cpu(cpu) => cpu.describe_hardware(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => format!("{} through {}", gpu.adapter.name, gpu.adapter.api),
        }
    }

    /// Steps that may be queued before their results are read.
    pub fn steps_in_flight(&self) -> usize {
        match self {
            Self::Cpu(_) => 1,
            #[cfg(feature = "gpu")]
            Self::Gpu(_) => 8,
        }
    }

    /// Fails if a training step and `data_bytes` of images exceed the device's memory.
    pub fn check_memory(
        &self,
        architecture: &Architecture,
        size: usize,
        batch: usize,
        data_bytes: usize,
    ) -> Result<()> {
        let graph = architecture.build_graph(1);
        match self {
            Self::Cpu(cpu) => {
                let model = match architecture.name.as_str() {
                    crate::models::AIRBENCH => format!("model.widths = {:?}", architecture.widths),
                    name => format!("model.architecture = {name:?}"),
                };
                let description = format!("training with {model} and train.batch_size = {batch}");
                crate::memory::check_host_memory(
                    cpu.estimate_training_bytes(&graph, size, batch) + data_bytes as f64,
                    &description,
                    "Lower one of them, or data.size",
                )
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.check_memory(gpu::MemoryRequest {
                graph: &graph,
                input_size: size,
                batch_size: batch,
                is_training: true,
                resident_bytes: data_bytes,
            }),
        }
    }

    pub fn create_tensor<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
        match self {
            Self::Cpu(cpu) => cpu.create_tensor(values, shape),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.create_tensor(&values, shape),
        }
    }

    /// Waits for the tensor and copies it out.
    pub fn read<const D: usize>(&self, tensor: Tensor<D>) -> Result<Vec<f32>> {
        self.read_all(vec![tensor])
    }

    /// The tensors' values, concatenated, with one synchronisation.
    pub fn read_all<const D: usize>(&self, tensors: Vec<Tensor<D>>) -> Result<Vec<f32>> {
        self.start_read(tensors)()
    }

    /// Like [`read_all`](Self::read_all), but the caller can queue more work, or hand the wait to another thread.
    pub fn start_read<const D: usize>(&self, tensors: Vec<Tensor<D>>) -> PendingRead<'_> {
        match self {
            Self::Cpu(cpu) => {
                let values = cpu.read(tensors);
                Box::new(|| Ok(values))
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => Box::new(gpu.start_read(tensors)),
        }
    }

    /// As [`DeviceDataset::render_batch`], for images that are not resident.
    pub fn render_from_host(
        &self,
        images: &Images,
        normalisation: Normalisation,
        augmentations: &[AugmentParams],
        size: usize,
    ) -> Tensor<4> {
        match self {
            Self::Cpu(cpu) => cpu.render_batch(images, &normalisation, augmentations, size),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.render_from_host(images, &normalisation, augmentations, size),
        }
    }

    /// Applies `mix` to each of `images`, `[batch, 3, size, size]`.
    pub fn mix_batch(&self, images: Tensor<4>, mix: &BatchMix) -> Tensor<4> {
        match self {
            Self::Cpu(cpu) => cpu.mix_batch(images, mix),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.mix_batch(images, mix),
        }
    }

    pub fn upload_dataset<'a>(&'a self, images: &'a Images, normalisation: Normalisation) -> DeviceDataset<'a> {
        match self {
            Self::Cpu(cpu) => DeviceDataset::Cpu(cpu, images, normalisation),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => DeviceDataset::Gpu(gpu, gpu.upload_images(images), normalisation),
        }
    }

    /// Runs `work`, which launches many operations and reads no result.
    pub fn submit_work<R: Send + 'static>(&self, work: impl FnOnce() -> R + Send) -> R {
        match self {
            Self::Cpu(_) => work(),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => gpu.submit_work(work),
        }
    }
}

impl DeviceDataset<'_> {
    /// Renders augmented, normalised images, `[batch, 3, size, size]`, resized bilinearly.
    pub fn render_batch(&self, augmentations: &[AugmentParams], size: usize) -> Tensor<4> {
        match self {
            Self::Cpu(cpu, images, normalisation) => cpu.render_batch(images, normalisation, augmentations, size),
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu, buffers, normalisation) => gpu.render_batch(buffers, normalisation, augmentations, size),
        }
    }
}
