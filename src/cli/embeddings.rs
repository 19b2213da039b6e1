//! `predict --embeddings`: pooled features as a NumPy array.

use crate::dataset::Images;
use crate::files::OutputFile;
use crate::infer::Classifier;
use anyhow::{Context, Result};
use npyz::WriterBuilder;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

/// The array's header holds its row count, so rows wait in a temporary file, and memory stays bounded.
pub struct EmbeddingWriter {
    file: OutputFile,
    extractor: Classifier,
    rows: BufWriter<File>,
    row_count: u64,
    /// Whether an unreadable file gets a row of NaN, as it gets a row in the predictions.
    lists_unreadable: bool,
}

impl EmbeddingWriter {
    pub fn new(file: OutputFile, classifier: &Classifier, lists_unreadable: bool) -> Result<Self> {
        let rows = BufWriter::new(tempfile::tempfile().context("cannot create a temporary file for --embeddings")?);
        Ok(Self { file, extractor: classifier.to_feature_extractor()?, rows, row_count: 0, lists_unreadable })
    }

    fn count_features(&self) -> usize {
        self.extractor.network.graph.class_count()
    }

    /// `images` holds one image for each true value of `is_readable`.
    pub fn add_files(&mut self, images: &Images, is_readable: &[bool]) -> Result<()> {
        let features = self.extractor.classify_all(images, false)?.single;
        let (mut rows, missing_row) = (features.rows(), vec![f32::NAN; self.count_features()]);
        for &is_readable in is_readable.iter().filter(|&&is_readable| is_readable || self.lists_unreadable) {
            let row = is_readable.then(|| rows.next()).flatten().unwrap_or(&missing_row);
            self.rows.write_all(bytemuck::cast_slice(row))?;
            self.row_count += 1;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let mut row = vec![0f32; self.count_features()];
        let mut rows = BufReader::new(self.rows.into_inner()?);
        rows.rewind()?;
        let mut output = BufWriter::new(&mut self.file);
        let options = npyz::WriteOptions::<f32>::new().default_dtype().shape(&[self.row_count, row.len() as u64]);
        let mut array = options.writer(&mut output).begin_nd()?;
        for _ in 0..self.row_count {
            rows.read_exact(bytemuck::cast_slice_mut(&mut row))?;
            array.extend(row.iter().copied())?;
        }
        array.finish()?;
        output.into_inner().map_err(|error| error.into_error())?;
        self.file.commit()
    }
}
