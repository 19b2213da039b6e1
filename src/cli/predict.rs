//! `cifar predict`.

use super::Outcome;
use super::console::Console;
use super::copies::ClassCopier;
use super::embeddings::EmbeddingWriter;
use super::options::{ComputeOptions, Format, ModelOption};
use super::output::Outputs;
use super::predictions::PredictionWriter;
use crate::dataset::decode::{DecodeOptions, DecodedImage, ExtraOutput};
use crate::dataset::walk::{Candidate, Thumbnails, find_candidates};
use crate::dataset::{Images, ProblemLog};
use crate::device::create_classifier;
use crate::files::OutputFile;
use crate::infer::{Classifier, Prediction};
use crate::monitor::{Monitor, ProgressUnit, format_count};
use crate::report::Gallery;
use crate::run::RunDirectory;
use anyhow::{Result, bail};
use rayon::prelude::*;
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;

/// Files per chunk, which bounds memory. Each chunk is decoded while the previous one is classified.
const CPU_CHUNK_LEN: usize = 768;
const GPU_CHUNK_LEN: usize = 4096;
/// Maximum number of files listed in advance, for device selection and the progress bar.
const MAX_PRELISTED_FILES: usize = 100_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// Image files, or directories to search for them
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    model: ModelOption,
    /// How many classes to list for each image
    #[arg(long, value_name = "K", default_value = "3")]
    top: NonZeroUsize,
    /// How to print the predictions [default: by the extension of --output, or table]
    #[arg(long)]
    format: Option<Format>,
    /// Write the predictions to a file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Use a single view, which is six times faster and slightly less accurate
    #[arg(long)]
    no_tta: bool,
    /// Also write a gallery of the images and predictions
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also copy each image into DIR/CLASS; no file is replaced
    #[arg(long, value_name = "DIR")]
    copy_to: Option<PathBuf>,
    /// Also write each image's pooled features as a NumPy array, in the order of the predictions
    #[arg(long, value_name = "FILE.npy")]
    embeddings: Option<PathBuf>,
    #[command(flatten)]
    compute: ComputeOptions,
}

impl Arguments {
    pub fn run(self, console: &Console) -> Result<Outcome> {
        let backend = self.compute.start()?;
        if !self.paths.iter().any(|path| path.exists()) {
            bail!("there is no file or directory {}", self.paths[0].display());
        }
        let (model, model_path) = self.model.open(console)?;
        let mut outputs = Outputs::new(self.paths.iter().chain(&RunDirectory::for_model(&model_path).list_inputs()));
        let mut output = self.output.as_deref().map(|path| outputs.open(path)).transpose()?;
        let mut gallery =
            self.html.as_deref().map(|path| Gallery::create(outputs.open(path)?, &model.card)).transpose()?;
        let embeddings_file = self.embeddings.as_deref().map(|path| outputs.open(path)).transpose()?;

        let copier = self.copy_to.as_deref().map(|root| ClassCopier::create(root, &model.card.classes)).transpose()?;
        let mut files = self.paths.iter().flat_map(|path| {
            let copies = copier.as_ref().map(|copier| copier.list_nested_directories(path)).unwrap_or_default();
            find_candidates(path, Thumbnails::Skip)
                .filter(move |file| !copies.iter().any(|copy| file.path.starts_with(copy)))
        });
        let prelisted: Vec<_> = files.by_ref().take(MAX_PRELISTED_FILES).collect();
        let classifier = create_classifier(model, backend, prelisted.len(), !self.no_tta, console)?;
        let total = if prelisted.len() < MAX_PRELISTED_FILES { prelisted.len() as u64 } else { 0 };
        console.begin_task("classifying", ProgressUnit::Images, 0, total);
        let mut files = prelisted.into_iter().chain(files);

        let lists_unreadable = self.select_format() != Format::Table;
        let mut embeddings =
            embeddings_file.map(|file| EmbeddingWriter::new(file, &classifier, lists_unreadable)).transpose()?;
        let mut writer = PredictionWriter::new(self.select_format(), &classifier.card, self.top.get());
        let mut print = |text: Vec<u8>| match &mut output {
            Some(file) => file.write_all(&text),
            None => console.suspend(|| stdout().write_all(&text)),
        };
        let (mut classified_count, mut unreadable_count) = (0, 0);
        let extra = if gallery.is_some() { ExtraOutput::Preview } else { ExtraOutput::None };
        let (options, mut problems) = (DecodeOptions::new(classifier.card.preprocessing, extra), ProblemLog::default());
        let chunk_len = if classifier.engine.as_cpu().is_some() { CPU_CHUNK_LEN } else { GPU_CHUNK_LEN };
        let mut decoded = Vec::new();
        while let next_files = Vec::from_iter(files.by_ref().take(chunk_len))
            && !(next_files.is_empty() && decoded.is_empty())
        {
            let (mut text, chunk) = (Vec::new(), std::mem::take(&mut decoded));
            let images = collect_images(&chunk, options.preprocessing.stored_size);
            if let Some(embeddings) = &mut embeddings {
                embeddings.add_files(&images, &Vec::from_iter(chunk.iter().map(|(_, image)| image.is_ok())))?;
            }
            let (results, next_decoded) = rayon::join(
                || self.classify(&classifier, &images, chunk),
                || decode_files(next_files, options, console),
            );
            decoded = next_decoded;
            for (file, result) in results? {
                let path = file.path.to_string_lossy();
                match result {
                    Ok((image, top)) => {
                        classified_count += 1;
                        problems.record_image(&path, &image, options.preprocessing.value_range);
                        writer.write_prediction(&mut text, &path, &top)?;
                        gallery.as_mut().map(|gallery| gallery.add_image(&path, &image, &top)).transpose()?;
                        copier.as_ref().map(|copier| copier.copy_image(&file.path, top[0].label)).transpose()?;
                    }
                    Err(error) => {
                        unreadable_count += 1;
                        problems.record_error(&path, &error, console);
                        writer.create_write_error(&mut text, &path, &format!("{error:#}"))?;
                    }
                }
            }
            print(text)?;
        }
        console.end_task();
        problems.finish(console);
        if classified_count + unreadable_count == 0 {
            bail!(
                "found no images in {}. PNG, JPEG, WebP, GIF, BMP, TIFF, PPM and PGM files are read",
                self.paths[0].display()
            );
        }
        print(writer.format_footer().into())?;
        output.map(OutputFile::commit).transpose()?;
        gallery.map(Gallery::finish).transpose()?;
        embeddings.map(EmbeddingWriter::finish).transpose()?;
        if unreadable_count > 0 {
            console.log_warning(&format!(
                "{} of {} files could not be read.",
                format_count(unreadable_count),
                format_count(classified_count + unreadable_count)
            ));
        }
        Ok(Outcome::with_unreadable(unreadable_count))
    }

    fn select_format(&self) -> Format {
        Format::select(self.format, self.output.as_deref())
    }

    fn classify<'a>(
        &self,
        classifier: &'a Classifier,
        images: &Images,
        files: Vec<DecodedFile>,
    ) -> Result<Vec<(Candidate, ClassifiedImage<'a>)>> {
        let mut predictions = classifier.predict(images, !self.no_tta, self.top.get())?.into_iter();
        Ok(files
            .into_iter()
            .map(|(file, image)| (file, image.map(|image| (image, predictions.next().unwrap_or_default()))))
            .collect())
    }
}

/// The images of the readable `files`.
fn collect_images(files: &[DecodedFile], size: usize) -> Images {
    let planes: Vec<_> = files.iter().filter_map(|(_, image)| Some(&image.as_ref().ok()?.planes[..])).collect();
    Images { size, pixels: planes.concat() }
}

/// Decodes `files` in order, and skips those that are not images.
fn decode_files(files: Vec<Candidate>, options: DecodeOptions, console: &Console) -> Vec<DecodedFile> {
    let decode = |file: Candidate| {
        let image = file.decode(options);
        console.advance_task(1);
        Some((file, image?))
    };
    files.into_par_iter().with_max_len(8).filter_map(decode).collect()
}

type DecodedFile = (Candidate, Result<DecodedImage>);
type ClassifiedImage<'a> = Result<(DecodedImage, Vec<Prediction<'a>>)>;
