//! The labelled images that a reader has found, and their decoding into a [`Dataset`].

use super::classes::match_spellings;
use super::containers::Content;
use super::decode::{DecodeOptions, DecodedImage, ExtraOutput};
use super::depth::UsedRange;
use super::leaks::Leaks;
use super::readers::npy::ImageArray;
use super::signature::Signature;
use super::split::{Split, SplitVersion};
use super::walk::Candidate;
use super::{Dataset, HeldOutCounts, ImageId, Images, LoadOptions, ProblemLog};
use crate::monitor::{Monitor, ProgressUnit, format_count};
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

const SPLITS: [Split; 3] = [Split::Train, Split::Val, Split::Test];
/// Encoded images that were unpacked into memory are kept, for previews, up to this size in all.
const MAX_RETAINED_BYTES: usize = 256 << 20;

pub struct Catalog {
    pub samples: Vec<Sample>,
    pub class_order: ClassOrder,
    /// Each class directory's split, class and path.
    pub class_directories: Vec<(Split, Arc<str>, PathBuf)>,
    /// Whether the reader has used [`LoadOptions::labels`].
    pub has_applied_labels: bool,
}

pub struct Sample {
    pub split: Split,
    pub label: Option<Arc<str>>,
    pub image: ImageData,
}

pub enum ImageData {
    File(Candidate),
    Record(Arc<ImageArray>, usize),
    /// With its index among a program's images.
    Pixels(Arc<image::RgbImage>, usize),
}

pub enum ClassOrder {
    Alphabetical,
    /// Ascending if all labels are integers, which then have no names; otherwise alphabetical.
    Numeric,
    Given(Vec<String>),
}

impl std::fmt::Display for ImageData {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::File(file) => write!(formatter, "{}", file.path.display()),
            Self::Record(images, index) => write!(formatter, "row {index} of {}", images.array.path.display()),
            Self::Pixels(_, index) => write!(formatter, "image {index}"),
        }
    }
}

impl Catalog {
    pub fn new(class_order: ClassOrder) -> Self {
        Self { samples: Vec::new(), class_order, class_directories: Vec::new(), has_applied_labels: false }
    }

    /// Replaces each integer label by the name at that index.
    pub fn name_classes(&mut self, names: Vec<String>) -> Result<()> {
        let classes: Vec<Arc<str>> = names.iter().map(|name| name.as_str().into()).collect();
        let distinct_classes: HashSet<_> = classes.iter().collect();
        ensure!(distinct_classes.len() == classes.len(), "its list of class names repeats a name");
        for label in self.samples.iter_mut().filter_map(|sample| sample.label.as_mut()) {
            let class = label.parse().map_or(distinct_classes.get(label).copied(), |index: usize| classes.get(index));
            *label =
                class.with_context(|| format!("the label {label} is not among its {} classes", names.len()))?.clone();
        }
        self.class_order = ClassOrder::Given(names);
        Ok(())
    }

    /// Drops the images without a label, and the splits that share no class with the training split.
    fn drop_unusable_samples(&mut self, name: &str, monitor: &dyn Monitor) {
        let list_classes = |samples: &[Sample], split| {
            let labels =
                samples.iter().filter(|sample| sample.split == split).filter_map(|sample| sample.label.as_ref());
            BTreeSet::from_iter(HashSet::<_>::from_iter(labels).into_iter().cloned())
        };
        let classes = SPLITS.map(|split| list_classes(&self.samples, split));
        let spellings = match self.class_order {
            ClassOrder::Given(_) => classes.each_ref().map(|_| HashMap::new()),
            _ => match_spellings(&classes),
        };
        let get_spelling =
            |split: Split, class: &Arc<str>| spellings[split as usize].get(class).unwrap_or(class).clone();
        for (split, class, _) in &mut self.class_directories {
            *class = get_spelling(*split, class);
        }
        self.samples
            .iter_mut()
            .for_each(|sample| sample.label = sample.label.as_ref().map(|label| get_spelling(sample.split, label)));

        let training_classes = list_classes(&self.samples, Split::Train);
        for split in SPLITS {
            let (split_name, classes) = (split.full_name(), list_classes(&self.samples, split));
            let unlabelled_count =
                self.samples.iter().filter(|sample| sample.split == split && sample.label.is_none()).count();
            if classes.is_empty() && unlabelled_count > 0 {
                monitor.log_warning(&format!("the {split_name} split of {name} has no labels, so it is skipped."));
            } else if let Some(class) =
                classes.first().filter(|_| !training_classes.is_empty() && classes.is_disjoint(&training_classes))
            {
                monitor.log_warning(&format!(
                    "the {split_name} split of {name} shares no class with the training split, so it is skipped. Its first class is {class}."
                ));
                self.samples.retain(|sample| sample.split != split);
                self.class_directories.retain(|(other, ..)| *other != split);
            } else if unlabelled_count > 0 {
                let image_count = format_count(unlabelled_count);
                monitor.log_warning(&format!(
                    "{image_count} {split_name} images of {name} have no label, and are excluded."
                ));
            }
        }
        self.samples.retain(|sample| sample.label.is_some());
    }

    pub fn load(mut self, name: String, options: &LoadOptions, monitor: &dyn Monitor) -> Result<Dataset> {
        let is_format_1 = options.version == SplitVersion::V1 && matches!(self.class_order, ClassOrder::Alphabetical);
        if !is_format_1 {
            self.drop_unusable_samples(&name, monitor);
        }
        let Self { mut samples, class_order, class_directories, .. } = self;
        samples.sort_by_key(|sample| sample.split);
        let mut decoded = Decoded::new(&samples, options, monitor)?;
        let unreadable_count = decoded.report_problems(&samples, options, monitor);
        let mut kept: Vec<_> =
            (0..samples.len()).filter(|&index| matches!(decoded.results[index], Some(Ok(_)))).collect();
        if is_format_1 {
            // Later formats leave these to the splitter, so that an image's index does not depend on other splits.
            let splits =
                SPLITS.map(|split| Vec::from_iter(kept.iter().copied().filter(|&index| samples[index].split == split)));
            let leaks = Leaks::find(&splits.each_ref().map(Vec::as_slice), |index| decoded.images.get(index));
            leaks.warn("identical to", |index| samples[index].image.to_string(), monitor);
            kept.retain(|&index| !leaks.contains(index));
        }
        ensure!(!kept.is_empty(), "found no labelled images in {name} that can be read");
        let (ids, signatures) = decoded.retain(&kept);
        let mut is_kept = vec![false; samples.len()];
        kept.iter().for_each(|&index| is_kept[index] = true);
        let mut is_kept = is_kept.into_iter();
        samples.retain(|_| is_kept.next() == Some(true));

        let populated: HashSet<_> =
            samples.iter().filter_map(|sample| Some((sample.split, sample.label.as_deref()?))).collect();
        for (.., path) in class_directories.iter().filter(|(split, class, _)| !populated.contains(&(*split, class))) {
            monitor.log_warning(&format!("the class directory {} has no usable images.", path.display()));
        }
        let (classes, has_class_names) =
            class_order.list_classes(populated.into_iter().map(|(_, class)| class).collect());
        let label_indices: HashMap<_, _> = classes.iter().map(String::as_str).zip(0..).collect();
        let labels = samples.iter().filter_map(|sample| Some(label_indices[sample.label.as_deref()?])).collect();
        let [_, validation, test] = SPLITS.map(|split| samples.iter().filter(|sample| sample.split == split).count());
        let mut dataset = Dataset::new(name, classes, decoded.images, labels, HeldOutCounts { validation, test }, ids);
        monitor.log_status(&format!("Images in each class: {}.", dataset.describe_class_sizes()));
        dataset.group_copies(signatures);
        Ok(Dataset {
            unreadable_count,
            has_class_names,
            value_range: decoded.fitted_range,
            files: collect_files(samples),
            ..dataset
        })
    }
}

impl ClassOrder {
    /// The classes in order, and whether they have names.
    fn list_classes(self, used_classes: BTreeSet<&str>) -> (Vec<String>, bool) {
        let mut classes: Vec<_> = used_classes.into_iter().map(String::from).collect();
        match self {
            Self::Given(names) => (names, true),
            Self::Numeric if classes.iter().all(|class| class.parse::<i64>().is_ok()) => {
                classes.sort_by_key(|class| class.parse::<i64>().ok());
                (classes, false)
            }
            _ => (classes, true),
        }
    }
}

fn collect_files(samples: Vec<Sample>) -> Vec<Candidate> {
    let get_file = |sample: Sample| if let ImageData::File(file) = sample.image { Some(file) } else { None };
    let mut files: Vec<_> = samples.into_iter().filter_map(get_file).collect();
    let count_bytes = |file: &Candidate| if let Content::Memory(bytes) = &file.content { bytes.len() } else { 0 };
    if files.iter().map(count_bytes).sum::<usize>() > MAX_RETAINED_BYTES {
        let released = Content::Unavailable("it is no longer in memory".into());
        files.iter_mut().for_each(|file| file.content = released.clone());
    }
    files.shrink_to_fit();
    files
}

/// An image and a result for each sample. The result is `None` for a file that is not an image.
struct Decoded {
    images: Images,
    results: Vec<Option<Result<DecodedImage>>>,
    fitted_range: Option<super::depth::ValueRange>,
}

impl Decoded {
    fn new(samples: &[Sample], options: &LoadOptions, monitor: &dyn Monitor) -> Result<Self> {
        let preprocessing = options.fit_preprocessing(samples.len(), None, monitor);
        let size = preprocessing.stored_size;
        let images = Images { size, pixels: vec![0; Images::check_memory(size, samples.len())?] };
        let mut decoded = Self { images, results: samples.iter().map(|_| None).collect(), fitted_range: None };
        let mut decode_options =
            DecodeOptions { version: options.version, ..DecodeOptions::new(preprocessing, ExtraOutput::Identity) };
        decoded.decode(samples, decode_options, |_| true, monitor);
        if options.fits_value_range {
            let training_results =
                samples.iter().zip(&decoded.results).filter(|(sample, _)| sample.split == Split::Train);
            let ranges: Vec<_> =
                training_results.filter_map(|(_, result)| result.as_ref()?.as_ref().ok()?.used_range).collect();
            decoded.fitted_range = UsedRange::fit(&ranges);
        }
        if let Some(range) = decoded.fitted_range {
            monitor
                .log_note(&format!("the images' values run from {range}, so the model scales that range to 8 bits."));
            decode_options.preprocessing.value_range = Some(range);
            decoded.decode(samples, decode_options, |image| image.used_range.is_some(), monitor);
        }
        Ok(decoded)
    }

    /// Decodes the samples that have no result yet, and those whose image `is_stale`.
    fn decode(
        &mut self,
        samples: &[Sample],
        options: DecodeOptions,
        is_stale: fn(&DecodedImage) -> bool,
        monitor: &dyn Monitor,
    ) {
        monitor.begin_task("reading images", ProgressUnit::Images, 0, samples.len() as u64);
        let image_len = self.images.image_len();
        let outputs = self.images.pixels.par_chunks_mut(image_len).zip(&mut self.results);
        outputs.zip(samples).with_max_len(64).for_each(|((pixels, result), sample)| {
            if result.as_ref().is_none_or(|result| result.as_ref().is_ok_and(is_stale)) {
                *result = match &sample.image {
                    ImageData::File(file) => file.decode(options),
                    ImageData::Record(array, index) => Some(Ok(array.decode(*index, options))),
                    ImageData::Pixels(image, _) => Some(Ok(super::memory::prepare_pixels(image, options))),
                };
                if let Some(Ok(image)) = result {
                    pixels.copy_from_slice(&std::mem::take(&mut image.planes));
                }
            }
            monitor.advance_task(1);
        });
        monitor.end_task();
    }

    /// Returns the count of unreadable files.
    fn report_problems(&self, samples: &[Sample], options: &LoadOptions, monitor: &dyn Monitor) -> usize {
        let (mut problems, value_range) =
            (ProblemLog::default(), self.fitted_range.or(options.preprocessing.value_range));
        for (Sample { image: name, .. }, result) in samples.iter().zip(&self.results) {
            match result {
                // A set's own range was fitted to it, so its dark images are simply dark.
                Some(Ok(image)) if !options.fits_value_range => problems.record_image(name, image, value_range),
                Some(Err(error)) => problems.record_error(name, error, monitor),
                _ => {}
            }
        }
        problems.finish(monitor);
        self.results.iter().filter(|result| matches!(result, Some(Err(_)))).count()
    }

    /// Keeps the images at the ascending indices `kept`, and returns their identities.
    fn retain(&mut self, kept: &[usize]) -> (Vec<ImageId>, Vec<Signature>) {
        let len = self.images.image_len();
        for (position, &index) in kept.iter().enumerate().filter(|(position, index)| position != *index) {
            self.images.pixels.copy_within(index * len..(index + 1) * len, position * len);
        }
        self.images.pixels.truncate(kept.len() * len);
        let results = std::mem::take(&mut self.results);
        kept.iter().filter_map(|&index| results[index].as_ref()?.as_ref().ok()?.identity).unzip()
    }
}
