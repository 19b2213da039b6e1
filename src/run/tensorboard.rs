//! The TensorBoard log: protobuf events in TFRecord frames.

use super::directory::EVENT_LOG_PREFIX;
use super::{History, RunDirectory};
use crate::files::create_write_error;
use anyhow::Result;
use prost::Message;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Scalars>,
}

#[derive(Message)]
struct Scalars {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

/// Opening it truncates the file, so that steps repeated after a resume are not logged twice.
pub struct EventLog {
    file: File,
    path: PathBuf,
    steps_written: usize,
    epochs_written: usize,
}

impl EventLog {
    pub fn open(run: &RunDirectory, history: &History) -> Result<Self> {
        let path = run.path.join(format!("{EVENT_LOG_PREFIX}{}.cifar", history.started as u64));
        let version =
            Event { wall_time: history.started, step: 0, file_version: Some("brain.Event:2".into()), summary: None };
        let file = File::create(&path).and_then(|mut file| file.write_all(&encode_record(&version)).map(|()| file));
        Ok(Self {
            file: file.map_err(|error| create_write_error(&path, error))?,
            path,
            steps_written: 0,
            epochs_written: 0,
        })
    }

    /// Appends the rows of `history` that are not yet written.
    pub fn append_history(&mut self, history: &History) -> Result<()> {
        let event = |step: usize, seconds: f64, values: &[(&str, Option<f64>)]| {
            let values = values
                .iter()
                .filter_map(|&(tag, value)| Some(Scalar { tag: tag.into(), value: Some(value? as f32) }))
                .collect();
            Event {
                wall_time: history.started + seconds,
                step: step as i64,
                file_version: None,
                summary: Some(Scalars { values }),
            }
        };
        let steps = (1..).zip(&history.steps).skip(self.steps_written).map(|(step, row)| {
            let values = [("train/loss", row.loss), ("train/accuracy", row.accuracy), ("train/lr", row.lr)];
            event(step, row.seconds.into(), &values.map(|(tag, value)| (tag, Some(value.into()))))
        });
        let epochs = history.epochs[self.epochs_written..].iter().map(|row| {
            event(
                row.step,
                row.seconds,
                &[
                    ("val/loss", row.val_loss),
                    ("val/accuracy", row.val_accuracy),
                    ("train/images_per_second", Some(row.images_per_second)),
                ],
            )
        });
        let mut events: Vec<_> = steps.chain(epochs).collect();
        events.sort_by_key(|event| event.step);
        self.file
            .write_all(&events.iter().flat_map(encode_record).collect::<Vec<_>>())
            .map_err(|error| create_write_error(&self.path, error))?;
        (self.steps_written, self.epochs_written) = (history.steps.len(), history.epochs.len());
        Ok(())
    }
}

fn encode_record(event: &Event) -> Vec<u8> {
    let masked_crc = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let (length, data) = ((event.encoded_len() as u64).to_le_bytes(), event.encode_to_vec());
    [&length[..], &masked_crc(&length), &data, &masked_crc(&data)].concat()
}
