//! Groups resized and re-encoded copies of an image, in O(n log n) time.
//!
//! Candidates are neighbours in several SimHash orders (Charikar, 2002); [`Signature`] verifies each pair.

use super::ImageId;
use super::signature::{FEATURE_COUNT, Signature, dot};
use crate::random::{Random, RandomStream};
use rayon::prelude::*;
use std::cmp::Reverse;
use std::collections::HashMap;

const HASH_TABLE_COUNT: usize = 12;
/// The leading bits of a hash that order the images.
const BUCKET_BIT_COUNT: u32 = 32;
/// Successors in a hash order that each image is compared with.
const WINDOW_LENGTH: usize = 8;
/// Copies correlate more than this, so other pairs skip the full comparison.
const MIN_CORRELATION: f32 = 0.9;
/// At `MIN_CORRELATION` two hashes differ in 9 of their 64 bits, with a standard deviation of 3.
const MAX_HAMMING_DISTANCE: u32 = 15;
/// A larger component is a family of similar images, such as photographs of one scene, not copies of one.
const MAX_COPY_COUNT: usize = 32;
/// In such a family, only pairs with at most this fraction of its median error are copies.
const FAMILY_ERROR_RATIO: f32 = 0.4;

struct Match {
    images: [usize; 2],
    error: f32,
}

/// For each image, the index of its group's representative: the member that is likeliest to be the original.
pub fn find_representatives(signatures: &[Signature], ids: &[ImageId]) -> Vec<usize> {
    let mut matches = find_matches(signatures, ids);
    let families = find_components(signatures.len(), &matches);
    let mut family_sizes = vec![0; families.len()];
    families.iter().for_each(|&family| family_sizes[family] += 1);
    let mut family_errors: HashMap<usize, Vec<f32>> = HashMap::new();
    for pair in matches.iter().filter(|pair| family_sizes[families[pair.images[0]]] > MAX_COPY_COUNT) {
        family_errors.entry(families[pair.images[0]]).or_default().push(pair.error);
    }
    family_errors.values_mut().for_each(|errors| errors.sort_unstable_by(f32::total_cmp));
    matches.retain(|pair| {
        let errors = family_errors.get(&families[pair.images[0]]);
        errors.is_none_or(|errors| pair.error <= FAMILY_ERROR_RATIO * errors[errors.len() / 2])
    });

    let mut first_with_id = std::collections::BTreeMap::new();
    for (image, id) in ids.iter().enumerate() {
        matches.push(Match { images: [image, *first_with_id.entry(id).or_insert(image)], error: 0.0 });
    }
    let groups = find_components(signatures.len(), &matches);
    let rank = |image: usize| (signatures[image].source_size(), Reverse(ids[image]));
    let mut representatives = Vec::from_iter(0..groups.len());
    for (image, &group) in groups.iter().enumerate() {
        if rank(image) > rank(representatives[group]) {
            representatives[group] = image;
        }
    }
    groups.into_iter().map(|group| representatives[group]).collect()
}

/// An image's SimHash in one table.
#[derive(Clone, Copy)]
struct Hash {
    bits: u64,
    /// Within a bucket, a projection keeps similar images adjacent.
    projection: i32,
}

/// The hyperplanes of a table are the rows of a Hadamard matrix with random `signs`, so one fast transform replaces a
/// dot product for each bit. The tables are the lanes of each operation.
fn compute_hashes(
    features: &[f32; FEATURE_COUNT],
    signs: &[[f32; HASH_TABLE_COUNT]; FEATURE_COUNT],
) -> [Hash; HASH_TABLE_COUNT] {
    let mut rows: [_; FEATURE_COUNT] = std::array::from_fn(|index| signs[index].map(|sign| sign * features[index]));
    for stride in (0..FEATURE_COUNT.ilog2()).map(|level| 1 << level) {
        for block in rows.chunks_exact_mut(2 * stride) {
            let (first_half, second_half) = block.split_at_mut(stride);
            for (a, b) in first_half.iter_mut().zip(second_half) {
                (*a, *b) =
                    (std::array::from_fn(|lane| a[lane] + b[lane]), std::array::from_fn(|lane| a[lane] - b[lane]));
            }
        }
    }
    let collect_signs = |rows: &[[f32; HASH_TABLE_COUNT]]| {
        rows.iter().fold([0; HASH_TABLE_COUNT], |bits, row| {
            std::array::from_fn(|lane| bits[lane] << 1 | row[lane].to_bits() >> 31)
        })
    };
    let [high, low]: [[u32; HASH_TABLE_COUNT]; 2] =
        [&rows[..FEATURE_COUNT / 2], &rows[FEATURE_COUNT / 2..]].map(collect_signs);
    std::array::from_fn(|lane| Hash {
        bits: u64::from(high[lane]) << 32 | u64::from(low[lane]),
        projection: (rows[0][lane] * 1e4) as i32,
    })
}

/// Verified pairs, among one image for each distinct ID.
fn find_matches(signatures: &[Signature], ids: &[ImageId]) -> Vec<Match> {
    let features: Vec<_> = signatures.par_iter().map(|signature| signature.compute_features(false)).collect();
    let mut random = Random::new(RandomStream::Split, &[0, 0, 0]);
    let signs =
        [(); FEATURE_COUNT].map(|()| [(); HASH_TABLE_COUNT].map(|()| if random.sample_bool() { 1.0 } else { -1.0 }));
    let hashes: Vec<_> = features.par_iter().map(|features| compute_hashes(features, &signs)).collect();
    let mut distinct_images = Vec::from_iter(0..ids.len());
    distinct_images.par_sort_unstable_by_key(|&image| (ids[image], image));
    distinct_images.dedup_by_key(|image| ids[*image]);
    let search_table = |table_index: usize| {
        let create_entry = |(rank, &image): (usize, &usize)| {
            let Hash { bits, projection } = hashes[image][table_index];
            let bucket = bits >> (u64::BITS - BUCKET_BIT_COUNT);
            (bucket << 32 | u64::from(projection.abs_diff(i32::MIN)), rank, bits)
        };
        let mut order: Vec<_> = distinct_images.iter().enumerate().map(create_entry).collect();
        order.sort_unstable();
        let mut matches = Vec::new();
        for (position, &(_, rank, bits)) in order.iter().enumerate() {
            let window = order[position + 1..].iter().take(WINDOW_LENGTH);
            for &(_, other_rank, _) in window.filter(|other| (bits ^ other.2).count_ones() <= MAX_HAMMING_DISTANCE) {
                let [image, other] = [rank, other_rank].map(|rank| distinct_images[rank]);
                let [a, b] = if ids[image] < ids[other] { [image, other] } else { [other, image] };
                if dot(&features[a], &features[b]) >= MIN_CORRELATION * FEATURE_COUNT as f32
                    && let Some(error) = signatures[a].measure_copy_error(&signatures[b])
                {
                    matches.push(Match { images: [a, b], error });
                }
            }
        }
        matches
    };
    let mut matches: Vec<_> = (0..HASH_TABLE_COUNT).into_par_iter().flat_map_iter(search_table).collect();
    matches.sort_unstable_by_key(|pair| pair.images);
    matches.dedup_by_key(|pair| pair.images);
    matches
}

/// Union-find: the root of each image's connected component.
fn find_components(image_count: usize, matches: &[Match]) -> Vec<usize> {
    fn find_root(parents: &mut [usize], mut image: usize) -> usize {
        while parents[image] != image {
            parents[image] = parents[parents[image]];
            image = parents[image];
        }
        image
    }
    let mut parents = Vec::from_iter(0..image_count);
    for pair in matches {
        let [a, b] = pair.images.map(|image| find_root(&mut parents, image));
        parents[a.max(b)] = a.min(b);
    }
    (0..image_count).map(|image| find_root(&mut parents, image)).collect()
}
