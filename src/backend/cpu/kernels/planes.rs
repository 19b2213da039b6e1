//! Addressing of planes, and a parallel loop over all planes of a feature map.

use super::batch_norm::Sums;
use super::simd::Simd;
use crate::graph::MapShape;
use rayon::prelude::*;

/// Pixels of each channel in one task of [`map_planes`].
const TASK_PIXELS: usize = 1024;

#[derive(Clone, Copy)]
pub struct PlaneIndex {
    pub image: usize,
    pub vector: usize,
}

impl PlaneIndex {
    /// This plane of a stored feature map of the given `shape`.
    #[inline(always)]
    pub fn slice<S: Simd, T>(self, values: &[T], shape: MapShape) -> &[T] {
        &values[(self.image * S::count_vectors(shape.channels) + self.vector) * shape.area()..][..shape.area()]
    }
}

/// Stored vectors in one image's feature map.
#[inline(always)]
pub fn compute_image_len<S: Simd>(shape: MapShape) -> usize {
    S::count_vectors(shape.channels) * shape.area()
}

/// Chunks of `values`, followed by empty slices without end. An output that is not stored is passed as an empty slice.
pub fn split_or_empty<T>(values: &mut [T], chunk_len: usize) -> impl Iterator<Item = &mut [T]> {
    values.chunks_mut(chunk_len).chain(std::iter::repeat_with(Default::default))
}

/// How [`map_planes`] divides a feature map among tasks. It depends on shapes alone.
#[derive(Clone, Copy)]
pub struct PlaneTasks {
    pub batch_size: usize,
    pub shape: MapShape,
    pub images_per_task: usize,
    /// Vectors of scratch memory that the kernel needs.
    pub scratch_len: usize,
}

impl PlaneTasks {
    pub fn new(batch_size: usize, shape: MapShape, scratch_len: usize) -> Self {
        Self { batch_size, shape, images_per_task: (TASK_PIXELS / shape.area()).max(1), scratch_len }
    }
}

/// Calls `kernel(index, scratch, output_plane)` for each plane of `output`, which may be empty.
/// Returns the kernel's sums as `[task][vector]`. `kernel` must be `#[inline(always)]`.
pub fn map_planes<S: Simd>(
    s: S,
    PlaneTasks { batch_size, shape, images_per_task, scratch_len }: PlaneTasks,
    output: &mut [S::Stored],
    kernel: impl Fn(PlaneIndex, &mut [S::Vector], &mut [S::Stored]) -> Sums<S> + Sync,
) -> Vec<Sums<S>> {
    let vector_count = S::count_vectors(shape.channels);
    let mut sums = vec![Sums::zero(); batch_size.div_ceil(images_per_task) * vector_count];
    let outputs = split_or_empty(output, images_per_task * compute_image_len::<S>(shape));
    let tasks: Vec<_> = sums.chunks_mut(vector_count).zip(outputs).enumerate().collect();
    let allocate_scratch = || bytemuck::zeroed_vec(scratch_len);
    tasks.into_par_iter().for_each_init(allocate_scratch, |scratch, (task, (sums, output))| {
        s.run(
            #[inline(always)]
            || {
                let mut planes = split_or_empty(output, shape.area());
                for image in (task * images_per_task..batch_size).take(images_per_task) {
                    for (vector, (sums, plane)) in sums.iter_mut().zip(&mut planes).enumerate() {
                        sums.merge(s, kernel(PlaneIndex { image, vector }, scratch, plane));
                    }
                }
            },
        )
    });
    sums
}
