//! Records shader launches with their times on the device, for `cifar bench`.

use cubecl::logging::{Duration, LaunchObservation, LaunchObserver, TimingMethod, TimingRequest};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// Bytes bound to shaders since the last timed launch.
static BOUND_BYTES: AtomicU64 = AtomicU64::new(0);

pub(super) fn count_bound_bytes(bytes: u64) {
    BOUND_BYTES.fetch_add(bytes, Relaxed);
}

pub struct LaunchRecord {
    pub shader: &'static str,
    pub time: Duration,
    /// The total size of the buffers that it binds.
    pub bound_bytes: u64,
}

#[derive(Default)]
struct Recorder(Mutex<Vec<LaunchRecord>>);

impl LaunchObserver for Recorder {
    fn launched(&self, _: &'static str) {}

    fn timing(&self) -> TimingRequest {
        TimingRequest::Resolved
    }

    fn timed(&self, type_name: &'static str, time: Duration, _: TimingMethod) {
        let shader = type_name.split('<').next().and_then(|path| path.rsplit("::").next()).unwrap_or(type_name);
        let record = LaunchRecord { shader, time, bound_bytes: BOUND_BYTES.swap(0, Relaxed) };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(record);
    }
}

/// The launches during `work` in their order, Burn's own included. Each runs alone.
pub fn record_launches<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<Vec<LaunchRecord>, E> {
    let recorder = Arc::new(Recorder::default());
    let _observation = LaunchObservation::new(recorder.clone());
    BOUND_BYTES.store(0, Relaxed);
    work()?;
    Ok(std::mem::take(&mut recorder.0.lock().unwrap_or_else(PoisonError::into_inner)))
}
