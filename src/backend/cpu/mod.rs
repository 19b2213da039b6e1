//! The tuned kernels behind Burn's CPU tensors.

mod adapter;
mod batch;
mod executor;
mod kernels;
mod memory;
mod update;

pub use adapter::CpuBackend;
pub use kernels::{Isa, profile};

use crate::error::usage;
use adapter::{Primitive, values, wrap};
use anyhow::Result;
use burn::tensor::Tensor;
use kernels::Workspace;
use std::sync::Mutex;

/// Work runs on the current rayon pool.
#[derive(Debug)]
pub struct Cpu {
    pub isa: Isa,
    /// Workspaces between passes. There is more than one only if threads run inference concurrently.
    free_workspaces: Mutex<Vec<Workspace>>,
}

impl Cpu {
    /// With the instruction set that `$CIFAR_KERNELS` names, or else the fastest.
    pub fn new() -> Result<Self> {
        let supported = Isa::supported();
        let requested = std::env::var("CIFAR_KERNELS").unwrap_or_default();
        let isa = supported.iter().find(|isa| requested.is_empty() || isa.name() == requested).ok_or_else(|| {
            let names: Vec<_> = supported.iter().map(|isa| isa.name()).collect();
            usage!("CIFAR_KERNELS={requested} is not a kernel family of this CPU; choose from {}", names.join(", "))
        })?;
        Ok(Self::with(*isa))
    }

    pub fn with(isa: Isa) -> Self {
        Self { isa, free_workspaces: Mutex::default() }
    }

    pub fn describe_hardware(&self) -> String {
        let system = sysinfo::System::new_with_specifics(
            sysinfo::RefreshKind::nothing().with_cpu(sysinfo::CpuRefreshKind::nothing()),
        );
        let brand = system.ok().and_then(|system| Some(system.cpus().first()?.brand().trim().to_owned()));
        format!("{}, {}", brand.filter(|brand| !brand.is_empty()).as_deref().unwrap_or("CPU"), describe_threads())
    }

    pub(super) fn create_tensor<const D: usize>(&self, values: Vec<f32>, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_primitive::<CpuBackend>(wrap(values, shape))
    }

    pub(super) fn read<const D: usize>(&self, tensors: Vec<Tensor<D>>) -> Vec<f32> {
        let mut concatenated = Vec::with_capacity(tensors.iter().map(|tensor| tensor.shape().num_elements()).sum());
        tensors.into_iter().for_each(|tensor| concatenated.extend_from_slice(&values(&primitive(tensor))));
        concatenated
    }

    fn take_workspace(&self) -> Workspace {
        self.free_workspaces.lock().ok().and_then(|mut free_workspaces| free_workspaces.pop()).unwrap_or_default()
    }

    fn return_workspace(&self, workspace: Workspace) {
        if let Ok(mut free_workspaces) = self.free_workspaces.lock() {
            free_workspaces.push(workspace);
        }
    }
}

/// The size of the current pool, in words.
pub fn describe_threads() -> String {
    match rayon::current_num_threads() {
        1 => "1 thread".into(),
        count => format!("{count} threads"),
    }
}

fn primitive<const D: usize>(tensor: Tensor<D>) -> Primitive {
    tensor.try_into_primitive::<CpuBackend>().expect("a CPU engine gets CPU tensors without autodiff")
}
