//! Typed errors, and conversion of panics to errors. All other errors are `anyhow` messages.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, UnwindSafe};
use std::sync::{Mutex, PoisonError};

/// The command or its settings are wrong; running it again unchanged cannot succeed.
#[derive(Debug)]
pub struct UsageError(pub(crate) String);

impl fmt::Display for UsageError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Formats an `anyhow::Error` that holds a [`UsageError`].
macro_rules! usage {
    ($($message:tt)*) => {
        anyhow::Error::new($crate::error::UsageError(format!($($message)*)))
    };
}
pub(crate) use usage;

thread_local! {
    static IS_CONTAINING: Cell<bool> = const { Cell::new(false) };
}

/// While a GPU starts: the first panic on a thread of its runtime, if there was one.
static RUNTIME_PANIC: Mutex<Option<Option<String>>> = Mutex::new(None);

fn catch_panic<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    let was_containing = IS_CONTAINING.replace(true);
    let outcome = std::panic::catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINING.set(was_containing);
    outcome
}

/// Turns a decoder's panic on one malformed file into that file's error.
pub(crate) fn contain_panic<T>(decode: impl FnOnce() -> anyhow::Result<T> + UnwindSafe) -> anyhow::Result<T> {
    let outcome = catch_panic(decode);
    outcome.unwrap_or_else(|_| anyhow::bail!("the file is damaged in a way that stops its decoder; get a fresh copy"))
}

/// Turns a panic during `start`, on this thread or on one of the GPU runtime's, into an error.
pub(crate) fn contain_gpu_panics<T>(start: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let swap_record =
        |record| std::mem::replace(&mut *RUNTIME_PANIC.lock().unwrap_or_else(PoisonError::into_inner), record);
    let outer_record = swap_record(Some(None));
    let outcome = catch_panic(start);
    let cause = match (swap_record(outer_record).flatten(), outcome) {
        (None, Ok(result)) => return result,
        (Some(cause), _) => cause,
        (None, Err(payload)) => match payload.downcast::<String>() {
            Ok(message) => *message,
            Err(payload) => payload.downcast_ref::<&str>().unwrap_or(&"unknown cause").to_string(),
        },
    };
    anyhow::bail!(
        "the GPU failed to start: {}. Update its driver, or use --backend cpu",
        cause.lines().next().unwrap_or_default()
    )
}

/// For the panic hook. Returns whether the panic on this thread will become an error, and so must not end the process.
pub(crate) fn defer_panic(cause: &str) -> bool {
    // The program's own threads are all in rayon's pool while a GPU starts.
    let is_runtime_thread = rayon::current_thread_index().is_none();
    IS_CONTAINING.get()
        || is_runtime_thread
            && RUNTIME_PANIC.lock().is_ok_and(|mut record| {
                record.as_mut().map(|first| first.get_or_insert_with(|| cause.into())).is_some()
            })
}
