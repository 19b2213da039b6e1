//! The HTML templates, which escape every value, and image embedding.

use crate::dataset::Dataset;
use crate::dataset::resize::interleave;
use crate::infer::format_confidence;
use crate::monitor::{format_count, format_percent};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use image::{ImageFormat, RgbImage};
use minijinja::{Environment, Value, context};

/// Pictures up to this size are PNG, because the page's upscaling would show JPEG artefacts.
const MAX_LOSSLESS_SIZE: u32 = 64;

pub fn load_templates() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.add_template("head.html", include_str!("templates/head.html"))?;
    environment.add_template("run.html", include_str!("templates/run.html"))?;
    environment.add_template("gallery.html", include_str!("templates/gallery.html"))?;
    environment.add_template("gallery_controls.html", include_str!("templates/gallery_controls.html"))?;
    environment.add_template("audit.html", include_str!("templates/audit.html"))?;
    environment.add_filter("percent", |fraction: Option<f64>| fraction.map_or("–".into(), format_percent));
    environment.add_filter("confidence", format_confidence);
    environment.add_filter("thousands", format_count);
    Ok(environment)
}

/// A `data:` URL, which needs no escaping.
pub fn encode_data_url(image: &RgbImage, format: ImageFormat) -> Result<Value> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.write_to(&mut bytes, format)?;
    Ok(Value::from_safe_string(format!(
        "data:{};base64,{}",
        format.to_mime_type(),
        BASE64_STANDARD.encode(bytes.into_inner())
    )))
}

fn is_small(image: &RgbImage) -> bool {
    image.width().max(image.height()) <= MAX_LOSSLESS_SIZE
}

pub fn encode_preview(image: &RgbImage) -> Result<Value> {
    encode_data_url(image, if is_small(image) { ImageFormat::Png } else { ImageFormat::Jpeg })
}

/// The last component of `path`. Pages are shared, so they must not reveal the directories above a data set.
pub fn get_file_name(path: &str) -> String {
    std::path::Path::new(path).file_name().map_or(path.into(), |name| name.to_string_lossy().into())
}

/// The picture, label and name of `image`. The picture is from its file if `reads_file`, and otherwise as stored.
pub fn describe_original(dataset: &Dataset, image: usize, reads_file: bool) -> Result<Value> {
    let picture = reads_file.then(|| dataset.load_preview(image)).flatten();
    let picture = picture.unwrap_or_else(|| interleave(dataset.images.get(image), dataset.images.size));
    let get_relative_name = |path: &std::path::Path| {
        // The source is a directory, an archive, or a file beside the images.
        let mut roots = std::path::Path::new(&dataset.name).ancestors().take(2);
        let relative = roots.find_map(|root| path.strip_prefix(root).ok()).unwrap_or(path);
        relative.to_string_lossy().into_owned()
    };
    Ok(context! {
        data_url => encode_preview(&picture)?,
        is_small => is_small(&picture),
        label => dataset.classes[dataset.labels[image]].as_str(),
        name => dataset.get_path(image).map_or_else(|| dataset.describe_image(image), get_relative_name),
    })
}
