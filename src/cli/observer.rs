//! Observes a run: prints its epochs, refreshes its report, and stops it on a signal.

use super::console::Console;
use super::signals;
use super::text::format_duration;
use crate::monitor::{Monitor, format_percent};
use crate::train::{Event, Observer, Progress};
use anyhow::Result;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(500);

pub struct RunObserver<'a> {
    console: &'a Console,
    /// Called once the run is stored, before its first step.
    on_start: &'a (dyn Fn() -> Result<()> + Sync),
    last_report_time: Mutex<Instant>,
    has_report_failed: AtomicBool,
}

impl<'a> RunObserver<'a> {
    pub fn new(console: &'a Console, on_start: &'a (dyn Fn() -> Result<()> + Sync)) -> Self {
        Self {
            console,
            on_start,
            last_report_time: Mutex::new(Instant::now()),
            has_report_failed: AtomicBool::new(false),
        }
    }
}

impl Observer for RunObserver<'_> {
    fn event(&self, progress: &Progress, event: Event) -> Result<()> {
        let mut last_report_time = self.last_report_time.lock().unwrap_or_else(PoisonError::into_inner);
        match (event, progress.history.epochs.as_slice()) {
            (Event::Started, _) => {
                (self.on_start)()?;
                signals::set_deferred(true);
            }
            (Event::Epoch { .. }, [earlier @ .., row]) => {
                let validation = row
                    .val_accuracy
                    .map(|accuracy| format!("   validation {}", format_percent(accuracy)))
                    .unwrap_or_default();
                let time = format_duration(row.seconds - earlier.last().map_or(0.0, |previous| previous.seconds));
                self.console.log_status(&format!(
                    "epoch {}/{}   loss {:.2}{validation}   {time}",
                    row.epoch, progress.epochs, row.train_loss
                ));
                // An epoch of a tiny data set can take less time than its report.
                if last_report_time.elapsed() < MIN_REPORT_INTERVAL {
                    return Ok(());
                }
            }
            (Event::Scoring, _) => signals::set_deferred(false),
            _ => {}
        }
        if let Err(error) = crate::report::write_run_report(progress, event)
            && !self.has_report_failed.swap(true, Relaxed)
        {
            self.console.log_warning(&format!("{error:#}. The run continues without updating its report."));
        }
        *last_report_time = Instant::now();
        Ok(())
    }

    fn monitor(&self) -> &dyn Monitor {
        self.console
    }

    fn should_stop(&self) -> bool {
        signals::is_pending()
    }
}
