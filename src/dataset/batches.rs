//! Decodes binary batches: records of label bytes, then 32x32 red, green and blue planes.

use super::archive::Members;
use super::resize::interleave;
use super::{Dataset, HeldOutCounts, Images, LoadOptions};
use crate::monitor::Monitor;
use anyhow::{Result, ensure};

const IMAGE_SIZE: usize = 32;
pub const PIXEL_BYTES: usize = 3 * IMAGE_SIZE * IMAGE_SIZE;

/// Decodes `members`, and resizes the images as `options` say.
pub fn load(
    members: Members,
    name: String,
    is_published: bool,
    options: &LoadOptions,
    monitor: &dyn Monitor,
) -> Result<Dataset> {
    let mut dataset = decode(members, name)?;
    let preprocessing = options.fit_preprocessing(dataset.labels.len(), Some(IMAGE_SIZE), monitor);
    let (image_count, size) = (dataset.labels.len(), preprocessing.stored_size);
    if !is_published {
        dataset.group_copies(dataset.compute_signatures());
    }
    if size != IMAGE_SIZE {
        dataset.source_ids = dataset.collect_source_ids();
        dataset.images = Images::from_fn(size, image_count, |index| {
            preprocessing.resize_to_planes(&interleave(dataset.images.get(index), IMAGE_SIZE))
        })?;
    }
    Ok(dataset)
}

fn decode(Members { spec, mut files }: Members, name: String) -> Result<Dataset> {
    let record_bytes = spec.label_bytes + PIXEL_BYTES;
    let class_names =
        files.remove(spec.class_names).map(|bytes| parse_class_names(&bytes, spec.class_names)).transpose()?;
    let test_count = files.get(spec.test).map_or(0, |bytes| bytes.len() / record_bytes);
    let (mut labels, mut planes) = (Vec::new(), Vec::new());
    for member in spec.members() {
        let Some(bytes) = files.get(member) else { continue };
        ensure!(
            !bytes.is_empty() && bytes.len() % record_bytes == 0,
            "{member} in {name} has {} bytes, which is not a whole number of {record_bytes}-byte records; it is truncated or in another layout",
            bytes.len()
        );
        for (index, record) in bytes.chunks(record_bytes).enumerate() {
            let label = usize::from(record[spec.label_bytes - 1]);
            let class_count = class_names.as_ref().map_or(usize::MAX, Vec::len);
            ensure!(
                label < class_count,
                "record {index} of {member} in {name} has label {label}, but {} names only {class_count} classes",
                spec.class_names
            );
            labels.push(label);
            planes.push(&record[spec.label_bytes..]);
        }
    }
    ensure!(!labels.is_empty(), "{name} has no batches; expected {} and {}", spec.train[0], spec.test);
    let has_class_names = class_names.is_some();
    let classes = class_names
        .unwrap_or_else(|| (0..=labels.iter().copied().max().unwrap_or(0)).map(|label| label.to_string()).collect());
    let held_out = HeldOutCounts { validation: 0, test: test_count };
    let images = Images::from_fn(IMAGE_SIZE, planes.len(), |index| planes[index])?;
    Ok(Dataset { has_class_names, ..Dataset::new(name, classes, images, labels, held_out, Vec::new()) })
}

fn parse_class_names(bytes: &[u8], file: &str) -> Result<Vec<String>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!malformed && !text.contains('\0'), "{file} is not UTF-8 text; save it as UTF-8");
    let names: Vec<_> = text.trim_end().lines().map(|line| line.trim().to_owned()).collect();
    for (index, name) in names.iter().enumerate() {
        ensure!(
            !name.is_empty() && !names[..index].contains(name),
            "line {} of {file} is empty or repeats a class; it needs one name a line, in the order of the labels",
            index + 1
        );
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dataset::spec::DATASET_SPECS;
    use crate::random::{Random, RandomStream};

    #[test]
    fn random_batches_decode_exactly_or_are_refused() {
        let mut random = Random::new(RandomStream::Probe, &[2]);
        for _ in 0..200 {
            let spec = DATASET_SPECS[random.sample_index(2)];
            let record_bytes = spec.label_bytes + PIXEL_BYTES;
            let len = random.sample_index(4) * record_bytes
                + if random.sample_bool() { 0 } else { random.sample_index(record_bytes) };
            let bytes: Vec<_> = (0..len).map(|_| random.sample_index(4) as u8).collect();
            let labels: Vec<_> =
                bytes.chunks_exact(record_bytes).map(|record| usize::from(record[spec.label_bytes - 1])).collect();
            let files = [
                (spec.train[0], bytes.clone().into()),
                (spec.class_names, b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n"[..].into()),
            ]
            .into();
            let decoded = decode(Members { spec, files }, "test".into());
            assert_eq!(decoded.is_ok(), len > 0 && len.is_multiple_of(record_bytes) && !labels.contains(&3));
            if let Ok(dataset) = decoded {
                assert_eq!(dataset.images.get(labels.len() - 1), &bytes[len - PIXEL_BYTES..]);
                assert_eq!((dataset.labels, dataset.classes), (labels, ["a", "b", "c"].map(String::from).into()));
            }
        }
    }
}
