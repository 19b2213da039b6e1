//! A small synthetic data set: one coloured shape on a noisy background.

use super::{Dataset, HeldOutCounts, Images};
use crate::random::{Random, RandomStream};
use anyhow::Result;

/// Whether a point lies in the shape, which spans -1 to 1.
type ShapePredicate = fn(f32, f32) -> bool;

const SHAPES: [(&str, ShapePredicate); 5] = [
    ("circle", |x, y| x.hypot(y) < 1.0),
    ("cross", |x, y| x.abs().max(y.abs()) < 1.0 && x.abs().min(y.abs()) < 0.3),
    ("ring", |x, y| (0.6..1.0).contains(&x.hypot(y))),
    ("square", |x, y| x.abs().max(y.abs()) < 0.85),
    ("triangle", |x, y| y < 0.9 && 2.0 * x.abs() < y + 1.0),
];
pub const SYNTHETIC_NAME: &str = "Synthetic shapes";
const TRAIN_COUNT: usize = 2000;
const TEST_COUNT: usize = 500;

pub fn generate(size: usize) -> Result<Dataset> {
    let labels: Vec<_> = (0..TRAIN_COUNT + TEST_COUNT).map(|index| index % SHAPES.len()).collect();
    let images = Images::from_fn(size, labels.len(), |index| render_shape(index, SHAPES[labels[index]].1, size))?;
    let classes = SHAPES.map(|(name, _)| name.into()).into();
    Ok(Dataset::new(
        SYNTHETIC_NAME.into(),
        classes,
        images,
        labels,
        HeldOutCounts { validation: 0, test: TEST_COUNT },
        Vec::new(),
    ))
}

fn render_shape(index: usize, contains: ShapePredicate, size: usize) -> Vec<u8> {
    let mut random = Random::new(RandomStream::Shapes, &[index as u64]);
    let (centre_x, centre_y, radius) =
        (random.sample_symmetric(0.3), random.sample_symmetric(0.3), 0.55 + random.sample_symmetric(0.12));
    let normalise = |pixel: usize, centre: f32| ((pixel as f32 + 0.5) / size as f32 * 2.0 - 1.0 - centre) / radius;
    let inside: Vec<_> = (0..size * size)
        .map(|pixel| contains(normalise(pixel % size, centre_x), normalise(pixel / size, centre_y)))
        .collect();
    let contrast = if random.sample_bool() { 60.0 } else { -60.0 };
    let mut pixels = Vec::with_capacity(3 * inside.len());
    for _ in 0..3 {
        let (shape, background) =
            (128.0 + contrast + random.sample_symmetric(50.0), 128.0 - contrast + random.sample_symmetric(50.0));
        pixels.extend(
            inside
                .iter()
                .map(|&inside| (if inside { shape } else { background } + random.sample_symmetric(15.0)) as u8),
        );
    }
    pixels
}
