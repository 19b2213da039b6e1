//! Finds graphics adapters.

use burn::tensor::wgpu::{WgpuInitError, WgpuSetup, wgpu};
use futures_lite::future::block_on;
use serde::Serialize;
use std::sync::OnceLock;

/// Best first, as `auto` ranks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AdapterKind {
    Discrete,
    Virtual,
    Integrated,
    Software,
}

#[derive(Clone, Debug, Serialize)]
pub struct Adapter {
    pub name: String,
    pub api: &'static str,
    pub driver: String,
    pub kind: AdapterKind,
    pub f16: bool,
    #[serde(rename = "matrix_units")]
    pub has_tensor_cores: bool,
    #[serde(skip)]
    instance: wgpu::Instance,
    #[serde(skip)]
    handle: wgpu::Adapter,
}

impl Adapter {
    /// Mesa 22's software Vulkan driver crashes on CubeCL's SPIR-V, which cannot be switched off for
    /// one adapter. Mesa 26's works; 23 is untested, and refused.
    pub(super) fn crashes_on_spirv(&self) -> bool {
        let mesa_major =
            self.driver.split_once("Mesa ").and_then(|(_, version)| version.split('.').next()?.parse::<u32>().ok());
        let is_vulkan = self.handle.get_info().backend == wgpu::Backend::Vulkan;
        self.kind == AdapterKind::Software && is_vulkan && mesa_major.is_some_and(|major| major < 24)
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.handle == other.handle
    }

    /// Opens a device on the instance that listed the adapter. Burn's own selection would load the driver twice more.
    pub(super) fn request_device(&self) -> Result<WgpuSetup, WgpuInitError> {
        let backend = self.handle.get_info().backend;
        let (device, queue) =
            request_native_device(&self.handle)?.map_or_else(|| self.request_portable_device(), Ok)?;
        Ok(WgpuSetup { instance: self.instance.clone(), adapter: self.handle.clone(), device, queue, backend })
    }

    /// For WGSL shaders.
    fn request_portable_device(&self) -> Result<(wgpu::Device, wgpu::Queue), WgpuInitError> {
        let excluded = wgpu::Features::MAPPABLE_PRIMARY_BUFFERS | wgpu::Features::all_experimental_mask();
        let descriptor = wgpu::DeviceDescriptor {
            required_features: self.handle.features().difference(excluded),
            required_limits: self.handle.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let device = block_on(self.handle.request_device(&descriptor));
        device.map_err(|error| WgpuInitError::RequestDevice { message: error.to_string() })
    }
}

/// A device with the extensions that SPIR-V shaders need, if the adapter has them.
#[cfg(not(target_os = "macos"))]
fn request_native_device(adapter: &wgpu::Adapter) -> Result<Option<(wgpu::Device, wgpu::Queue)>, WgpuInitError> {
    if adapter.get_info().backend != wgpu::Backend::Vulkan {
        return Ok(None);
    }
    block_on(cubecl::wgpu::vulkan::try_request_vulkan_device(adapter))
}

/// A device that takes Metal's own shading language.
#[cfg(target_os = "macos")]
fn request_native_device(adapter: &wgpu::Adapter) -> Result<Option<(wgpu::Device, wgpu::Queue)>, WgpuInitError> {
    if adapter.get_info().backend != wgpu::Backend::Metal {
        return Ok(None);
    }
    block_on(cubecl::wgpu::metal::try_request_metal_device(adapter)).map(Some)
}

/// In the order in which `--device` numbers them.
pub fn list_adapters() -> &'static [Adapter] {
    static ADAPTERS: OnceLock<Vec<Adapter>> = OnceLock::new();
    ADAPTERS.get_or_init(|| {
        let apis = [
            (wgpu::Backends::VULKAN, "Vulkan"),
            (wgpu::Backends::METAL, "Metal"),
            (wgpu::Backends::DX12, "DirectX 12"),
        ];
        let mut adapters: Vec<_> =
            apis.into_iter().flat_map(|(backends, api)| list_api_adapters(backends, api)).collect();
        // The same software renderer runs WGSL through OpenGL. That API is otherwise left out: every GPU
        // that can train has a better one.
        let is_software = |adapter: &Adapter| adapter.kind == AdapterKind::Software;
        if let Some(crashing) = adapters.iter_mut().find(|adapter| adapter.crashes_on_spirv())
            && let Some(replacement) = list_api_adapters(wgpu::Backends::GL, "OpenGL").into_iter().find(is_software)
        {
            *crashing = replacement;
        }
        adapters.sort_by_key(|adapter| adapter.kind);
        adapters
    })
}

fn list_api_adapters(backends: wgpu::Backends, api: &'static str) -> Vec<Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        // The default follows the build's debug assertions, and would validate every call.
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let describe = |handle: wgpu::Adapter| {
        let (info, features) = (handle.get_info(), handle.features());
        let kind = match info.device_type {
            wgpu::DeviceType::DiscreteGpu => AdapterKind::Discrete,
            wgpu::DeviceType::VirtualGpu => AdapterKind::Virtual,
            wgpu::DeviceType::IntegratedGpu => AdapterKind::Integrated,
            wgpu::DeviceType::Cpu => AdapterKind::Software,
            wgpu::DeviceType::Other => return None,
        };
        Some(Adapter {
            name: info.name,
            api,
            driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
            kind,
            f16: features.contains(wgpu::Features::SHADER_F16),
            has_tensor_cores: features.contains(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
            instance: instance.clone(),
            handle,
        })
    };
    block_on(instance.enumerate_adapters(backends)).into_iter().filter_map(describe).collect()
}
