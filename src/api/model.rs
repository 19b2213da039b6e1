//! Trained models.

use super::{Pixels, nn};
use crate::backend::Engine;
use crate::dataset::decode::{DecodeOptions, ExtraOutput};
use crate::dataset::split::Split;
use crate::dataset::walk::{Thumbnails, find_candidates};
use crate::dataset::{Images, MEMORY_SOURCE, Source};
use crate::error::usage;
use crate::export::{to_onnx, to_state_dict};
use crate::infer::selection::Selection;
use crate::infer::{Classifier, Metrics, Prediction};
use crate::monitor::NullMonitor;
use crate::run::{ModelFile, lineage, migrate};
use anyhow::{Context, Result};
use burn::tensor::Tensor;
use std::path::{Path, PathBuf};

/// A model's scores with test-time augmentation, as `cifar eval` prints them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The part of the data that was scored.
    pub split: Split,
    /// In that split, less those that the model was trained on.
    pub image_count: usize,
    /// If true, the scores say nothing about new images.
    pub may_include_training_images: bool,
    /// From 0 to 1.
    pub accuracy: f64,
    /// The 95% interval of `accuracy`.
    pub accuracy_interval: [f64; 2],
    /// The mean of the classes' recalls.
    pub balanced_accuracy: f64,
    /// Mean cross-entropy.
    pub loss: f64,
    /// Expected calibration error.
    pub ece: f64,
}

/// A trained classifier, on the CPU. It is `Send + Sync`, so threads can share one.
#[derive(Debug)]
pub struct Model {
    classifier: Classifier,
    /// Where it was read from. Its run records near-duplicates of the training images.
    path: PathBuf,
}

impl Model {
    /// Opens a run directory or a `model.safetensors`.
    ///
    /// ```
    /// let model = cifar::Model::open("tests/fixtures/format-1/model.safetensors")?;
    /// assert_eq!(model.classes()[0], "circle");
    /// # anyhow::Ok(())
    /// ```
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self {
            classifier: Classifier::new(Engine::cpu()?, ModelFile::open(path.as_ref())?),
            path: path.as_ref().into(),
        })
    }

    /// Reads the content of a `model.safetensors`, such as `include_bytes!` gives.
    ///
    /// ```
    /// let bytes = std::fs::read("tests/fixtures/format-1/model.safetensors")?;
    /// assert_eq!(cifar::Model::from_bytes(&bytes)?.classes().len(), 5);
    /// assert!(cifar::Model::from_bytes(&bytes[..100]).is_err());
    /// # anyhow::Ok(())
    /// ```
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Ok(Self {
            classifier: Classifier::new(Engine::cpu()?, ModelFile::decode(bytes)?),
            path: Path::new(MEMORY_SOURCE).join("model.safetensors"),
        })
    }

    /// The class names, by label.
    pub fn classes(&self) -> &[String] {
        &self.classifier.card.classes
    }

    /// For each image, every class in descending order of probability, as `cifar predict` finds them.
    /// Each call repacks the weights, so pass many images at once.
    ///
    /// ```
    /// # let model = cifar::Model::open("tests/fixtures/format-1/model.safetensors")?;
    /// let ring = image::RgbImage::from_fn(64, 64, |x, y| {
    ///     let radius = (x as f32 - 32.0).hypot(y as f32 - 32.0);
    ///     image::Rgb([if (11.0..18.0).contains(&radius) { 200 } else { 60 }; 3])
    /// });
    /// let predictions = model.classify(&[cifar::Pixels { width: 64, height: 64, rgb: &ring }])?;
    /// assert_eq!(predictions[0][0].label, "ring");
    /// # anyhow::Ok(())
    /// ```
    pub fn classify(&self, images: &[Pixels]) -> Result<Vec<Vec<Prediction<'_>>>> {
        self.classifier.predict(&self.resize_images(images)?, true, usize::MAX)
    }

    /// As [`classify`](Self::classify), for an image file, which is decoded as `cifar predict` decodes it.
    pub fn classify_file(&self, path: impl AsRef<Path>) -> Result<Vec<Prediction<'_>>> {
        let (path, preprocessing) = (path.as_ref(), self.classifier.card.preprocessing);
        let file = path.is_file().then(|| find_candidates(path, Thumbnails::Skip).next()).flatten();
        let image = file.and_then(|file| file.decode(DecodeOptions::new(preprocessing, ExtraOutput::None)));
        let image = image.ok_or_else(|| usage!("there is no file {}", path.display()))?;
        let pixels = image.with_context(|| format!("cannot read {}", path.display()))?.planes;
        let images = Images { size: preprocessing.stored_size, pixels };
        Ok(self.classifier.predict(&images, true, usize::MAX)?.remove(0))
    }

    /// For each image, a logit for each class: from a single view, and before calibration.
    pub fn compute_logits(&self, images: &[Pixels]) -> Result<Vec<Vec<f32>>> {
        self.compute_rows(&self.classifier, images)
    }

    /// For each image, the pooled features that the head reads, as `cifar predict --embeddings` writes them.
    pub fn compute_embeddings(&self, images: &[Pixels]) -> Result<Vec<Vec<f32>>> {
        self.compute_rows(&self.classifier.to_feature_extractor()?, images)
    }

    /// Scores the model on `source`, which is what `--data` takes. `split` defaults as `eval --split` does.
    pub fn evaluate(&self, source: &str, split: Option<Split>) -> Result<Evaluation> {
        let card = &self.classifier.card;
        let dataset = migrate::load_dataset_for_model(&Source::parse(source), None, card, &NullMonitor)?;
        let trained = lineage::find_trained_images(card, &self.path, &dataset);
        let Selection { split, images, labels } = Selection::new(&dataset, card, &trained, split, &NullMonitor)?;
        let views = self.classifier.classify(&dataset.images, &images, true, &NullMonitor)?;
        let distinct_image_count = dataset.count_distinct(&images);
        let metrics = Metrics { distinct_image_count, ..views.compute_metrics(&labels, card).best };
        Ok(Evaluation {
            split,
            image_count: metrics.image_count,
            may_include_training_images: trained.is_incomplete || split == Split::Train,
            accuracy: metrics.accuracy,
            accuracy_interval: metrics.interval(),
            balanced_accuracy: metrics.confusion.balanced_accuracy(),
            loss: metrics.loss,
            ece: metrics.ece,
        })
    }

    /// The content of an `.onnx` file, as `cifar export` writes it.
    pub fn to_onnx(&self) -> Result<Vec<u8>> {
        Ok(to_onnx(&self.to_model_file()?, false))
    }

    /// The content of a `.safetensors` file that holds a PyTorch state dict.
    pub fn to_state_dict(&self) -> Result<Vec<u8>> {
        to_state_dict(&self.to_model_file()?)
    }

    /// The trained network as a Burn module. Its input is that of [`to_input`](Self::to_input).
    pub fn to_network(&self) -> nn::Network {
        nn::Network::wrap(self.classifier.network.clone(), self.classifier.engine.clone())
    }

    /// `images` resized and normalised for the network: `[batch, 3, size, size]`.
    pub fn to_input(&self, images: &[Pixels]) -> Result<Tensor<4>> {
        let (Classifier { engine, card, .. }, resized) = (&self.classifier, self.resize_images(images)?);
        let views: Vec<_> = (0..images.len()).map(|image| card.get_framing().get_plain_view(image)).collect();
        Ok(engine.upload_dataset(&resized, card.normalisation).render_batch(&views, card.size))
    }

    fn to_model_file(&self) -> Result<ModelFile> {
        let Classifier { engine, network, card } = &self.classifier;
        Ok(ModelFile { card: card.clone(), weights: network.to_weights(engine)? })
    }

    fn compute_rows(&self, classifier: &Classifier, images: &[Pixels]) -> Result<Vec<Vec<f32>>> {
        Ok(classifier.classify_all(&self.resize_images(images)?, false)?.single.rows().map(Vec::from).collect())
    }

    fn resize_images(&self, images: &[Pixels]) -> Result<Images> {
        let views: Vec<_> = images.iter().map(|image| image.to_view()).collect::<Result<_>>()?;
        let preprocessing = self.classifier.card.preprocessing;
        Images::from_fn(preprocessing.stored_size, views.len(), |index| preprocessing.resize_to_planes(&views[index]))
    }
}

const _: () = {
    const fn assert_send_sync<T: Send + Sync>() {}
    assert_send_sync::<Model>();
};
