//! Allocating, uploading, binding and reading device buffers.

use super::kernels::CUBE_SIZE;
use super::kernels::bounds::BoundsCheckLaunch;
use super::kernels::layout::TableRow;
use super::{Gpu, into_primitive};
use anyhow::{Result, anyhow, ensure};
use burn::backend::Cube;
use burn::tensor::{DType, Shape, Tensor};
use burn_cubecl::tensor::CubeTensor;
use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::Handle;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, PoisonError};

/// Cubes along one axis of a launch, on any adapter.
const MAX_CUBES_PER_AXIS: usize = 65_535;
/// A run uses a few tables for each image size and batch size.
const MAX_CACHED_TABLES: usize = 256;

/// Task tables on the device, by what determines their content.
#[derive(Default)]
pub struct TableCache(Mutex<HashMap<(&'static str, KeyBytes), Table>>);

/// Everything that a value feeds to a hasher, which unlike a digest cannot collide.
#[derive(Default, PartialEq, Eq, Hash)]
struct KeyBytes(Vec<u8>);

impl Hasher for KeyBytes {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("the bytes themselves are the key")
    }
}

/// A row for each cube of a launch.
#[derive(Clone)]
pub struct Table {
    pub buffer: Handle,
    pub row_count: usize,
}

impl Gpu {
    pub(super) fn allocate_f32(&self, len: usize) -> Handle {
        self.client.empty(len * size_of::<f32>())
    }

    /// Room for `len` elements at the storage precision.
    pub(super) fn allocate_stored(&self, len: usize) -> Handle {
        self.client.empty(len * self.storage().element_bytes())
    }

    pub(super) fn upload<T: bytemuck::Pod>(&self, values: &[T]) -> Handle {
        self.client.create(Bytes::from_bytes_vec(bytemuck::cast_slice(values).to_vec()))
    }

    /// The table that `create_rows` makes, which must depend only on `name` and `key`.
    pub(super) fn get_table<T: Into<TableRow>>(
        &self,
        name: &'static str,
        key: &impl Hash,
        create_rows: impl FnOnce() -> Vec<T>,
    ) -> Table {
        let lock_tables = || self.tables.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut key_bytes = KeyBytes::default();
        key.hash(&mut key_bytes);
        let key = (name, key_bytes);
        if let Some(table) = lock_tables().get(&key) {
            return table.clone();
        }
        let rows: Vec<_> = create_rows().into_iter().map(|row| row.into().map(|field| field as u32)).collect();
        let table = Table { buffer: self.upload(&rows), row_count: rows.len() };
        let mut tables = lock_tables();
        if tables.len() == MAX_CACHED_TABLES {
            tables.clear();
        }
        tables.insert(key, table.clone());
        table
    }

    pub(super) fn wrap(&self, buffer: Handle, shape: impl Into<Shape>) -> CubeTensor {
        CubeTensor::new_contiguous(self.client.clone(), self.device.clone(), shape.into(), buffer, DType::F32)
    }

    pub(super) fn wrap_tensor<const D: usize>(&self, buffer: Handle, shape: [usize; D]) -> Tensor<D> {
        Tensor::from_primitive::<Cube>(self.wrap(buffer, shape))
    }

    pub(in crate::backend) fn create_tensor<const D: usize>(&self, values: &[f32], shape: [usize; D]) -> Tensor<D> {
        self.wrap_tensor(self.upload(values), shape)
    }

    /// Queues a copy of the tensors' values. The returned function waits for it, and for no later work.
    pub(in crate::backend) fn start_read<'a, const D: usize>(
        &'a self,
        tensors: Vec<Tensor<D>>,
    ) -> impl FnOnce() -> Result<Vec<f32>> + Send + use<'a, D> {
        let buffers = tensors.into_iter().map(|tensor| get_buffer(into_primitive(tensor)));
        let pending = self.client.read_async(buffers.chain(self.bounds_violation.clone()).collect());
        let (name, checks_bounds) = (self.adapter.name.clone(), self.bounds_violation.is_some());
        move || {
            let mut buffers = futures_lite::future::block_on(pending).map_err(|error| {
                let text = error.to_string();
                let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with("0:"));
                let cause = lines.filter(|line| !line.is_empty()).take(6).collect::<Vec<_>>().join(" ");
                anyhow!("{name} ran out of memory or was lost ({cause}). Checkpoints are intact: close other programs and resume, or resume with --backend cpu")
            })?;
            let violation = buffers.pop_if(|_| checks_bounds);
            ensure!(violation.is_none_or(|flag| flag[0] == 0), "a shader on {name} used an out-of-range index");
            let mut values = Vec::new();
            for bytes in &buffers {
                values.extend(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes));
            }
            Ok(values)
        }
    }

    /// A shader's last runtime argument.
    pub(super) fn bind_bounds_check(&self) -> BoundsCheckLaunch {
        BoundsCheckLaunch::new(self.bounds_violation.as_ref().map(bind).into())
    }
}

/// The part of a contiguous tensor's allocation that holds its elements.
pub fn get_buffer(tensor: CubeTensor) -> Handle {
    slice_buffer(&tensor.handle, 0..tensor.meta.num_elements() * size_of::<f32>())
}

/// `bytes.start` must have the adapter's binding alignment.
pub fn slice_buffer(buffer: &Handle, bytes: std::ops::Range<usize>) -> Handle {
    buffer.clone().offset_end(buffer.size_in_used() - bytes.end as u64).offset_start(bytes.start as u64)
}

/// A buffer as a shader's argument.
#[allow(unsafe_code)]
pub fn bind(buffer: &Handle) -> BufferArg {
    super::profile::count_bound_bytes(buffer.size_in_used());
    // SAFETY: the stated length must not exceed the buffer's, and 0 does not. CubeCL takes the length that
    // a shader sees from the handle's size.
    unsafe { BufferArg::from_raw_parts(buffer.clone(), 0) }
}

/// At least `count` cubes.
pub fn count_cubes(count: usize) -> CubeCount {
    let rows = count.div_ceil(MAX_CUBES_PER_AXIS).max(1);
    CubeCount::Static(count.div_ceil(rows) as u32, rows as u32, 1)
}

/// Enough cubes of [`get_cube_dim`] for `thread_count` threads.
pub fn count_cubes_for_threads(thread_count: usize) -> CubeCount {
    count_cubes(thread_count.div_ceil(CUBE_SIZE))
}

pub fn get_cube_dim() -> CubeDim {
    CubeDim::new_1d(CUBE_SIZE as u32)
}
