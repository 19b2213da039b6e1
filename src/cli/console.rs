//! Messages and progress bars, on stderr.

use super::text::escape_controls;
use crate::monitor::{Monitor, ProgressUnit, format_count};
use indicatif::{ProgressBar, ProgressState, ProgressStyle};
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub struct Console {
    quiet: bool,
    bar: Mutex<ProgressBar>,
}

impl Console {
    pub fn new(quiet: bool) -> Self {
        Self { quiet, bar: Mutex::new(ProgressBar::hidden()) }
    }

    fn lock_bar(&self) -> MutexGuard<'_, ProgressBar> {
        self.bar.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Prints even under `--quiet`.
    pub fn print_message(&self, message: &str) {
        // Write errors are ignored, so that a closed stderr does not abort a run.
        self.lock_bar().suspend(|| {
            message.lines().for_each(|line| drop(writeln!(std::io::stderr(), "{}", escape_controls(line))))
        });
    }

    /// Hides the progress bar while `print` writes to the same terminal.
    pub fn suspend<R>(&self, print: impl FnOnce() -> R) -> R {
        self.lock_bar().suspend(print)
    }
}

impl Monitor for Console {
    fn log_status(&self, message: &str) {
        if !self.quiet {
            self.print_message(&escape_controls(message));
        }
    }

    fn log_note(&self, message: &str) {
        self.log_status(&format!("note: {message}"));
    }

    fn log_warning(&self, message: &str) {
        self.print_message(&escape_controls(&format!("warning: {message}")));
    }

    fn begin_task(&self, task: &str, measure: ProgressUnit, done: u64, total: u64) {
        self.end_task();
        if self.quiet {
            return;
        }
        let template = match (measure, total) {
            (ProgressUnit::Bytes, 0) => "{msg} {bytes}  {bytes_per_sec}",
            (ProgressUnit::Bytes, _) => "{msg} [{wide_bar}] {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left",
            (ProgressUnit::Images, 0) => "{msg} {human_pos}  {rate} images/s",
            (ProgressUnit::Images, _) => "{msg} [{wide_bar}] {percent}%  {rate} images/s  {eta} left",
            (ProgressUnit::Indeterminate, _) => "{msg} {spinner} {elapsed}",
        };
        let rate = |state: &ProgressState, text: &mut dyn std::fmt::Write| {
            text.write_str(&format_count(state.per_sec() as usize)).unwrap_or_default()
        };
        let style = ProgressStyle::with_template(template)
            .expect("the templates are valid")
            .with_key("rate", rate)
            .progress_chars("=> ");
        // indicatif draws only on a terminal.
        let bar = ProgressBar::new(total).with_style(style).with_message(task.to_owned()).with_position(done);
        bar.reset_eta();
        if matches!(measure, ProgressUnit::Indeterminate) {
            bar.enable_steady_tick(std::time::Duration::from_millis(100));
        }
        *self.lock_bar() = bar;
    }

    fn advance_task(&self, amount: u64) {
        self.lock_bar().inc(amount);
    }

    fn end_task(&self) {
        std::mem::replace(&mut *self.lock_bar(), ProgressBar::hidden()).finish_and_clear();
    }
}
