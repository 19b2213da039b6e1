//! Keeps images on the GPU, and renders batches from them there.

use super::buffers::{bind, count_cubes_for_threads, get_buffer, get_cube_dim};
use super::kernels::render::{ChannelAffineLaunch, MixRegionLaunch, PackedView, mix_batch, render_views};
use super::{Gpu, into_primitive};
use crate::dataset::augment::AugmentParams;
use crate::dataset::mix::BatchMix;
use crate::dataset::{Images, Normalisation};
use crate::graph::INPUT_CHANNELS;
use burn::tensor::Tensor;
use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::Handle;
use rayon::prelude::*;

/// Images as bytes, in as many buffers as the adapter needs.
pub struct ImageBuffers {
    buffers: Vec<Handle>,
    images_per_buffer: usize,
    stored_size: usize,
}

/// Images that one task copies.
const COPY_TASK_LEN: usize = 256;

impl Gpu {
    pub(in crate::backend) fn upload_images(&self, images: &Images) -> ImageBuffers {
        self.upload_subset(images, &Vec::from_iter(0..images.count()))
    }

    fn upload_subset(&self, images: &Images, indices: &[usize]) -> ImageBuffers {
        let (image_len, images_per_buffer) = (images.image_len(), self.max_buffer_bytes / images.image_len());
        let upload = |indices: &[usize]| {
            // Whole words, filled in parallel: faulting in the pages takes longer than the copy.
            let mut bytes = vec![0; (indices.len() * image_len).next_multiple_of(size_of::<u32>())];
            let copies = bytes.par_chunks_exact_mut(image_len).zip(indices).with_min_len(COPY_TASK_LEN);
            copies.for_each(|(target, &index)| target.copy_from_slice(images.get(index)));
            self.client.create(Bytes::from_bytes_vec(bytes))
        };
        let buffers = indices.chunks(images_per_buffer).map(upload).collect();
        ImageBuffers { buffers, images_per_buffer, stored_size: images.size }
    }

    /// Uploads only the images that `augmentations` use, once for each run of views of the same image.
    pub(in crate::backend) fn render_from_host(
        &self,
        images: &Images,
        normalisation: &Normalisation,
        augmentations: &[AugmentParams],
        size: usize,
    ) -> Tensor<4> {
        let runs = || augmentations.chunk_by(|a, b| a.image == b.image);
        let dataset = self.upload_subset(images, &Vec::from_iter(runs().map(|run| run[0].image)));
        let renumbered = runs()
            .enumerate()
            .flat_map(|(image, run)| run.iter().map(move |augmentation| AugmentParams { image, ..*augmentation }));
        self.render_batch(&dataset, normalisation, &Vec::from_iter(renumbered), size)
    }

    pub(in crate::backend) fn render_batch(
        &self,
        dataset: &ImageBuffers,
        normalisation: &Normalisation,
        augmentations: &[AugmentParams],
        size: usize,
    ) -> Tensor<4> {
        let pack_view = |augmentation: &AugmentParams| {
            PackedView::new(
                augmentation,
                augmentation.image / dataset.images_per_buffer,
                augmentation.image % dataset.images_per_buffer,
                dataset.stored_size,
            )
        };
        let views = self.upload(&augmentations.iter().map(pack_view).collect::<Vec<_>>());
        let shape = [augmentations.len(), INPUT_CHANNELS, size, size];
        let batch = self.allocate_f32(shape.iter().product());
        for (buffer_index, pixels) in (0..).zip(&dataset.buffers) {
            let mut affines = SequenceArg::new();
            for (scale, offset) in (0..INPUT_CHANNELS).map(|channel| normalisation.compute_affine(channel)) {
                affines.push(ChannelAffineLaunch::new(scale, offset));
            }
            render_views::launch(
                &self.client,
                count_cubes_for_threads(augmentations.len() * size * size),
                get_cube_dim(),
                bind(pixels),
                bind(&views),
                bind(&batch),
                affines,
                buffer_index,
                dataset.stored_size,
                size,
                self.bind_bounds_check(),
            );
        }
        self.wrap_tensor(batch, shape)
    }

    pub(in crate::backend) fn mix_batch(&self, images: Tensor<4>, mix: &BatchMix) -> Tensor<4> {
        let (shape, BatchMix { rows, columns, partner_weight }) = (images.dims(), mix);
        let len = shape.iter().product();
        let mixed = self.allocate_f32(len);
        mix_batch::launch(
            &self.client,
            count_cubes_for_threads(len),
            get_cube_dim(),
            bind(&get_buffer(into_primitive(images))),
            bind(&mixed),
            MixRegionLaunch::new(rows.start, rows.end, columns.start, columns.end),
            *partner_weight,
            shape[3],
            self.bind_bounds_check(),
        );
        self.wrap_tensor(mixed, shape)
    }
}
