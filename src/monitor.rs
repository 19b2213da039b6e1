//! Logging and progress reporting, independent of the terminal.

/// The unit of a task's progress.
#[derive(Clone, Copy)]
pub enum ProgressUnit {
    Bytes,
    Images,
    /// Only the elapsed time is shown.
    Indeterminate,
}

/// Receives messages and progress. Every method does nothing by default.
pub trait Monitor: Sync {
    /// The current activity, as a sentence.
    fn log_status(&self, _message: &str) {}
    /// An unusual condition that needs no action.
    fn log_note(&self, _message: &str) {}
    /// A condition that probably needs action.
    fn log_warning(&self, _message: &str) {}
    /// Starts a task, which replaces any earlier one. A `total` of 0 means that it is unknown.
    fn begin_task(&self, _task: &str, _measure: ProgressUnit, _done: u64, _total: u64) {}
    fn advance_task(&self, _amount: u64) {}
    fn end_task(&self) {}
}

pub struct NullMonitor;

impl Monitor for NullMonitor {}

/// A count with thousands separators.
pub fn format_count(count: usize) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

/// A fraction as a percentage with one decimal.
pub fn format_percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}
