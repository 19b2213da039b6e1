//! Detects two classes that are mirror images of each other, which horizontal flips make indistinguishable.

use super::Dataset;
use super::signature::dot;
use rayon::prelude::*;

const MAX_IMAGES_PER_CLASS: usize = 300;
/// Standard deviations by which both accuracies must differ from chance.
const MIN_Z_SCORE: f64 = 3.0;

impl Dataset {
    /// Whether a nearest-neighbour classifier over `images` separates the two `classes`, and systematically swaps
    /// them when the query is mirrored. Always false for a published data set, which has no signatures.
    pub fn are_mirror_images(&self, classes: [usize; 2], images: &[usize]) -> bool {
        if self.signatures.is_empty() {
            return false;
        }
        let originals = images.iter().copied().filter(|&image| self.get_representative(image) == image);
        let members = classes.map(|class| Vec::from_iter(originals.clone().filter(|&i| self.labels[i] == class)));
        // Equal counts make chance one half.
        let sample_count = members.iter().map(Vec::len).fold(MAX_IMAGES_PER_CLASS, usize::min);
        let samples: Vec<_> = (members.iter().flat_map(|members| &members[..sample_count]))
            .map(|&image| (image, self.signatures[image].compute_features(false)))
            .collect();
        let compute_z_score = |is_mirrored| {
            let is_correct = |&&(query, _): &&(usize, _)| {
                let query_features = self.signatures[query].compute_features(is_mirrored);
                let others = samples.iter().filter(|(image, _)| *image != query);
                let similarities = others.map(|(image, features)| (dot(&query_features, features), *image));
                let nearest = similarities.max_by(|a, b| a.0.total_cmp(&b.0));
                nearest.is_some_and(|(_, image)| self.labels[image] == self.labels[query])
            };
            let correct_count = samples.par_iter().filter(is_correct).count();
            (correct_count as f64 - sample_count as f64) / (sample_count as f64 / 2.0).sqrt()
        };
        compute_z_score(false) > MIN_Z_SCORE && compute_z_score(true) < -MIN_Z_SCORE
    }
}
