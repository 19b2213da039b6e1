//! Renders augmented images on the CPU, from `[3, size, size]` bytes to `[batch, 3, output_size, output_size]`.

use super::adapter::values;
use super::{Cpu, primitive};
use crate::dataset::augment::{AugmentParams, CropBox, Cutout};
use crate::dataset::mix::BatchMix;
use crate::dataset::{Images, Normalisation};
use burn::tensor::Tensor;
use rayon::prelude::*;

impl Cpu {
    pub(in crate::backend) fn render_batch(
        &self,
        images: &Images,
        normalisation: &Normalisation,
        augmentations: &[AugmentParams],
        output_size: usize,
    ) -> Tensor<4> {
        let size = images.size;
        let mut batch = vec![0.0; augmentations.len() * 3 * output_size * output_size];
        let allocate_scratch = || (vec![0.0; size * size], vec![0.0; size]);
        batch.par_chunks_mut(3 * output_size * output_size).zip(augmentations).for_each_init(
            allocate_scratch,
            |(unresized, row), (image, augmentation)| {
                let planes =
                    images.get(augmentation.image).chunks(size * size).zip(image.chunks_mut(output_size * output_size));
                let bilinear_weights = (output_size != size || augmentation.crop.is_some()).then(|| {
                    let crop = augmentation.crop.unwrap_or(CropBox::whole(size));
                    [0, 1].map(|axis| compute_bilinear_weights(crop, axis, size, output_size))
                });
                for (channel, (source, plane)) in planes.enumerate() {
                    let affine = augmentation.compute_affine(normalisation, channel);
                    match &bilinear_weights {
                        None => render_plane(source, size, augmentation, affine, plane),
                        Some(weights) => {
                            render_plane(source, size, augmentation, affine, unresized);
                            resize_plane(unresized, weights, row, plane);
                        }
                    }
                }
            },
        );
        self.create_tensor(batch, [augmentations.len(), 3, output_size, output_size])
    }

    pub(in crate::backend) fn mix_batch(&self, images: Tensor<4>, mix: &BatchMix) -> Tensor<4> {
        let shape @ [batch_size, channels, _, size] = images.dims();
        let (images, image_len) = (primitive(images), channels * size * size);
        let originals = values(&images);
        let mut mixed = originals.to_vec();
        mixed.par_chunks_mut(image_len).enumerate().for_each(|(index, image)| {
            let partner = &originals[BatchMix::get_partner_index(index, batch_size) * image_len..][..image_len];
            let rows = image.chunks_mut(size).zip(partner.chunks(size)).zip((0..size).cycle());
            for ((row, partner_row), _) in rows.filter(|(_, y)| mix.rows.contains(y)) {
                for (pixel, partner) in row[mix.columns.clone()].iter_mut().zip(&partner_row[mix.columns.clone()]) {
                    *pixel += mix.partner_weight * (partner - *pixel);
                }
            }
        });
        self.create_tensor(mixed, shape)
    }
}

fn render_plane(
    source: &[u8],
    size: usize,
    augmentation: &AugmentParams,
    (factor, offset): (f32, f32),
    plane: &mut [f32],
) {
    let last = size as i32 - 1;
    let reflect = |index: usize, shift: i32| (last - (last - (index as i32 + shift).abs()).abs()) as usize;
    let [shift_y, shift_x] = augmentation.shift;
    let inside = (-shift_x).max(0) as usize..size - shift_x.max(0) as usize;
    for (y, row) in plane.chunks_exact_mut(size).enumerate() {
        let source = &source[reflect(y, shift_y) * size..][..size];
        for (pixel, &byte) in row[inside.clone()].iter_mut().zip(&source[shift_x.max(0) as usize..]) {
            *pixel = f32::from(byte) * factor + offset;
        }
        for x in (0..inside.start).chain(inside.end..size) {
            row[x] = f32::from(source[reflect(x, shift_x)]) * factor + offset;
        }
        if augmentation.zero_padding {
            let is_inside = (0..=last).contains(&(y as i32 + shift_y));
            row[..if is_inside { inside.start } else { size }].fill(0.0);
            row[inside.end..].fill(0.0);
        }
        if augmentation.mirror {
            row.reverse();
        }
    }
    let Cutout { top, left, size: cutout_size } = augmentation.cutout;
    plane.chunks_exact_mut(size).skip(top).take(cutout_size).for_each(|row| row[left..][..cutout_size].fill(0.0));
}

/// For each output, the index of the first of its two inputs, and the second's weight. Pixel centres are aligned.
fn compute_bilinear_weights(crop: CropBox, axis: usize, input_size: usize, output_size: usize) -> Vec<(usize, f32)> {
    let compute_weight = |output: usize| {
        let centre = (output as f32 + 0.5) * (crop.length[axis] / output_size as f32) - 0.5 + crop.start[axis];
        let centre = centre.clamp(0.0, (input_size - 1) as f32);
        let first = (centre as usize).min(input_size - 2);
        (first, centre - first as f32)
    };
    (0..output_size).map(compute_weight).collect()
}

fn resize_plane(
    unresized: &[f32],
    [row_weights, column_weights]: &[Vec<(usize, f32)>; 2],
    row: &mut [f32],
    plane: &mut [f32],
) {
    let size = row.len();
    for (&(y, weight), outputs) in row_weights.iter().zip(plane.chunks_exact_mut(column_weights.len())) {
        for ((interpolated, upper), lower) in
            row.iter_mut().zip(&unresized[y * size..]).zip(&unresized[(y + 1) * size..])
        {
            *interpolated = upper + weight * (lower - upper);
        }
        for (&(x, weight), output) in column_weights.iter().zip(outputs) {
            *output = row[x] + weight * (row[x + 1] - row[x]);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::backend::Engine;
    use crate::config::{AugmentConfig, Config, Mirror, Padding};
    use crate::dataset::augment::{AugmentParams, CropBox, Cutout, Framing};
    use crate::dataset::{Images, Normalisation};
    use crate::model::conformance::{compute_relative_error, to_f64_tensor, to_values};
    use burn::tensor::module::interpolate;
    use burn::tensor::ops::{InterpolateMode, InterpolateOptions, PadMode};
    use burn::tensor::s;

    /// The steps of [`AugmentParams`], one at a time, on Burn's stock operations.
    fn render_reference(
        pixels: &[u8],
        size: usize,
        normalisation: Normalisation,
        augmentation: &AugmentParams,
        output_size: usize,
    ) -> Vec<f32> {
        let [mean, std] =
            [normalisation.mean, normalisation.std].map(|values| to_f64_tensor(values.into(), [1, 3, 1, 1]));
        let x = to_f64_tensor(pixels.iter().map(|&byte| f32::from(byte)).collect(), [1, 3, size, size]);
        let x = ((x / 255.0 - mean) / std + augmentation.brightness) * augmentation.contrast;
        let padding = size - 1;
        let x = x.pad(
            [(padding, padding); 2],
            if augmentation.zero_padding { PadMode::Constant(0.0) } else { PadMode::Reflect },
        );
        let [top, left] = augmentation.shift.map(|shift| (padding as i32 + shift) as usize);
        let x = x.slice(s![.., .., top..top + size, left..left + size]);
        let x = if augmentation.mirror { x.flip([3]) } else { x };
        let Cutout { top, left, size: cutout_size } = augmentation.cutout;
        let x = x.slice_fill(s![.., .., top..top + cutout_size, left..left + cutout_size], 0.0);
        to_values(interpolate(
            x,
            InterpolateOptions::new(InterpolateMode::Bilinear)
                .with_output_size([output_size; 2])
                .with_align_corners(false),
        ))
    }

    #[test]
    fn a_crop_samples_its_box() {
        // Bilinear interpolation reproduces a linear ramp exactly.
        let pixels = (0..3 * 12 * 12).map(|index| (index / 12 % 12 * 16 + index % 12) as u8).collect();
        let (engine, images) = (Engine::cpu().unwrap(), Images { size: 12, pixels });
        let normalisation = Normalisation { mean: [0.0; 3], std: [1.0 / 255.0; 3] };
        let crop = Some(CropBox { start: [1.5, 3.0], length: [9.0, 4.5] });
        let view = AugmentParams { crop, ..AugmentParams::identity(0) };
        for size in [5, 12, 30] {
            let actual = engine.read(engine.render_from_host(&images, normalisation, &[view], size)).unwrap();
            let get_centre = |index: usize| (index % size) as f32 / size as f32 + 0.5 / size as f32;
            let compute_value = |index| 16.0 * (1.0 + 9.0 * get_centre(index / size)) + 2.5 + 4.5 * get_centre(index);
            let expected: Vec<_> = (0..3 * size * size).map(compute_value).collect();
            assert!(compute_relative_error(&actual, &expected, 0.0) < 1e-6, "{size}");
        }
    }

    #[test]
    fn augmented_images_match_stock_operations() {
        let (engine, mut rng) = (Engine::cpu().unwrap(), fastrand::Rng::with_seed(0));
        let normalisation = Normalisation { mean: [0.4, 0.5, 0.6], std: [0.2, 0.3, 0.25] };
        for epoch in 0..100 {
            let size = rng.usize(4..12);
            let images = Images { size, pixels: (0..2 * 3 * size * size).map(|_| rng.u8(..)).collect() };
            let config = AugmentConfig {
                shift: rng.usize(..size),
                padding: if rng.bool() { Padding::Zero } else { Padding::Reflect },
                mirror: Mirror::Random,
                brightness: 0.3,
                contrast: 0.3,
                cutout: rng.usize(1..size),
                ..Config::default().augment
            };
            let (augmentation, output_size) = (
                AugmentParams::sample(&config, Framing::whole(size), 0, epoch, 1),
                if rng.bool() { size } else { rng.usize(2..3 * size) },
            );
            let actual = engine
                .read(engine.upload_dataset(&images, normalisation).render_batch(&[augmentation], output_size))
                .unwrap();
            let expected = render_reference(images.get(1), size, normalisation, &augmentation, output_size);
            assert!(
                compute_relative_error(&actual, &expected, 1.0) < 1e-5,
                "{augmentation:?} from {size} to {output_size} pixels"
            );
        }
    }
}
