//! Estimates what a job needs of the adapter's memory, and refuses one that cannot fit.

use super::Gpu;
use super::buffers::slice_buffer;
use super::kernels::gemm::conv::MAX_KERNEL_SIZE;
use super::kernels::vector::pad_channels;
use super::split_k::MAX_WORKSPACE_BYTES;
use crate::error::usage;
use crate::graph::{Graph, INPUT_CHANNELS, MapShape, Op};
use anyhow::Result;

/// The GEMMs divide row indices within a pixel by a float reciprocal.
const MAX_SHARD_LEN: usize = 1 << 20;
/// Flat f32 buffers in a training step: two each of parameters and velocity, the gradient, the
/// average, and as much again as two for the packed weights and Muon's workspaces.
const PARAM_COPIES: usize = 8;
/// Maps of the largest size that are live at once, besides those that training keeps.
const TRANSIENT_MAPS: usize = 3;

/// What runs on a device.
#[derive(Clone, Copy)]
pub struct MemoryRequest<'a> {
    pub graph: &'a Graph,
    pub input_size: usize,
    pub batch_size: usize,
    pub is_training: bool,
    /// The images that stay on the device.
    pub resident_bytes: usize,
}

impl Gpu {
    fn count_map_bytes(&self, shape: MapShape) -> usize {
        shape.spatial_size.pow(2) * pad_channels(shape.channels) * self.storage().element_bytes()
    }

    /// For one image, counting the gradient of a convolution's output before its fused pool.
    fn get_max_map_bytes(&self, graph: &Graph, input_size: usize) -> usize {
        let is_pooled = |op: &Op| matches!(op, Op::Conv2d(conv) if conv.fused_max_pool);
        let maps = graph
            .infer_shapes(input_size)
            .into_iter()
            .zip(std::iter::once(false).chain(graph.nodes.iter().map(is_pooled)));
        maps.map(|(shape, is_pooled)| self.count_map_bytes(shape) << (2 * u32::from(is_pooled))).fold(1, usize::max)
    }

    /// How many images' largest map fits one buffer.
    pub(super) fn get_max_shard_len(&self, graph: &Graph, input_size: usize) -> usize {
        (self.max_buffer_bytes / self.get_max_map_bytes(graph, input_size)).min(MAX_SHARD_LEN)
    }

    fn estimate_bytes(&self, request: MemoryRequest) -> f64 {
        let MemoryRequest { graph, input_size, batch_size, is_training, resident_bytes } = request;
        let param_bytes = graph.param_len() * size_of::<f32>();
        let mut image_bytes = TRANSIENT_MAPS * self.get_max_map_bytes(graph, input_size);
        let mut fixed_bytes = resident_bytes + 2 * param_bytes;
        if is_training {
            image_bytes +=
                graph.infer_shapes(input_size).into_iter().map(|shape| self.count_map_bytes(shape)).sum::<usize>();
            fixed_bytes = resident_bytes + PARAM_COPIES * param_bytes + MAX_WORKSPACE_BYTES;
        }
        fixed_bytes as f64 + batch_size as f64 * image_bytes as f64
    }

    /// The adapter's memory where its API reports it, or less if `$CIFAR_GPU_MEMORY_MB` says so.
    fn get_memory_limit(&self) -> Result<Option<f64>> {
        let parse = |text: String| {
            let megabytes = text.parse::<u32>();
            megabytes.map_err(|_| usage!("CIFAR_GPU_MEMORY_MB={text} must be a whole number of megabytes"))
        };
        let configured = std::env::var("CIFAR_GPU_MEMORY_MB").ok().map(parse).transpose()?;
        let reported = self.client.properties().memory.max_memory().map(|bytes| bytes as f64);
        Ok(configured.map(|megabytes| f64::from(megabytes) * 1e6).into_iter().chain(reported).reduce(f64::min))
    }

    /// Proves that `bytes` can be allocated, and holds them until the result is dropped.
    pub fn reserve_memory(&self, bytes: usize) -> Result<impl Sized> {
        let sizes = (0..bytes).step_by(self.max_buffer_bytes).map(|start| (bytes - start).min(self.max_buffer_bytes));
        let buffers: Vec<_> = sizes.map(|size| self.client.empty(size.next_multiple_of(size_of::<f32>()))).collect();
        let get_first_value = |buffer| self.wrap_tensor(slice_buffer(buffer, 0..size_of::<f32>()), [1]);
        self.start_read(buffers.iter().map(get_first_value).collect())()?;
        Ok(buffers)
    }

    /// Refuses a job that no sharding fits into the adapter's buffers or memory.
    pub fn check_memory(&self, request: MemoryRequest) -> Result<()> {
        let (MemoryRequest { graph, input_size, batch_size, .. }, name) = (request, &self.adapter.name);
        let remedy = "Lower train.batch_size, model.widths or data.size, or use --backend cpu";
        if graph.nodes.iter().any(|op| matches!(op, Op::Conv2d(conv) if conv.window.kernel_size > MAX_KERNEL_SIZE)) {
            return Err(usage!(
                "convolutions on a GPU have a kernel size of at most {MAX_KERNEL_SIZE}; use --backend cpu"
            ));
        }
        let (shard_len, head) = (self.get_max_shard_len(graph, input_size), &graph.param(graph.head.weight).shape);
        let row_len = (INPUT_CHANNELS * input_size * input_size).max(head[0] + 1).max(head[1]);
        let max_weight_len = graph.params.iter().map(|param| param.range().len()).max().unwrap_or(0);
        let partials_len = batch_size.div_ceil(shard_len.max(1)).saturating_mul(max_weight_len);
        let max_len = batch_size.saturating_mul(row_len).max(graph.param_len()).max(partials_len);
        if max_len > self.max_buffer_bytes / size_of::<f32>() || shard_len == 0 {
            let limit = self.max_buffer_bytes >> 20;
            return Err(usage!(
                "this model or batch needs a buffer larger than the {limit} MB that {name} allows. {remedy}"
            ));
        }
        let bytes = self.estimate_bytes(request);
        match self.get_memory_limit()? {
            Some(limit) if bytes > limit => Err(usage!(
                "the model, a batch of {batch_size} and the images need about {:.0} MB, and {name} has {:.0} MB. {remedy}",
                bytes / 1e6,
                limit / 1e6
            )),
            _ => Ok(()),
        }
    }
}
