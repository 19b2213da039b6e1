//! Per-sample augmentation parameters, which every backend renders identically.

use super::Normalisation;
use crate::config::{AugmentConfig, Mirror, Padding};
use crate::random::{Random, RandomStream};

/// One view of one image: translation, horizontal flip, colour jitter, cutout and a resized crop, in that order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AugmentParams {
    pub image: usize,
    /// The view's pixel (0, 0) is the image's pixel at this row and column.
    pub shift: [i32; 2],
    /// Pixels beyond the image's edge are 0 in the rendered batch, as in the cutout. Otherwise the edge reflects.
    pub zero_padding: bool,
    pub mirror: bool,
    /// Normalised pixels become `(pixel + brightness) * contrast`.
    pub brightness: f32,
    pub contrast: f32,
    pub cutout: Cutout,
    /// The part that is resized to the network's input; `None` for the whole stored image.
    pub crop: Option<CropBox>,
}

/// A rectangle within a stored image, in pixels. Each field has the vertical value first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CropBox {
    pub start: [f32; 2],
    pub length: [f32; 2],
}

/// How stored images become a network's input. Their plain view is the central `crop_size`, resized bilinearly.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    pub stored_size: usize,
    pub crop_size: usize,
    pub input_size: usize,
}

/// torchvision's limit for `RandomResizedCrop`.
const MAX_CROP_ASPECT_RATIO: f32 = 4.0 / 3.0;

impl CropBox {
    pub fn whole(size: usize) -> Self {
        Self { start: [0.0; 2], length: [size as f32; 2] }
    }

    /// The area is uniform from `min_area` to 1, and the aspect ratio log-uniform. Both are clipped to the image.
    fn sample(random: &mut Random, size: usize, min_area: f64) -> Self {
        let side = (min_area + (1.0 - min_area) * random.sample_unit()).sqrt() as f32;
        let stretch = MAX_CROP_ASPECT_RATIO.powf(random.sample_symmetric(0.5));
        let length = [side / stretch, side * stretch].map(|fraction| fraction.min(1.0) * size as f32);
        Self { start: length.map(|length| random.sample_unit() as f32 * (size as f32 - length)), length }
    }
}

impl Framing {
    /// Images are stored at the input size.
    pub fn whole(size: usize) -> Self {
        Self { stored_size: size, crop_size: size, input_size: size }
    }

    pub fn get_central_crop(self) -> Option<CropBox> {
        // Rounded as torchvision's `CenterCrop` does.
        let start = ((self.stored_size - self.crop_size) as f32 / 2.0).round_ties_even();
        (self.crop_size < self.stored_size).then_some(CropBox { start: [start; 2], length: [self.crop_size as f32; 2] })
    }

    /// The view without augmentation.
    pub fn get_plain_view(self, image: usize) -> AugmentParams {
        AugmentParams { crop: self.get_central_crop(), ..AugmentParams::identity(image) }
    }

    /// Converts a length in the input's pixels.
    fn to_stored_pixels(self, length: usize) -> usize {
        (length * self.crop_size).div_ceil(self.input_size).min(self.stored_size - 1)
    }
}

/// A square of pixels that is set to the mean colour.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cutout {
    pub top: usize,
    pub left: usize,
    pub size: usize,
}

impl AugmentParams {
    pub fn identity(image: usize) -> Self {
        Self {
            image,
            shift: [0, 0],
            zero_padding: false,
            mirror: false,
            brightness: 0.0,
            contrast: 1.0,
            cutout: Cutout::default(),
            crop: None,
        }
    }

    /// The factor and offset that apply normalisation and colour jitter to the bytes of `channel`.
    pub fn compute_affine(&self, normalisation: &Normalisation, channel: usize) -> (f32, f32) {
        let (factor, offset) = normalisation.compute_affine(channel);
        (factor * self.contrast, (offset + self.brightness) * self.contrast)
    }

    /// A function of the seed, the image and the number of its earlier visits alone.
    pub fn sample(config: &AugmentConfig, framing: Framing, seed: u64, visit_index: usize, image: usize) -> Self {
        let mut random = Random::new(RandomStream::Augment, &[seed, visit_index as u64, image as u64]);
        let [max_shift, cutout_size] = [config.shift, config.cutout].map(|length| framing.to_stored_pixels(length));
        let shift = [(); 2].map(|()| random.sample_index(2 * max_shift + 1) as i32 - max_shift as i32);
        let [top, left] = [(); 2].map(|()| random.sample_index(framing.stored_size - cutout_size + 1));
        let (brightness, contrast) =
            (random.sample_symmetric(config.brightness as f32), 1.0 + random.sample_symmetric(config.contrast as f32));
        let mirror = match config.mirror {
            Mirror::Alternate => {
                Random::new(RandomStream::Mirror, &[seed, image as u64]).sample_bool() != (visit_index % 2 == 1)
            }
            Mirror::Random => random.sample_bool(),
            Mirror::Off => false,
        };
        let zero_padding = config.padding == Padding::Zero;
        Self {
            image,
            shift,
            zero_padding,
            mirror,
            brightness,
            contrast,
            cutout: Cutout { top, left, size: cutout_size },
            crop: match config.crop_area {
                1.0 => framing.get_central_crop(),
                min_area => Some(CropBox::sample(&mut random, framing.stored_size, min_area)),
            },
        }
    }
}

/// The training images in the order of one epoch.
pub fn shuffle_epoch(images: &[usize], seed: u64, epoch: usize) -> Vec<usize> {
    let mut order = images.to_vec();
    Random::new(RandomStream::Order, &[seed, epoch as u64]).shuffle(&mut order);
    order
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use std::collections::BTreeSet;

    #[test]
    fn random_crops_lie_within_the_image_and_cover_the_areas_and_aspect_ratios() {
        let config = AugmentConfig { crop_area: 0.25, ..Config::default().augment };
        let sample = |image| AugmentParams::sample(&config, Framing::whole(100), 0, 0, image).crop.unwrap();
        let crops: Vec<_> = (0..1000).map(sample).collect();
        let find_range = |measure: fn(&CropBox) -> f32| {
            [f32::min, f32::max].map(|select| crops.iter().map(measure).reduce(select).unwrap())
        };
        for ([min, max], [expected_min, expected_max]) in [
            (find_range(|crop| crop.length[0] * crop.length[1] / 1e4), [0.25, 1.0]),
            (find_range(|crop| crop.length[0] / crop.length[1]), [0.75, 4.0 / 3.0]),
            (find_range(|crop| crop.start[1] / (100.0 - crop.length[1]).max(1e-3)), [0.0, 1.0]),
        ] {
            let margins = [min - expected_min, expected_max - max];
            assert!(margins.iter().all(|margin| (-1e-5..0.05).contains(margin)), "{min} to {max}");
        }
    }

    #[test]
    fn samples_cover_every_shift_and_cutout_and_alternate_the_mirror() {
        let config = AugmentConfig { shift: 2, cutout: 6, mirror: Mirror::Alternate, ..Config::default().augment };
        let sample_epoch = |epoch| {
            Vec::from_iter((0..500).map(|image| AugmentParams::sample(&config, Framing::whole(8), 0, epoch, image)))
        };
        let (first, second) = (sample_epoch(0), sample_epoch(1));
        let shifts = BTreeSet::from_iter(first.iter().map(|augmentation| augmentation.shift));
        assert_eq!(shifts, (-2..=2).flat_map(|y| (-2..=2).map(move |x| [y, x])).collect());
        let cutouts = BTreeSet::from_iter(
            first.iter().map(|augmentation| augmentation.cutout).map(|Cutout { top, left, size }| [top, left, size]),
        );
        assert_eq!(cutouts, (0..=2).flat_map(|y| (0..=2).map(move |x| [y, x, 6])).collect());
        assert!(first.iter().zip(&second).all(|(first, second)| first.mirror != second.mirror));
        // Four standard deviations around half of the images.
        assert!((205..=295).contains(&first.iter().filter(|augmentation| augmentation.mirror).count()));
    }
}
