//! After the last step: calibrate, save the model, and score the test split, once.

use super::Event;
use super::diagnosis::{detect_failure, detect_harmful_mirroring};
use super::session::Session;
use crate::dataset::split::{Split, Splitter};
use crate::infer::metrics::{Confusion, Metrics};
use crate::infer::{Classifier, ViewMetrics, fit_temperature};
use crate::monitor::{NullMonitor, ProgressUnit};
use crate::run::{Calibration, ModelFile, Summary};
use anyhow::Result;

impl Session<'_> {
    pub fn finish(&mut self) -> Result<Summary> {
        let Self { state, device_dataset, learner, .. } = self;
        state.observer.event(&state.get_progress(), Event::Scoring)?;
        let mut classifier = Classifier {
            engine: state.engine.clone(),
            network: learner.get_eval_network().clone(),
            card: state.card.clone(),
        };
        let (setup, monitor) = (state.setup, state.observer.monitor());
        let (dataset, splits) = (&setup.dataset, &setup.splits);
        monitor.begin_task("scoring", ProgressUnit::Images, 0, (splits.validation.len() + splits.test.len()) as u64);
        let mut validation = None;
        if !splits.validation.is_empty() {
            let labels = dataset.collect_labels(&splits.validation);
            // The single view's temperature decides which images get more views, so it is fitted first.
            let single = classifier.classify_resident(device_dataset, &splits.validation, false, &NullMonitor)?.single;
            let (temperature, tta_threshold) = (fit_temperature(&single, &labels), state.plan.train.tta_threshold);
            let calibration = Calibration { temperature, temperature_tta: temperature, tta_threshold };
            classifier.card.calibration = Some(calibration);
            let views = classifier.classify_resident(device_dataset, &splits.validation, true, monitor)?;
            let temperature_tta = fit_temperature(views.best(), &labels);
            state.card.calibration = Some(Calibration { temperature_tta, ..calibration });
            validation = Some(views.compute_metrics(&labels, &state.card));
        }
        state.card.data.trained_images = Some(setup.inherited_images.union(&setup.train_ids));
        state.run.write_model(&ModelFile {
            card: state.card.clone(),
            weights: classifier.network.to_weights(state.engine)?,
        })?;

        let mut test = None;
        if !splits.test.is_empty() {
            let views = classifier.classify_resident(device_dataset, &splits.test, true, monitor)?;
            test = Some(views.compute_metrics(&dataset.collect_labels(&splits.test), &state.card));
        }
        monitor.end_task();
        let ViewMetrics { single, best: tta } =
            test.as_ref().or(validation.as_ref()).expect("set-up requires a held-out image");
        let scored_split = splits.scored_split();
        let tta = &Metrics { distinct_image_count: dataset.count_distinct(splits.get(scored_split)), ..tta.clone() };
        if let Some(note) = tta.confusion.describe_missing_classes(&dataset.classes, scored_split.full_name()) {
            monitor.log_note(&note);
        }
        let validation_tta = validation.as_ref().map(|metrics| &metrics.best);
        let held_out_predictions =
            [(Split::Val, &validation), (Split::Test, &test)].into_iter().flat_map(|(split, metrics)| {
                let predictions = metrics.iter().flat_map(|metrics| &metrics.best.predictions);
                splits
                    .get(split)
                    .iter()
                    .zip(predictions)
                    .map(|(&image, prediction)| (dataset.labels[image], prediction.class))
            });
        let splitter =
            Splitter { dataset, version: setup.split_version, seed: state.plan.data.split_seed, is_seen: &[] };
        let summary = Summary {
            format: Summary::FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            run: state.run.path.display().to_string(),
            backend: state.engine.backend_name().into(),
            kernels: state.engine.describe_kernels(),
            hardware: state.engine.describe_hardware(),
            data: dataset.name.clone(),
            data_fingerprint: dataset.fingerprint.clone(),
            train_fingerprint: Some(setup.compute_train_fingerprint()),
            val_fingerprint: validation_tta.map(|_| splitter.fingerprint_validation(&splits.validation)),
            init_fingerprint: state.card.data.init_fingerprint.clone(),
            seed: state.plan.seed,
            train_seconds: state.history.seconds(),
            train_images: splits.train.len(),
            val_images: splits.validation.len(),
            test_images: splits.test.len(),
            unreadable_files: dataset.unreadable_count,
            val_accuracy: validation.as_ref().map(|metrics| metrics.single.accuracy),
            val_accuracy_tta: validation_tta.map(|tta| tta.accuracy),
            scored_split,
            may_include_training_images: setup.inherited_images.is_incomplete || setup.has_leaks,
            accuracy: single.accuracy,
            accuracy_tta: tta.accuracy,
            accuracy_tta_interval: tta.interval(),
            balanced_accuracy: Some(tta.confusion.balanced_accuracy()),
            imbalanced: tta.confusion.is_imbalanced(),
            ece: tta.ece,
            calibrated: validation.is_some(),
            failure: detect_failure(&Confusion::new(dataset.classes.len(), held_out_predictions), &dataset.classes),
            advice: validation_tta.filter(|_| state.card.mirror).and_then(|tta| detect_harmful_mirroring(setup, tta)),
        };
        // The summary marks the run as finished, so it comes after all that observers write.
        state.observer.event(&state.get_progress(), Event::Finished { summary: &summary, metrics: tta })?;
        state.run.write_summary(&summary)?;
        Ok(summary)
    }
}
