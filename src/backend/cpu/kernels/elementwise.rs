//! The optimisers' elementwise passes. They are bound by memory bandwidth, so they need no explicit SIMD.

use rayon::prelude::*;

const TASK_LEN: usize = 1 << 15;

/// `alpha * x + beta * y`.
pub fn axpby(alpha: f32, x: &[f32], beta: f32, y: &[f32]) -> Vec<f32> {
    zip_with(x, y, move |x, y| alpha * x + beta * y)
}

/// The factor that scales `values` to the Euclidean norm `target_norm`.
pub fn compute_rescale_factor(values: &[f32], target_norm: f32) -> f32 {
    let sum_squares = |task: &[f32]| {
        let (mut lanes, (chunks, remainder)) = ([0.0; 32], task.as_chunks::<32>());
        for chunk in chunks {
            lanes = std::array::from_fn(|lane| lanes[lane] + chunk[lane] * chunk[lane]);
        }
        lanes.into_iter().chain(remainder.iter().map(|value| value * value)).sum()
    };
    let partial_sums: Vec<f32> = values.par_chunks(TASK_LEN).map(sum_squares).collect();
    target_norm / (partial_sums.iter().sum::<f32>().sqrt() + crate::config::LENGTH_EPSILON)
}

/// `values` scaled to the Euclidean norm `target_norm`.
pub fn rescale(values: &[f32], target_norm: f32) -> Vec<f32> {
    let factor = compute_rescale_factor(values, target_norm);
    zip_with(values, values, move |value, _| factor * value)
}

/// `x = alpha * x + beta * y`.
pub fn axpby_in_place(alpha: f32, x: &mut [f32], beta: f32, y: &[f32]) {
    x.par_chunks_mut(TASK_LEN).zip(y.par_chunks(TASK_LEN)).for_each(move |(x, y)| {
        x.iter_mut().zip(y).for_each(|(x, y)| *x = alpha * *x + beta * y);
    });
}

/// Unlike rayon's `collect`, this vectorises.
fn zip_with(a: &[f32], b: &[f32], operation: impl Fn(f32, f32) -> f32 + Send + Sync) -> Vec<f32> {
    assert_eq!(a.len(), b.len());
    let mut result = Vec::with_capacity(a.len());
    let tasks =
        result.spare_capacity_mut().par_chunks_mut(TASK_LEN).zip(a.par_chunks(TASK_LEN).zip(b.par_chunks(TASK_LEN)));
    tasks.for_each(move |(slots, (a, b))| {
        for (slot, (&a, &b)) in slots.iter_mut().zip(a.iter().zip(b)) {
            slot.write(operation(a, b));
        }
    });
    // SAFETY: the capacity is at least the operands' common length, and a slot was written for each of their values.
    unsafe { result.set_len(a.len()) };
    result
}
