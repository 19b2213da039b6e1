//! Convolution as GEMMs, forward and backward, for any [`Algorithm`].
//!
//! A job takes some images through every stage, so intermediate matrices stay in the cache: load,
//! transform, GEMMs, inverse transform, pooling and statistics.

use super::algorithm::{Algorithm, Column, ConvLayout, ConvShape, Gemm, GemmBatch};
use super::batch_norm::Sums;
use super::buffer::Buffer;
use super::gradient::{GradInput, GradOutput};
use super::job_plan::JobPlan;
use super::matrix::{Blocked, GemmTn, interleave_rows};
use super::operand::Operand;
use super::planes::{PlaneIndex, split_or_empty};
use super::pool::{ArgmaxMask, store_plane};
use super::profile::Stage;
use super::schedule::{OrderedAccumulator, SharedSlice, run_in_chains, run_tasks};
use super::simd::Simd;
use crate::graph::MapShape;
use std::cell::Cell;
use std::ops::Range;

/// The least multiply-adds in a task of GEMMs, which amortise scheduling and timing it.
const TASK_MULTIPLY_ADDS: usize = 1 << 19;

/// The transformed matrices of one job at a time. The backward pass overwrites each with its gradient.
#[derive(Debug, Default)]
struct JobScratch {
    inputs: Buffer,
    outputs: Buffer,
}

/// Scratch memory that one convolution at a time uses.
#[derive(Debug, Default)]
pub struct ConvScratch {
    workers: Vec<JobScratch>,
    packed_weights: Buffer,
    weight_sums: Buffer,
}

pub struct Convolution<'a, S: Simd> {
    pub s: S,
    pub shape: ConvShape,
    pub input: Operand<'a, S>,
    /// `[in_channels, kernel_size, kernel_size, out_channels]`.
    pub weight: &'a [f32],
}

/// The arguments of [`Convolution::backward`].
pub struct ConvGradients<'a, S: Simd> {
    pub grad_output: &'a GradOutput<'a, S>,
    /// As [`Convolution::forward`] wrote it.
    pub argmax: &'a [ArgmaxMask],
    /// With the slice that it writes.
    pub grad_input: Option<(&'a GradInput<'a, S>, &'a mut [S::Stored])>,
    pub grad_weight: Option<&'a mut [f32]>,
}

/// One job's transformed inputs or outputs.
struct Transformed<'a, S: Simd> {
    values: SharedSlice<'a, S::Stored>,
    stride: usize,
    vector_count: usize,
    rows_per_image: usize,
}

struct Job<'a, S: Simd> {
    s: S,
    layout: &'a ConvLayout,
    images: Range<usize>,
    inputs: Transformed<'a, S>,
    outputs: Transformed<'a, S>,
}

/// Returns the scratch memory of the jobs that run at once.
fn select_workers(workers: &mut Vec<JobScratch>, jobs: JobPlan) -> &mut [JobScratch] {
    workers.resize_with(rayon::current_num_threads(), JobScratch::default);
    if jobs.is_cooperative() { &mut workers[..1] } else { workers }
}

impl<S: Simd> Convolution<'_, S> {
    /// Writes the feature map `output`, and with a fused pool `argmax` in the same layout. Returns
    /// the sums of the outputs and of their squares, `[task][vector]`.
    pub fn forward(
        &self,
        algorithm: &impl Algorithm<S>,
        scratch: &mut ConvScratch,
        output: &mut [S::Stored],
        argmax: &mut [ArgmaxMask],
    ) -> Vec<Sums<S>> {
        let (s, shape, layout) = (self.s, self.shape, algorithm.layout());
        let (plan, vector_count, area) = (layout.jobs, S::count_vectors(shape.output.channels), shape.output.area());
        let weights = algorithm.pack_fprop_weights(s, self.weight, &mut scratch.packed_weights);
        let job_count = shape.batch_size.div_ceil(plan.images_per_job);
        let mut sums = vec![Sums::zero(); job_count * plan.count_tasks() * vector_count];
        let [job_len, task_len] = [plan.images_per_job, plan.images_per_task].map(|count| count * vector_count * area);
        let outputs = output.chunks_mut(job_len).zip(split_or_empty(argmax, job_len));
        let jobs = outputs.zip(sums.chunks_mut(plan.count_tasks() * vector_count)).enumerate();

        run_in_chains(
            select_workers(&mut scratch.workers, plan),
            1,
            jobs,
            |worker, (job, ((output, argmax), sums)), _| {
                let job = self.create_job(layout, job, worker);
                self.transform_inputs(algorithm, &job);
                run_tasks(plan.is_cooperative(), self.group_gemms(&job, &layout.fprop), |gemms| {
                    // SAFETY: no GEMM writes the inputs, and each writes its own rows of the outputs.
                    let (inputs, outputs) = unsafe { (job.inputs.values.as_cells(), job.outputs.values.as_cells()) };
                    layout.fprop.run(s, Stage::FpropGemm, (gemms, job.images.len()), inputs, &weights, outputs);
                });
                let tasks = output
                    .chunks_mut(task_len)
                    .zip(split_or_empty(argmax, task_len))
                    .zip(sums.chunks_mut(vector_count));
                job.visit_planes(
                    Stage::OutputTransform,
                    &job.outputs,
                    tasks,
                    #[inline(always)]
                    |((output, argmax), sums), index, plane, column| {
                        algorithm.gather_output(s, index.image, plane, column);
                        let offset = (index.image % plan.images_per_task * vector_count + index.vector) * area;
                        let argmax = if shape.fused_max_pool { Some(&mut argmax[offset..][..area]) } else { None };
                        let (source, output) =
                            ((&plane[layout.output_offset..], layout.plane_size), &mut output[offset..][..area]);
                        sums[index.vector].merge(s, store_plane(s, source, shape.output.spatial_size, output, argmax));
                    },
                );
            },
        );
        sums
    }

    /// Computes the gradients that are given a destination. Returns the sums from `grad_input`, `[task][vector]`.
    pub fn backward(
        &self,
        algorithm: &impl Algorithm<S>,
        scratch: &mut ConvScratch,
        ConvGradients { grad_output, argmax, grad_input, grad_weight }: ConvGradients<S>,
    ) -> Vec<Sums<S>> {
        let (s, shape, layout) = (self.s, self.shape, algorithm.layout());
        let (plan, vector_count, area) = (layout.jobs, S::count_vectors(shape.input.channels), shape.input.area());
        let (grad_input, destination) = grad_input.unzip();
        let weights = grad_input.map(|_| algorithm.pack_dgrad_weights(s, self.weight, &mut scratch.packed_weights));

        let (job_count, gemm_count) = (shape.batch_size.div_ceil(plan.images_per_job), layout.dgrad.gemms.len());
        let chain_count = plan.count_chains(job_count, gemm_count);
        // Two more vectors keep the matrices in different cache sets.
        let matrix_len =
            GemmTn::<S>::compute_sums_stride(shape.input.channels) * S::count_vectors(shape.output.channels) + 2;
        let matrix_count = if grad_weight.is_some() { chain_count * gemm_count } else { 0 };
        let weight_sums = scratch.weight_sums.reserve::<S::Vector>(matrix_count * matrix_len);
        let weight_sums: Vec<_> = weight_sums.chunks_mut(matrix_len).map(OrderedAccumulator::new).collect();

        let mut sums = vec![Sums::zero(); job_count * plan.count_tasks() * vector_count];
        let [job_len, task_len] = [plan.images_per_job, plan.images_per_task].map(|count| count * vector_count * area);
        let outputs = split_or_empty(destination.unwrap_or_default(), job_len);
        let jobs = sums.chunks_mut(plan.count_tasks() * vector_count).zip(outputs).enumerate();

        let workers = select_workers(&mut scratch.workers, plan);
        run_in_chains(workers, chain_count, jobs, |worker, (job_index, (sums, output)), abort| {
            let job = self.create_job(layout, job_index, worker);
            self.transform_grad_outputs(algorithm, &job, grad_output, argmax);
            if !weight_sums.is_empty() {
                self.transform_inputs(algorithm, &job);
            }
            run_tasks(plan.is_cooperative(), self.group_gemms(&job, &layout.dgrad), |gemms| {
                // SAFETY: no GEMM writes the outputs, and each accesses only its own rows of the inputs.
                let (inputs, outputs) = unsafe { (job.inputs.values.as_cells(), job.outputs.values.as_cells()) };
                if !weight_sums.is_empty() {
                    let chain = &weight_sums[job_index % chain_count * gemm_count..];
                    let update = |index: usize, add_product: &mut dyn FnMut(&mut [S::Vector], bool)| {
                        let sequence_number = job_index / chain_count;
                        chain[index]
                            .update_in_order(sequence_number, abort, |sums| add_product(sums, sequence_number == 0))
                    };
                    self.accumulate_grad_weight(&job, gemms.clone(), [inputs, outputs], update);
                }
                if let Some(weights) = &weights {
                    layout.dgrad.run(s, Stage::DgradGemm, (gemms, job.images.len()), outputs, weights, inputs);
                }
            });
            let Some(grad_input) = grad_input else { return };
            job.visit_planes(
                Stage::InputGradientTransform,
                &job.inputs,
                sums.chunks_mut(vector_count).zip(split_or_empty(output, task_len)),
                #[inline(always)]
                |(sums, output), index, plane, column| {
                    plane.fill(s.zero());
                    algorithm.gather_grad_input(s, index.image, plane, column);
                    let offset = (index.image % plan.images_per_task * vector_count + index.vector) * area;
                    let output = output.get_mut(offset..offset + area).unwrap_or_default();
                    let source = (&plane[layout.input_offset..], layout.plane_size);
                    sums[index.vector].merge(s, grad_input.store_plane(s, job.to_batch_index(index), source, output));
                },
            );
        });

        if let Some(grad_weight) = grad_weight {
            let matrices: Vec<_> = weight_sums.into_iter().map(|matrix| &*matrix.into_inner()).collect();
            algorithm.reduce_grad_weight(s, &Vec::from_iter(matrices.chunks(gemm_count)), grad_weight);
        }
        sums
    }

    fn create_job<'b>(&self, layout: &'b ConvLayout, index: usize, scratch: &'b mut JobScratch) -> Job<'b, S> {
        let reserve = |buffer: &'b mut Buffer, shape: MapShape, stride: usize| {
            let (vector_count, rows_per_image) =
                (S::count_vectors(shape.channels), layout.dgrad.gemms[0].rows_per_image);
            Transformed {
                values: SharedSlice::new(buffer.reserve(vector_count * stride)),
                stride,
                vector_count,
                rows_per_image,
            }
        };
        let images_per_job = layout.jobs.images_per_job;
        Job {
            s: self.s,
            layout,
            images: index * images_per_job..self.shape.batch_size.min((index + 1) * images_per_job),
            inputs: reserve(&mut scratch.inputs, self.shape.input, layout.dgrad.result_stride),
            outputs: reserve(&mut scratch.outputs, self.shape.output, layout.dgrad.lhs_stride),
        }
    }

    /// Divides the indices of `batch`'s GEMMs among tasks.
    fn group_gemms(&self, job: &Job<S>, batch: &GemmBatch) -> impl Iterator<Item = Range<usize>> {
        let rows = job.images.len() * batch.gemms[0].rows_per_image;
        let group_len = TASK_MULTIPLY_ADDS.div_ceil(rows * self.shape.input.channels * self.shape.output.channels);
        (0..batch.gemms.len()).step_by(group_len).map(move |start| start..batch.gemms.len().min(start + group_len))
    }

    fn transform_inputs(&self, algorithm: &impl Algorithm<S>, job: &Job<S>) {
        let (s, layout) = (self.s, job.layout);
        job.visit_planes(
            Stage::InputTransform,
            &job.inputs,
            std::iter::repeat(()),
            #[inline(always)]
            |(), index, plane, column| {
                self.input.load_plane(
                    s,
                    job.to_batch_index(index),
                    &mut plane[layout.input_offset..],
                    layout.plane_size,
                );
                algorithm.transform_input(s, index.image, plane, column);
            },
        );
    }

    fn transform_grad_outputs(
        &self,
        algorithm: &impl Algorithm<S>,
        job: &Job<S>,
        gradient: &GradOutput<S>,
        argmax: &[ArgmaxMask],
    ) {
        let (s, layout, argmax) = (self.s, job.layout, self.shape.fused_max_pool.then_some(argmax));
        job.visit_planes(
            Stage::OutputGradientTransform,
            &job.outputs,
            std::iter::repeat(()),
            #[inline(always)]
            |(), index, plane, column| {
                gradient.load_plane(
                    s,
                    job.to_batch_index(index),
                    argmax,
                    &mut plane[layout.output_offset..],
                    layout.plane_size,
                );
                algorithm.transform_grad_output(s, index.image, plane, column);
            },
        );
    }

    /// For each of the dgrad `gemms`, calls `update(index, add_product)`. Then `add_product(sums, overwrite)`
    /// adds `inputs^T * grad_outputs` over that GEMM's rows to `sums`, or replaces them.
    fn accumulate_grad_weight(
        &self,
        job: &Job<S>,
        gemms: Range<usize>,
        [inputs, grad_outputs]: [&[Cell<S::Stored>]; 2],
        update: impl Fn(usize, &mut dyn FnMut(&mut [S::Vector], bool)),
    ) {
        let (s, dgrad) = (self.s, &job.layout.dgrad);
        let (in_channels, out_channels) = (self.shape.input.channels, self.shape.output.channels);
        Stage::WgradGemm.count(dgrad.count_rows(gemms.clone(), job.images.len()) * in_channels * out_channels);
        Stage::WgradGemm.run(
            s,
            #[inline(always)]
            || {
                let (mut lhs_words, mut rhs_words) = (Vec::new(), Vec::new());
                for index in gemms {
                    let Gemm { lhs_row, result_row, rows_per_image, .. } = dgrad.gemms[index];
                    let rows = rows_per_image * job.images.len();
                    // SAFETY: both views stay on this thread.
                    let (lhs, rhs) = unsafe {
                        (
                            Blocked::from_cells::<S>(&inputs[result_row..], job.inputs.stride, (rows, in_channels)),
                            Blocked::from_cells::<S>(
                                &grad_outputs[lhs_row..],
                                job.outputs.stride,
                                (rows, out_channels),
                            ),
                        )
                    };
                    let (lhs, rhs) = (interleave_rows(s, lhs, &mut lhs_words), interleave_rows(s, rhs, &mut rhs_words));
                    update(index, &mut |sums, overwrite| GemmTn { lhs, rhs, overwrite }.add_to(s, sums));
                }
            },
        );
    }
}

impl<S: Simd> Job<'_, S> {
    #[inline(always)]
    fn to_batch_index(&self, index: PlaneIndex) -> PlaneIndex {
        PlaneIndex { image: self.images.start + index.image, ..index }
    }

    /// Calls `visit(task, index in the job, padded plane, column)`, which must be `#[inline(always)]`, for
    /// each plane of `matrix`. Each task takes one item of `tasks`, and starts with a plane of zeros.
    fn visit_planes<T: Send>(
        &self,
        stage: Stage,
        matrix: &Transformed<S>,
        tasks: impl Iterator<Item = T>,
        visit: impl Fn(&mut T, PlaneIndex, &mut [S::Vector], Column<S>) + Sync,
    ) {
        let (plan, &Transformed { stride, vector_count, rows_per_image, .. }) = (self.layout.jobs, matrix);
        let tasks = (0..self.images.len()).step_by(plan.images_per_task).zip(tasks);
        run_tasks(plan.is_cooperative(), tasks, |(first_image, mut task)| {
            stage.run(
                self.s,
                #[inline(always)]
                || {
                    // SAFETY: tasks have different images, and a transform touches only its image's rows.
                    let values = unsafe { matrix.values.as_cells() };
                    let mut plane = bytemuck::zeroed_vec(self.layout.plane_size.pow(2));
                    for image in (first_image..self.images.len()).take(plan.images_per_task) {
                        for vector in 0..vector_count {
                            let next_row =
                                if vector + 1 < vector_count { (vector + 1) * stride } else { rows_per_image };
                            let next_offset = next_row as isize - (vector * stride) as isize;
                            let column = Column { rows: &values[vector * stride..][..stride], next_offset };
                            visit(&mut task, PlaneIndex { image, vector }, &mut plane, column);
                        }
                    }
                },
            )
        });
    }
}
