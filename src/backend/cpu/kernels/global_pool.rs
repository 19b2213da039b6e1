//! The global pool that turns the last feature map into features, `[batch, channels]`.

use super::batch_norm::Sums;
use super::gradient::GradInput;
use super::operand::Operand;
use super::planes::{PlaneIndex, PlaneTasks, map_planes};
use super::simd::{Mask, Simd};
use crate::graph::PoolKind;
use rayon::prelude::*;

const IMAGES_PER_TASK: usize = 16;

pub struct GlobalPool<'a, S: Simd> {
    pub input: Operand<'a, S>,
    pub kind: PoolKind,
    pub batch_size: usize,
}

impl<S: Simd> GlobalPool<'_, S> {
    pub fn forward(&self, s: S) -> Vec<f32> {
        let shape = self.input.shape;
        let mut features = vec![0.0; self.batch_size * shape.channels];
        let images = features.par_chunks_mut(shape.channels).with_min_len(IMAGES_PER_TASK).enumerate();
        images.for_each_init(
            || bytemuck::zeroed_vec(shape.area()),
            |plane, (image, features)| {
                s.run(
                    #[inline(always)]
                    || {
                        for vector in 0..S::count_vectors(shape.channels) {
                            self.input.load_plane(s, PlaneIndex { image, vector }, plane, shape.spatial_size);
                            s.store(features, vector, reduce_plane(s, self.kind, plane));
                        }
                    },
                )
            },
        );
        features
    }

    /// A maximum's gradient goes to the first pixel that attains it. Returns each task's sums from `grad_input`.
    pub fn backward(
        &self,
        s: S,
        grad_features: &[f32],
        grad_input: &GradInput<S>,
        output: &mut [S::Stored],
    ) -> Vec<Sums<S>> {
        let shape = self.input.shape;
        map_planes(
            s,
            PlaneTasks { images_per_task: IMAGES_PER_TASK, ..PlaneTasks::new(self.batch_size, shape, shape.area()) },
            output,
            #[inline(always)]
            |index, plane, output| {
                let gradient = s.load(&grad_features[index.image * shape.channels..][..shape.channels], index.vector);
                match self.kind {
                    PoolKind::Average => plane.fill(s.scale((shape.area() as f32).recip(), gradient)),
                    PoolKind::Max => {
                        self.input.load_plane(s, index, plane, shape.spatial_size);
                        let (maximum, mut unassigned) = (reduce_plane(s, PoolKind::Max, plane), Mask::MAX);
                        for pixel in plane.iter_mut() {
                            let lanes = unassigned & !s.greater(maximum, *pixel);
                            *pixel = s.select_or_zero(lanes, gradient);
                            unassigned &= !lanes;
                        }
                    }
                }
                grad_input.store_plane(s, index, (plane, shape.spatial_size), output)
            },
        )
    }
}

#[inline(always)]
fn reduce_plane<S: Simd>(s: S, kind: PoolKind, plane: &[S::Vector]) -> S::Vector {
    let mut result = plane[0];
    for &pixel in &plane[1..] {
        result = if kind == PoolKind::Max { s.max(result, pixel) } else { s.add(result, pixel) };
    }
    if kind == PoolKind::Max { result } else { s.scale((plane.len() as f32).recip(), result) }
}
