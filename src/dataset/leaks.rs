//! Finds copies of an image in different splits, since a score on images that were trained on is too high.

use crate::monitor::{Monitor, format_count};
use rayon::prelude::*;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

/// Leaks that are named; the rest are only counted.
const MAX_NAMED_LEAKS: usize = 10;

/// Maps each image that must be excluded to its copy in a later split.
pub struct Leaks(BTreeMap<usize, usize>);

impl Leaks {
    /// Two images are copies if `get_key` gives them equal keys.
    pub fn find<K: Hash + Eq + Sync>(splits: &[&[usize]], get_key: impl Fn(usize) -> K + Sync) -> Self {
        let (mut later_images, mut leaks) = (HashMap::new(), BTreeMap::new());
        for pair in splits.windows(2).rev() {
            for &image in pair[1] {
                later_images.entry(get_key(image)).or_insert(image);
            }
            leaks
                .par_extend(pair[0].par_iter().filter_map(|&image| Some((image, *later_images.get(&get_key(image))?))));
        }
        Self(leaks)
    }

    pub fn contains(&self, image: usize) -> bool {
        self.0.contains_key(&image)
    }

    /// `relation` is a phrase such as "identical to".
    pub fn warn(&self, relation: &str, get_name: impl Fn(usize) -> String, monitor: &dyn Monitor) {
        for (&image, &copy) in self.0.iter().take(MAX_NAMED_LEAKS) {
            let [image, copy] = [image, copy].map(&get_name);
            monitor.log_warning(&format!("{image} is {relation} {copy} in another split, and is excluded."));
        }
        if self.0.len() > MAX_NAMED_LEAKS {
            let unnamed_count = format_count(self.0.len() - MAX_NAMED_LEAKS);
            monitor.log_warning(&format!("{unnamed_count} more images are excluded for the same reason."));
        }
    }
}
