//! `predict --html`: a card for each image, streamed with the predictions.

use super::page::{encode_data_url, encode_preview, load_templates};
use crate::dataset::decode::DecodedImage;
use crate::dataset::resize::interleave;
use crate::files::OutputFile;
use crate::infer::Prediction;
use crate::run::ModelCard;
use anyhow::Result;
use image::ImageFormat;
use minijinja::value::Serde;
use minijinja::{Environment, Value, context};
use std::io::Write;

pub struct Gallery {
    file: OutputFile,
    templates: Environment<'static>,
    size: usize,
    /// Each class, with its count of images so far.
    class_counts: Vec<(String, usize)>,
}

impl Gallery {
    pub fn create(file: OutputFile, card: &ModelCard) -> Result<Self> {
        let class_counts = card.classes.iter().map(|class| (class.clone(), 0)).collect();
        let mut gallery =
            Self { class_counts, file, templates: load_templates()?, size: card.preprocessing.stored_size };
        gallery.write(context!(part => "start", size => card.size, classes => Serde(&card.classes), calibrated => card.calibration.is_some()))?;
        Ok(gallery)
    }

    pub fn add_image(&mut self, path: &str, decoded: &DecodedImage, top: &[Prediction]) -> Result<()> {
        let preview = decoded.preview.as_ref().map(encode_preview).transpose()?;
        let class = self.class_counts.iter().position(|(class, _)| class == top[0].label);
        class.into_iter().for_each(|class| self.class_counts[class].1 += 1);
        let input = encode_data_url(&interleave(&decoded.planes, self.size), ImageFormat::Png)?;
        self.write(
            context!(part => "card", class, path, preview, input, top => Serde(top), unsure => top[0].is_unsure()),
        )
    }

    pub fn finish(mut self) -> Result<()> {
        let image_count: usize = self.class_counts.iter().map(|(_, count)| count).sum();
        self.write(context!(part => "end", image_count, class_counts => Serde(&self.class_counts)))?;
        self.file.commit()
    }

    fn write(&mut self, context: Value) -> Result<()> {
        Ok(self.file.write_all(self.templates.get_template("gallery.html")?.render(context)?.as_bytes())?)
    }
}
