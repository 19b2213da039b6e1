//! Collects the split-K partial results of many weight gradients, and reduces them in one launch.

use super::buffers::{bind, count_cubes, get_cube_dim, slice_buffer};
use super::conv::{ConvNode, WgradMaps};
use super::kernels::layout::{WGRAD_REDUCE_WIDTH, WgradReduceTask, reduce_wgrad};
use super::params::describe_weight;
use super::pass::Pass;
use crate::graph::{GradientMask, Op, TensorId};
use cubecl::server::Handle;

/// The workspace is reduced early rather than grow past this, unless a single weight needs more.
pub const MAX_WORKSPACE_BYTES: usize = 128 << 20;
const VECTOR_BYTES: usize = 4 * size_of::<f32>();

pub struct SplitKWorkspace<'a> {
    pass: &'a Pass,
    grad_params: Handle,
    partials: Handle,
    /// In vectors, as are the tasks' offsets.
    capacity: usize,
    /// A task for each weight that is not yet reduced.
    pending: Vec<WgradReduceTask>,
}

impl<'a> SplitKWorkspace<'a> {
    pub fn new(pass: &'a Pass, mask: &GradientMask, grad_params: &Handle) -> Self {
        let get_len = |(output, op): (usize, &Op)| match *op {
            Op::Conv2d(op) if mask.params[op.weight.0] => {
                pass.plan_wgrad(ConvNode { op, output: TensorId(output) }).len
            }
            _ => 0,
        };
        let lens: Vec<_> = (1..).zip(&pass.graph.nodes).map(get_len).collect();
        let capacity = lens.iter().sum::<usize>().min(MAX_WORKSPACE_BYTES / VECTOR_BYTES);
        let capacity = lens.into_iter().fold(capacity.max(1), usize::max);
        let partials = pass.gpu.allocate_f32(4 * capacity);
        Self { pass, grad_params: grad_params.clone(), partials, capacity, pending: Vec::new() }
    }

    pub fn launch_wgrad(&mut self, node: ConvNode, maps: WgradMaps) {
        let plan = self.pass.plan_wgrad(node);
        if self.get_used_len() + plan.len > self.capacity {
            self.reduce();
        }
        // Every length is a multiple of 1,024 bytes, which satisfies any adapter's binding alignment.
        let (partial_start, partial_end) = (self.get_used_len(), self.get_used_len() + plan.len);
        let partials = slice_buffer(&self.partials, partial_start * VECTOR_BYTES..partial_end * VECTOR_BYTES);
        self.pass.launch_wgrad(node, plan, maps, &partials);
        let weight = describe_weight(&self.pass.graph, node.op.weight);
        self.pending.push(WgradReduceTask { weight, partial_start, partial_end, split_len: plan.split_len, first: 0 });
    }

    fn get_used_len(&self) -> usize {
        self.pending.last().map_or(0, |task| task.partial_end)
    }

    /// Completes the gradients of the weights so far.
    pub fn reduce(&mut self) {
        let (gpu, tasks) = (&self.pass.gpu, std::mem::take(&mut self.pending));
        if tasks.is_empty() {
            return;
        }
        let split = |&task: &WgradReduceTask| {
            (0..task.split_len).step_by(WGRAD_REDUCE_WIDTH).map(move |first| WgradReduceTask { first, ..task })
        };
        let table = gpu.get_table("wgrad", &tasks, || tasks.iter().flat_map(split).collect());
        reduce_wgrad::launch(
            &gpu.client,
            count_cubes(table.row_count),
            get_cube_dim(),
            bind(&self.partials),
            bind(&table.buffer),
            bind(&self.grad_params),
            gpu.bind_bounds_check(),
        );
    }
}
