//! Chooses each convolution's algorithm.

use super::algorithm::{Algorithm, ConvLayout, ConvShape};
use super::batch_norm::Sums;
use super::conv::{ConvGradients, ConvScratch, Convolution};
use super::im2col::Im2col;
use super::patches::Patches;
use super::pool::ArgmaxMask;
use super::simd::Simd;
use super::winograd_conv::Winograd;

/// As [`Convolution::forward`].
pub fn run_conv_forward<S: Simd>(
    conv: &Convolution<S>,
    scratch: &mut ConvScratch,
    output: &mut [S::Stored],
    argmax: &mut [ArgmaxMask],
) -> Vec<Sums<S>> {
    if let Some(patches) = Patches::new(conv) {
        return run_conv_forward(&patches.to_pointwise(conv), scratch, output, argmax);
    }
    match Winograd::new::<S>(conv.shape) {
        Some(winograd) => conv.forward(&winograd, scratch, output, argmax),
        None => conv.forward(&Im2col::new::<S>(conv.shape), scratch, output, argmax),
    }
}

/// As [`Convolution::backward`].
pub fn run_conv_backward<S: Simd>(
    conv: &Convolution<S>,
    scratch: &mut ConvScratch,
    gradients: ConvGradients<S>,
) -> Vec<Sums<S>> {
    match (Patches::new(conv), gradients) {
        (Some(patches), ConvGradients { grad_output, argmax, grad_input: None, grad_weight: Some(grad_weight) }) => {
            let pointwise = patches.to_pointwise(conv);
            let mut padded = vec![0.0; pointwise.weight.len()];
            let gradients = ConvGradients { grad_output, argmax, grad_input: None, grad_weight: Some(&mut padded) };
            run_conv_backward(&pointwise, scratch, gradients);
            patches.unpad_gradient(&padded, grad_weight);
            Vec::new()
        }
        (_, gradients) => match Winograd::new::<S>(conv.shape) {
            Some(winograd) => conv.backward(&winograd, scratch, gradients),
            None => conv.backward(&Im2col::new::<S>(conv.shape), scratch, gradients),
        },
    }
}

/// The packed weights, their gradient's partial sums, and the transformed matrices of the jobs that run at once.
pub fn estimate_scratch_bytes<S: Simd>(_: S, shape: ConvShape) -> f64 {
    let estimate = |ConvLayout { jobs, dgrad, .. }: &ConvLayout| {
        let [in_channels, out_channels] =
            [shape.input, shape.output].map(|map| map.channels.next_multiple_of(S::LANES) as f64);
        let (job_count, value_bytes) = (shape.batch_size.div_ceil(jobs.images_per_job), (4 / S::PACK) as f64);
        let worker_count = if jobs.is_cooperative() { 1 } else { rayon::current_num_threads().min(job_count) };
        let weight_bytes = value_bytes + 4.0 * jobs.count_chains(job_count, dgrad.gemms.len()) as f64;
        let job_len = in_channels * dgrad.result_stride as f64 + out_channels * dgrad.lhs_stride as f64;
        dgrad.gemms.len() as f64 * in_channels * out_channels * weight_bytes
            + worker_count as f64 * job_len * value_bytes
    };
    match Winograd::new::<S>(shape) {
        Some(winograd) => estimate(Algorithm::<S>::layout(&winograd)),
        None => estimate(Algorithm::<S>::layout(&Im2col::new::<S>(shape))),
    }
}
