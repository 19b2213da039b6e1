//! Counts the time and arithmetic of each kind of kernel, for `cifar bench`.

use super::simd::Simd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

#[derive(Clone, Copy, Debug, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[serde(rename = "forward_product")]
    FpropGemm,
    #[serde(rename = "input_gradient_product")]
    DgradGemm,
    #[serde(rename = "filter_gradient_product")]
    WgradGemm,
    InputTransform,
    OutputTransform,
    OutputGradientTransform,
    InputGradientTransform,
    #[serde(rename = "filter_transforms")]
    WeightTransforms,
    Orthogonalise,
}

const STAGES: [Stage; 9] = [
    Stage::FpropGemm,
    Stage::DgradGemm,
    Stage::WgradGemm,
    Stage::InputTransform,
    Stage::OutputTransform,
    Stage::OutputGradientTransform,
    Stage::InputGradientTransform,
    Stage::WeightTransforms,
    Stage::Orthogonalise,
];

/// The counters of the threads whose index has one remainder, in cache lines of their own.
#[repr(align(128))]
struct Counters {
    nanoseconds: [AtomicU64; STAGES.len()],
    multiply_adds: [AtomicU64; STAGES.len()],
}

static COUNTERS: [Counters; 64] = [const {
    Counters {
        nanoseconds: [const { AtomicU64::new(0) }; STAGES.len()],
        multiply_adds: [const { AtomicU64::new(0) }; STAGES.len()],
    }
}; _];

fn get_counters() -> &'static Counters {
    &COUNTERS[rayon::current_thread_index().unwrap_or(0) % COUNTERS.len()]
}

/// What one stage did, summed over threads.
pub struct Total {
    pub stage: Stage,
    pub seconds: f64,
    /// Counted for GEMMs only.
    pub flops: f64,
}

impl Stage {
    /// Runs `work` on the instruction set, and adds its time to this stage.
    #[inline(always)]
    pub(super) fn run<S: Simd, R>(self, s: S, work: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let result = s.run(work);
        get_counters().nanoseconds[self as usize].fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        result
    }

    pub(super) fn count(self, multiply_adds: usize) {
        get_counters().multiply_adds[self as usize].fetch_add(multiply_adds as u64, Relaxed);
    }
}

/// The process's totals since the last call.
pub fn take() -> Vec<Total> {
    let take_total = |stage: Stage| Total {
        stage,
        seconds: COUNTERS.iter().map(|counters| counters.nanoseconds[stage as usize].swap(0, Relaxed)).sum::<u64>()
            as f64
            * 1e-9,
        flops: COUNTERS.iter().map(|counters| counters.multiply_adds[stage as usize].swap(0, Relaxed)).sum::<u64>()
            as f64
            * 2.0,
    };
    STAGES.map(take_total).into()
}
