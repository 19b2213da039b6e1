//! Generated images with spatial structure, and helpers that inspect a run's splits.

use crate::support::*;
use image::{GrayImage, Luma, Rgb, RgbImage, imageops};
use std::collections::BTreeSet;

/// A smooth random image of `size` pixels, as a stand-in for a photograph.
pub fn draw_photo(seed: u64, size: u32) -> RgbImage {
    let mut random = fastrand::Rng::with_seed(seed);
    let coarse = RgbImage::from_fn(6, 6, |_, _| Rgb([(); 3].map(|()| random.u8(..))));
    imageops::resize(&coarse, size, size, imageops::CatmullRom)
}

/// A black shape on white, at a random position and size. `is_inside` takes coordinates in radii.
pub fn draw_shape(seed: u64, is_inside: impl Fn(f32, f32) -> bool) -> GrayImage {
    let mut random = fastrand::Rng::with_seed(seed);
    let [centre_x, centre_y, radius_x, radius_y] =
        [24.0, 24.0, 10.0, 10.0].map(|minimum| minimum + 14.0 * random.f32());
    let get_value = |x, y| if is_inside((x - centre_x) / radius_x, (y - centre_y) / radius_y) { 0 } else { 255 };
    GrayImage::from_fn(64, 64, |x, y| Luma([get_value(x as f32, y as f32)]))
}

impl TestDirectory {
    /// The paths, from the class directory on, that `eval ARGUMENTS` scores.
    pub fn list_scored_files(&self, arguments: &str) -> BTreeSet<String> {
        self.run_successfully(&format!("eval --no-tta --predictions scored.csv {arguments}"));
        let text = self.read_text("scored.csv");
        assert!(text.lines().next().unwrap().ends_with(",path"));
        let shorten = |line: &str| {
            let components: Vec<_> = line.split([',', '/', '\\']).collect();
            components[components.len() - 2..].join("/")
        };
        text.lines().skip(1).map(shorten).collect()
    }

    /// The files of `run`'s training, validation and test splits.
    pub fn list_splits(&self, run: &str) -> [BTreeSet<String>; 3] {
        ["train", "val", "test"].map(|split| self.list_scored_files(&format!("--run {run} --split {split}")))
    }

    /// Trains for a few steps, whether or not the model learns. Returns the summary.
    #[track_caller]
    pub fn train_briefly(&self, arguments: &str) -> serde_json::Value {
        let output = self.run(&format!("train {TINY} --epochs 1 --json {arguments}"));
        assert!(!output.stdout.is_empty(), "{}", output.stderr);
        output.parse_json()
    }
}
