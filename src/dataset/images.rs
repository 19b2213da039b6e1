//! Images in host memory, and per-channel normalisation.

use anyhow::Result;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// Square RGB images, each as three planes of bytes.
#[derive(Clone, Debug)]
pub struct Images {
    pub size: usize,
    pub pixels: Vec<u8>,
}

impl Images {
    /// Makes `count` images in parallel, if they fit in memory.
    pub fn from_fn<P: AsRef<[u8]>>(size: usize, count: usize, planes: impl Fn(usize) -> P + Sync) -> Result<Self> {
        let mut pixels = vec![0; Self::check_memory(size, count)?];
        let images = pixels.par_chunks_mut(3 * size * size).enumerate();
        images.for_each(|(index, image)| image.copy_from_slice(planes(index).as_ref()));
        Ok(Self { size, pixels })
    }

    /// The bytes that `count` images take. Fails if they exceed the memory limit.
    pub fn check_memory(size: usize, count: usize) -> Result<usize> {
        let bytes = count * 3 * size * size;
        crate::memory::check_host_memory(bytes as f64, "the images", "Lower data.size, or use fewer images")
            .map(|()| bytes)
    }

    pub fn image_len(&self) -> usize {
        3 * self.size * self.size
    }

    pub fn count(&self) -> usize {
        self.pixels.len() / self.image_len()
    }

    pub fn get(&self, index: usize) -> &[u8] {
        &self.pixels[index * self.image_len()..][..self.image_len()]
    }
}

/// Each channel's mean and standard deviation, for pixels from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Normalisation {
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl Normalisation {
    pub fn fit(images: &Images, indices: &[usize]) -> Self {
        let area = images.size * images.size;
        let moments = [0, 1, 2].map(|channel| {
            let sums = |&image: &usize| {
                let plane = images.get(image)[channel * area..][..area].iter().map(|&value| u64::from(value));
                plane.fold((0, 0), |(sum, squares), value| (sum + value, squares + value * value))
            };
            let (sum, squares) = indices.par_iter().map(sums).reduce(|| (0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
            let count = (indices.len() * area) as f64;
            let mean = sum as f64 / count;
            // At least one grey level, for a constant channel.
            (mean / 255.0, (squares as f64 / count - mean * mean).max(1.0).sqrt() / 255.0)
        });
        Self { mean: moments.map(|(mean, _)| mean as f32), std: moments.map(|(_, std)| std as f32) }
    }

    /// The factor and offset that normalise the bytes of `channel`.
    pub fn compute_affine(&self, channel: usize) -> (f32, f32) {
        (1.0 / (255.0 * self.std[channel]), -self.mean[channel] / self.std[channel])
    }
}
