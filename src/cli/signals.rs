//! SIGINT, SIGTERM and SIGHUP: the training loop saves first, and everything else exits at once.

use super::INTERRUPTED;
use super::console::Console;
use anyhow::Result;
use std::sync::{Mutex, MutexGuard, PoisonError};

struct State {
    /// Whether a signal only sets `is_pending`, for the training loop to poll.
    is_deferred: bool,
    is_pending: bool,
    /// Printed before exiting.
    exit_message: String,
}

fn lock_state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> =
        Mutex::new(State { is_deferred: false, is_pending: false, exit_message: String::new() });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn exit_if_due(state: &State) {
    if state.is_pending && !state.is_deferred {
        Console::new(false).print_message(&state.exit_message);
        crate::files::discard_partial_files_and_exit(INTERRUPTED);
    }
}

/// Call once. A SIGHUP that is ignored, as under `nohup`, stays ignored.
pub fn install_handler() -> Result<()> {
    let was_hangup_ignored = ignore_hangup();
    ctrlc::set_handler(|| {
        let mut state = lock_state();
        state.is_pending = true;
        exit_if_due(&state);
    })?;
    if was_hangup_ignored {
        ignore_hangup();
    }
    Ok(())
}

/// Returns whether SIGHUP was already ignored.
#[cfg(unix)]
#[allow(unsafe_code)]
fn ignore_hangup() -> bool {
    // SAFETY: SIGHUP is a valid signal number, and SIG_IGN installs no code to run.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) == libc::SIG_IGN }
}

#[cfg(not(unix))]
fn ignore_hangup() -> bool {
    false
}

/// Ending the deferral exits if a signal is pending.
pub fn set_deferred(is_deferred: bool) {
    let mut state = lock_state();
    state.is_deferred = is_deferred;
    exit_if_due(&state);
}

pub fn is_pending() -> bool {
    lock_state().is_pending
}

pub fn set_exit_message(message: String) {
    lock_state().exit_message = message;
}
