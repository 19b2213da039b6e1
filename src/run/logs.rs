//! `metrics.csv` and the TensorBoard log. A checkpoint can rebuild both, so a failure to write them never ends a run.

use super::tensorboard::EventLog;
use super::{EpochRow, History, RunDirectory};
use crate::files::{create_write_error, write_atomically};
use crate::monitor::Monitor;
use anyhow::Result;
use std::fs::File;
use std::io::Write;

pub struct Logs<'a> {
    run: &'a RunDirectory,
    /// Rows in `metrics.csv`; 0 if the next write must replace the file.
    metrics_row_count: usize,
    /// `None` if the next write must start the file again.
    event_log: Option<EventLog>,
    has_warned: bool,
}

impl<'a> Logs<'a> {
    pub fn new(run: &'a RunDirectory) -> Self {
        Self { run, metrics_row_count: 0, event_log: None, has_warned: false }
    }

    /// Appends the rows of `history` that are not yet written.
    pub fn update(&mut self, history: &History, monitor: &dyn Monitor) {
        let results = [self.update_metrics(&history.epochs), self.update_event_log(history)];
        if let Some(error) = results.into_iter().find_map(Result::err)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            monitor.log_warning(&format!("{error:#}. Training continues, and writes this log when it can."));
        }
    }

    fn update_metrics(&mut self, rows: &[EpochRow]) -> Result<()> {
        if rows.len() == self.metrics_row_count {
            return Ok(());
        }
        let (path, written_count) = (self.run.metrics_path(), std::mem::take(&mut self.metrics_row_count));
        // Opening fails at once while a spreadsheet locks the file, where a rename would wait for its retries.
        let file = File::options().append(true).create(true).open(&path);
        let mut file = file.map_err(|error| create_write_error(&path, error))?;
        let is_appended = written_count > 0 && file.metadata()?.len() > 0;
        let mut writer = csv::WriterBuilder::new().has_headers(!is_appended).from_writer(Vec::new());
        rows[if is_appended { written_count } else { 0 }..].iter().try_for_each(|row| writer.serialize(row))?;
        let bytes = writer.into_inner()?;
        if is_appended {
            file.write_all(&bytes).map_err(|error| create_write_error(&path, error))?;
        } else {
            drop(file);
            write_atomically(&path, &bytes)?;
        }
        self.metrics_row_count = rows.len();
        Ok(())
    }

    fn update_event_log(&mut self, history: &History) -> Result<()> {
        let mut event_log = self.event_log.take().map_or_else(|| EventLog::open(self.run, history), Ok)?;
        event_log.append_history(history)?;
        self.event_log = Some(event_log);
        Ok(())
    }
}
