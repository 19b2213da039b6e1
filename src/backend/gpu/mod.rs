//! The GPU backend: CubeCL shaders behind Burn's wgpu tensors.

mod adapters;
mod advice;
mod backward;
mod buffers;
mod conv;
mod dataset;
mod forward;
mod kernels;
pub(super) mod loss;
mod memory;
mod optimizer;
mod params;
mod pass;
mod profile;
mod split_k;
#[cfg(test)]
mod tests;
mod tiles;

pub use adapters::{Adapter, AdapterKind, list_adapters};
pub use advice::explain_missing_gpu;
pub use dataset::ImageBuffers;
pub use memory::MemoryRequest;
pub use profile::{LaunchRecord, record_launches};

use crate::config::Precision;
use anyhow::{Context, Result, ensure};
use burn::backend::Cube;
use burn::tensor::{Device, Tensor};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use cubecl::prelude::*;
use cubecl::server::Handle;
use kernels::gemm::tensor_core::MmaConfig;
use kernels::vector::Storage;
use std::sync::{Arc, Mutex, PoisonError};

/// Shaders address bytes with 32 bits.
const MAX_BUFFER_BYTES: u64 = 1 << 30;
/// The batch size for which tiles are chosen until [`Gpu::with_tile_batch_size`] sets one.
const DEFAULT_TILE_BATCH_SIZE: usize = 1000;

#[derive(Clone)]
pub struct Gpu {
    pub adapter: Adapter,
    client: Client,
    device: CubeDevice,
    /// `Some` at f16 precision.
    mma: Option<MmaConfig>,
    max_buffer_bytes: usize,
    tile_batch_size: usize,
    /// Bound where a shader has an input, or an output, that a flag disables.
    unused_input: Handle,
    unused_output: Handle,
    /// The loss scale of a step without loss scaling.
    unit_loss_scale: Handle,
    /// Set by a shader that indexes out of range. `None` unless bounds are checked.
    bounds_violation: Option<Handle>,
    tables: Arc<buffers::TableCache>,
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} ({})", self.adapter.name, self.describe_kernels())
    }
}

impl Gpu {
    /// Opens the adapter at f32 precision. Shaders check their indices in unit tests, and if `$CIFAR_CHECK_BOUNDS` is set.
    pub fn open(adapter: &Adapter) -> Result<Self> {
        ensure!(
            !adapter.crashes_on_spirv(),
            "{} ({}) is too old to run these shaders through Vulkan. Install Mesa's OpenGL driver (`libegl-mesa0`, `libgl1-mesa-dri`) or a newer Mesa, or use --backend cpu",
            adapter.name,
            adapter.driver
        );
        // Each registration is a new device with its own shader cache and memory pool.
        static OPENED: Mutex<Vec<Gpu>> = Mutex::new(Vec::new());
        let mut opened = OPENED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = opened.iter().find(|gpu| gpu.adapter.is_same(adapter)) {
            return Ok(gpu.clone());
        }
        let device = adapter.request_device().and_then(|setup| Device::wgpu_options().setup(setup).init());
        let device = device.with_context(|| format!("cannot open {}", adapter.name))?;
        let CubeTensor { client, device, .. } = into_primitive(Tensor::<1>::empty([1], &device));
        let create_placeholder = || client.create_from_slice(&[0; 256]);
        let checks_bounds = cfg!(test) || std::env::var_os("CIFAR_CHECK_BOUNDS").is_some();
        let gpu = Self {
            adapter: adapter.clone(),
            mma: None,
            max_buffer_bytes: client.properties().memory.max_page_size.min(MAX_BUFFER_BYTES) as usize,
            tile_batch_size: DEFAULT_TILE_BATCH_SIZE,
            unused_input: create_placeholder(),
            unused_output: create_placeholder(),
            unit_loss_scale: client.create_from_slice(bytemuck::bytes_of(&[1f32, 0.0])),
            bounds_violation: checks_bounds.then(create_placeholder),
            tables: Arc::default(),
            client,
            device,
        };
        opened.push(gpu.clone());
        Ok(gpu)
    }

    pub fn has_tensor_cores(&self) -> bool {
        MmaConfig::find(&self.client).is_some()
    }

    /// Without tensor cores the result stays at f32, since f16 would gain nothing.
    pub fn with_precision(&self, precision: Precision) -> Self {
        Self { mma: MmaConfig::find(&self.client).filter(|_| precision == Precision::F16), ..self.clone() }
    }

    /// Chooses GEMM tiles as for batches of `tile_batch_size`, whatever a batch's real size. A small
    /// self-test then compiles and checks the shaders that the job will run.
    pub fn with_tile_batch_size(self, tile_batch_size: usize) -> Self {
        Self { tile_batch_size, ..self }
    }

    /// Lowers the buffer limit, so that small tests reach the sharded paths.
    #[cfg(test)]
    pub fn with_max_buffer_bytes(self, max_buffer_bytes: usize) -> Self {
        Self { max_buffer_bytes, ..self }
    }

    pub fn precision(&self) -> Precision {
        if self.mma.is_some() { Precision::F16 } else { Precision::F32 }
    }

    /// The shader language and the precision, such as `spirv-f16`.
    pub fn describe_kernels(&self) -> String {
        format!("{}-{}", self.shader_language(), if self.mma.is_some() { "f16" } else { "f32" })
    }

    fn shader_language(&self) -> &'static str {
        self.client.name().trim_start_matches("wgpu<").trim_end_matches('>')
    }

    fn storage(&self) -> Storage {
        match self.mma {
            None => Storage::F32,
            Some(_) if self.shader_language() == "spirv" => Storage::PackedF16,
            Some(_) => Storage::F16,
        }
    }

    /// Runs `work` on the device's own thread. From any other, CubeCL spins while its queue is full.
    pub(super) fn submit_work<R: Send + 'static>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.client.exclusive(work).unwrap_or_else(|error| panic!("{} failed: {error}", self.adapter.name))
    }
}

fn into_primitive<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    let tensor = tensor.try_into_primitive::<Cube>().expect("a GPU engine gets GPU tensors without autodiff");
    burn_cubecl::kernel::into_contiguous(tensor)
}
