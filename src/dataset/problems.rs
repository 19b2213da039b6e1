//! Reports the images that could not be used: damaged files one by one, and other problems once for each kind.

use super::decode::DecodedImage;
use super::depth::ValueRange;
use crate::monitor::{Monitor, format_count};
use std::collections::BTreeMap;
use std::fmt;

pub const CONVERSION_HINT: &str = "Convert to PNG or JPEG, for example with `magick FILE image.png`";

/// The error for a valid file that has no decoder. It holds the kind of file, in the plural.
#[derive(Debug)]
pub struct UnsupportedImage(pub String);

impl fmt::Display for UnsupportedImage {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} are not supported. {CONVERSION_HINT}", self.0)
    }
}

impl std::error::Error for UnsupportedImage {}

struct Occurrences {
    first_name: String,
    image_count: usize,
}

impl fmt::Display for Occurrences {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.image_count {
            1 => write!(formatter, "{}", self.first_name),
            count => write!(formatter, "{} images, such as {}", format_count(count), self.first_name),
        }
    }
}

#[derive(Default)]
pub struct ProblemLog {
    /// By message.
    occurrences: BTreeMap<String, Occurrences>,
    first_lost_range: Option<ValueRange>,
}

impl ProblemLog {
    pub fn record_error(&mut self, name: &dyn fmt::Display, error: &anyhow::Error, monitor: &dyn Monitor) {
        match error.downcast_ref::<UnsupportedImage>() {
            Some(unsupported) => self.count(unsupported.to_string(), name),
            None => monitor.log_warning(&format!("{name}: {error:#}")),
        }
    }

    /// Records an image whose values do not suit the model's `value_range`.
    pub fn record_image(&mut self, name: &dyn fmt::Display, image: &DecodedImage, value_range: Option<ValueRange>) {
        let Some(used) = image.used_range.filter(|used| used.is_lost(value_range)) else { return };
        let range = self.first_lost_range.get_or_insert(used.values);
        let scale = value_range.map_or("the conventional range of their type".into(), |range| range.to_string());
        let message = format!(
            "values from {range} lose their contrast, because the model scales {scale} to 8 bits. Rescale them, or train on such images"
        );
        self.count(message, name);
    }

    fn count(&mut self, message: String, name: &dyn fmt::Display) {
        let create = || Occurrences { first_name: name.to_string(), image_count: 0 };
        self.occurrences.entry(message).or_insert_with(create).image_count += 1;
    }

    pub fn finish(self, monitor: &dyn Monitor) {
        for (message, occurrences) in self.occurrences {
            monitor.log_warning(&format!("{occurrences}: {message}."));
        }
    }
}
