//! Everything before the first step: the data, its splits and the starting weights.

use crate::config::{Config, DataProfile, Mirror, RunPlan};
use crate::dataset::split::{SplitVersion, Splits, Splitter};
use crate::dataset::{
    CIFAR10, Dataset, ImageIdSet, LoadOptions, MemoryImages, Normalisation, Preprocessing, Source, StoredSizeRule, hex,
};
use crate::model::{fit_whitening_weight, initialise_weights};
use crate::monitor::{Monitor, format_count};
use crate::optim::create_zeros_like;
use crate::pretrained::HUB_PREFIX;
use crate::run::{Checkpoint, History, ModelCard, ModelFile, Provenance, TrainedImages, lineage, migrate};
use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

pub struct Setup {
    /// `data.source` as the run stores it. A built-in name whose content is not the published one becomes a path.
    source: String,
    pub dataset: Dataset,
    pub preprocessing: Preprocessing,
    pub splits: Splits,
    pub split_version: SplitVersion,
    /// The images of the training split.
    pub train_ids: ImageIdSet,
    /// What the `--init` model and its own ancestors were trained on.
    pub inherited_images: TrainedImages,
    /// Whether a resumed run of format 1 trains on copies of its held-out images.
    pub has_leaks: bool,
}

/// Where a run's weights come from.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Checkpoint(&'a Checkpoint),
    NewRun { init: Option<&'a ModelFile>, split_version: SplitVersion },
}

/// Makes paths absolute, so that the stored settings work from any directory.
pub fn make_paths_absolute(config: &mut Config) -> Result<()> {
    let built_in_count = usize::from(Source::parse(&config.data.source).built_in_name().is_some());
    for path in config
        .paths_mut()
        .into_iter()
        .skip(built_in_count)
        .filter(|path| !path.is_empty() && !path.starts_with(HUB_PREFIX))
    {
        *path = to_absolute_path(path)?;
    }
    Ok(())
}

/// TOML holds only Unicode, so under a working directory with a non-Unicode name `path` stays relative.
fn to_absolute_path(path: &str) -> Result<String> {
    Ok(std::path::absolute(path)?.to_str().unwrap_or(path).into())
}

impl Setup {
    pub fn load(config: &Config, origin: Origin, images: Option<&MemoryImages>, monitor: &dyn Monitor) -> Result<Self> {
        let split_version = match origin {
            Origin::Checkpoint(checkpoint) => checkpoint.model.card.data.split_version,
            Origin::NewRun { split_version, .. } => split_version,
        };
        let source = Source::parse(&config.data.source);
        let options = match origin {
            Origin::Checkpoint(checkpoint) => {
                LoadOptions { model_classes: &[], ..checkpoint.model.card.get_load_options() }
            }
            Origin::NewRun { init, .. } => {
                let options = LoadOptions::for_new_model(&config.data, init.map(|init| init.card.preprocessing));
                match split_version {
                    SplitVersion::V1 => LoadOptions { stored_size_rule: StoredSizeRule::Fixed, ..options },
                    SplitVersion::V2 => options,
                }
            }
        };
        let labels = config.data.get_labels_path();
        let dataset = migrate::load_dataset(
            &source,
            &LoadOptions { labels, images, version: split_version, ..options },
            monitor,
        )?;
        let value_range = dataset.value_range.or(options.preprocessing.value_range);
        let preprocessing =
            Preprocessing { value_range, ..options.preprocessing.with_stored_size(dataset.images.size) };
        let source = match source.built_in_name() {
            Some(_) if !dataset.is_published && Source::parse(&dataset.name).built_in_name().is_none() => {
                to_absolute_path(&dataset.name)?
            }
            _ => config.data.source.clone(),
        };
        let inherited_images = match origin {
            Origin::Checkpoint(checkpoint) => checkpoint.model.card.data.trained_images.clone().unwrap_or_default(),
            Origin::NewRun { init: None, .. } => TrainedImages::default(),
            Origin::NewRun { init: Some(init), .. } => {
                lineage::find_trained_images(&init.card, config.model.init.as_ref(), &dataset)
            }
        };
        let is_seen = &dataset.mark_copies(&dataset.mark_members(&inherited_images.ids));
        let splitter = Splitter { dataset: &dataset, version: split_version, seed: config.data.split_seed, is_seen };
        let mut splits = splitter.split(&config.data)?;
        let leaky_splits = match origin {
            Origin::Checkpoint(checkpoint) => migrate::recover_leaky_splits(&dataset, &splits, checkpoint),
            Origin::NewRun { .. } => None,
        };
        let has_leaks = leaky_splits.is_some();
        if let Some(leaky_splits) = leaky_splits {
            monitor.log_warning("this run trains on copies of its held-out images, so its score is too high. Start a new run for a true score.");
            splits = leaky_splits;
        } else {
            splits.drop_leaks(&dataset, monitor);
        }

        let classes: BTreeSet<_> = dataset.collect_labels(&splits.train).into_iter().collect();
        ensure!(
            classes.len() >= 2,
            "{} leaves {} to train on, and a classifier needs at least two classes. Add images, or check data.fraction and data.indices",
            dataset.name,
            if classes.is_empty() { "no images" } else { "a single class" }
        );
        ensure!(
            !splits.get(splits.scored_split()).is_empty(),
            "{} has no image to hold out for a score{}. Add images",
            dataset.name,
            if is_seen.contains(&true) { " that model.init was not trained on" } else { "" }
        );
        let train_ids = dataset.collect_ids(&splits.train);
        Ok(Self { source, dataset, preprocessing, splits, split_version, train_ids, inherited_images, has_leaks })
    }

    /// For a model that is not stored. The caller chooses `splits.train`.
    pub fn without_splits(dataset: Dataset, preprocessing: Preprocessing) -> Self {
        let (source, splits, split_version, train_ids, inherited_images) = Default::default();
        Self { source, dataset, preprocessing, splits, split_version, train_ids, inherited_images, has_leaks: false }
    }

    /// Resolves `config` for this data.
    pub fn create_plan(&self, config: &Config) -> RunPlan {
        let mut plan = config.resolve(DataProfile {
            train_count: self.splits.train.len(),
            validation_count: self.splits.reserved_validation_count,
            is_synthetic: matches!(Source::parse(&self.source), Source::Shapes),
            has_clean_labels: self.dataset.name == CIFAR10.title,
        });
        plan.data.source.clone_from(&self.source);
        plan
    }

    pub fn report_splits(&self, monitor: &dyn Monitor) {
        let Self { dataset, splits, .. } = self;
        let [train_count, validation_count, test_count] =
            [&splits.train, &splits.validation, &splits.test].map(|split| format_count(split.len()));
        monitor.log_status(&format!(
            "{}: {train_count} images for training, {validation_count} for validation.",
            dataset.name
        ));
        if splits.test.is_empty() {
            monitor.log_status("It has no unseen test images, so the final score comes from the validation split.");
        } else if dataset.test.is_empty() {
            monitor.log_status(&format!(
                "It has no test split, so the final score comes from {test_count} more of its images, set aside now."
            ));
        } else if !dataset.is_published || splits.test.len() < dataset.test.len() {
            monitor.log_status(&format!("The final score comes from {test_count} images of its test split."));
        }
        if self.split_version == SplitVersion::V1 && !dataset.is_published {
            monitor
                .log_note("these settings are from a run of stored format 1, whose splits change if images are added.");
        }
        if self.inherited_images.is_incomplete {
            monitor.log_warning("model.init has stored format 1 in its history, and the data of that run is no longer known. It may have been trained on the held-out images.");
        }
        let trained_labels = BTreeSet::from_iter(dataset.collect_labels(&splits.train));
        for (_, class) in dataset.classes.iter().enumerate().filter(|(label, _)| !trained_labels.contains(label)) {
            monitor.log_warning(&format!("the class {class} has no training images, so the model cannot learn it."));
        }
    }

    /// Identifies the data and the part of it that is trained on.
    pub fn compute_train_fingerprint(&self) -> String {
        self.splits.fingerprint_training(&self.dataset)
    }

    /// The state before the first step.
    pub fn create_initial_checkpoint(
        &self,
        plan: &RunPlan,
        init: Option<ModelFile>,
        monitor: &dyn Monitor,
    ) -> Checkpoint {
        let Self { dataset, splits, .. } = self;
        let data = Provenance {
            source: Source::parse(&plan.data.source).built_in_name().map(String::from),
            fingerprint: dataset.fingerprint.clone(),
            validation: plan.data.validation,
            split_seed: plan.data.split_seed,
            split_version: self.split_version,
            trained_images: Some(self.inherited_images.clone()),
            init_fingerprint: init.as_ref().map(fingerprint_weights),
        };
        let mut weights = initialise_weights(&plan.architecture(), dataset.classes.len(), plan.seed);
        let normalisation = match init {
            Some(ModelFile { card, weights: mut trained }) => {
                if card.classes != dataset.classes {
                    monitor.log_status("Fine-tuning with a new head, since the classes differ.");
                    crate::model::remove_head(&card.architecture, &mut trained);
                }
                weights.extend(trained);
                card.normalisation
            }
            None => {
                let normalisation = Normalisation::fit(&dataset.images, &splits.train);
                if plan.model.whitening {
                    let filter = fit_whitening_weight(&dataset.images, &splits.train, &normalisation);
                    weights.entry("stem.filter".into()).and_modify(|stem| stem.values = filter);
                }
                normalisation
            }
        };
        let card = ModelCard {
            architecture: plan.architecture(),
            classes: dataset.classes.clone(),
            size: plan.data.size,
            preprocessing: self.preprocessing,
            normalisation,
            mirror: plan.augment.mirror != Mirror::Off,
            calibration: None,
            data,
        };
        let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Checkpoint {
            velocity: create_zeros_like(&weights),
            model: ModelFile { card, weights },
            second_moment: None,
            average: None,
            history: History { started, ..History::default() },
            settings: plan.to_toml(),
            train_fingerprint: self.compute_train_fingerprint(),
            train_ids: Some(self.train_ids.clone()),
            loss_scale: None,
            sampler: None,
        }
    }
}

fn fingerprint_weights(model: &ModelFile) -> String {
    let tensors = model.weights.values().map(|array| bytemuck::cast_slice::<f32, u8>(&array.values));
    hex(&tensors.fold(Sha256::new(), Sha256::chain_update).finalize())
}
