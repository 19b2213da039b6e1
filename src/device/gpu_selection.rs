//! Selects a GPU and a precision, which must match the CPU in a self-test.

use super::benchmark::time_job;
use super::self_test::{Probe, SelfTestTolerances};
use super::self_test_cache::CacheEntry;
use super::{AutoPolicy, BackendChoice, DeviceSelection, Job, Workload};
use crate::backend::Engine;
use crate::backend::gpu::{Adapter, AdapterKind, Gpu, MemoryRequest, explain_missing_gpu, list_adapters};
use crate::config::Precision;
use crate::error::{contain_gpu_panics, usage};
use crate::monitor::{Monitor, ProgressUnit};
use anyhow::{Result, bail};
use std::sync::Arc;

/// Enough to fill an integrated GPU, and quick on any CPU.
const CPU_TRIAL_BATCH_SIZE: usize = 256;
/// Above what the f32 shaders reach on an H100, so an f16 rate beyond this needs no f32 trial.
const MAX_F32_FLOPS_PER_SECOND: f64 = 5e13;

pub fn find_auto_policy() -> AutoPolicy {
    match find_auto_adapter() {
        Some(adapter) => AutoPolicy::Gpu { index: 0, requires_cpu_trial: adapter.kind == AdapterKind::Integrated },
        None => AutoPolicy::Cpu { advice: explain_missing_gpu(list_adapters()) },
    }
}

/// The first adapter. A software adapter counts only if `$CIFAR_SOFTWARE_GPU` is set.
fn find_auto_adapter() -> Option<&'static Adapter> {
    let accepts_software = std::env::var_os("CIFAR_SOFTWARE_GPU").is_some();
    list_adapters().first().filter(|adapter| accepts_software || adapter.kind != AdapterKind::Software)
}

pub fn select_requested(index: Option<usize>, job: Job, monitor: &dyn Monitor) -> Result<DeviceSelection> {
    let engine = contain_gpu_panics(|| {
        let adapters = list_adapters();
        let adapter = match adapters.get(index.unwrap_or(0)) {
            Some(adapter) => adapter,
            None if adapters.is_empty() => {
                bail!("there is no GPU to use. {} Or pass --backend cpu.", explain_missing_gpu(adapters))
            }
            None => {
                return Err(usage!("--device must be below {}; `cifar devices` lists the adapters", adapters.len()));
            }
        };
        if adapter.kind == AdapterKind::Software {
            monitor.log_warning(&format!("{} is a software adapter, far slower than --backend cpu.", adapter.name));
        }
        verify_adapter(adapter, job, monitor)
    });
    Ok(DeviceSelection { engine: engine?, reason: "as asked".into() })
}

/// Any failure of the GPU selects the CPU, with a warning.
pub fn select_automatically(job: Job, monitor: &dyn Monitor) -> Result<DeviceSelection> {
    let cpu = Engine::cpu()?;
    let selection = contain_gpu_panics(|| {
        let AutoPolicy::Gpu { index, requires_cpu_trial } = find_auto_policy() else {
            return DeviceSelection::on_cpu("no GPU found, see `cifar devices`");
        };
        let adapter = &list_adapters()[index];
        let engine = verify_adapter(adapter, job, monitor)?;
        // Reported memory may be in use by other programs, and only Vulkan reports any.
        let reservation = engine.as_gpu().map(|gpu| gpu.reserve_memory(job.resident_bytes)).transpose()?;
        time_job(&engine, job, 0)?;
        drop(reservation);
        if !requires_cpu_trial {
            return Ok(DeviceSelection { engine, reason: "the best GPU found".into() });
        }
        let trial = Job { batch_size: job.batch_size.min(CPU_TRIAL_BATCH_SIZE), ..job };
        if time_job(&engine, trial, 1)? < time_job(&cpu, trial, 1)? {
            Ok(DeviceSelection { engine, reason: "it measured faster than the CPU".into() })
        } else {
            DeviceSelection::on_cpu(format!("it measured faster than {}", adapter.name))
        }
    });
    selection.or_else(|error| {
        monitor.end_task();
        monitor.log_warning(&format!("{error:#}"));
        DeviceSelection::on_cpu("the GPU cannot be used")
    })
}

/// Opens the adapter, and queues the self-test of `job`, which compiles its shaders.
pub fn warm_up(backend: BackendChoice, job: Option<Job>) {
    // `select_device` meets the same failure, and reports it.
    let _ = contain_gpu_panics(|| {
        let adapter = match backend {
            BackendChoice::Gpu(index) => list_adapters().get(index.unwrap_or(0)),
            _ => find_auto_adapter(),
        };
        let Some(gpu) = adapter.map(Gpu::open).transpose()? else { return Ok(()) };
        let Some(job) = job else { return Ok(()) };
        let gpu = gpu.with_tile_batch_size(job.batch_size);
        let precision = get_preferred_precision(&gpu, job);
        let precision = CacheEntry::new(&gpu.adapter, job, precision).read().unwrap_or(precision);
        check_memory(&gpu.with_precision(precision), job)?;
        Probe::launch(&create_engine(&gpu, precision), job.workload);
        Ok(())
    });
}

fn create_engine(gpu: &Gpu, precision: Precision) -> Engine {
    Engine::Gpu(Arc::new(gpu.with_precision(precision)))
}

fn get_preferred_precision(gpu: &Gpu, job: Job) -> Precision {
    match job.workload {
        _ if !gpu.has_tensor_cores() => Precision::F32,
        Workload::Training { plan, .. } => plan.train.gpu_precision,
        Workload::Inference(_) => Precision::F16,
    }
}

fn check_memory(gpu: &Gpu, job: Job) -> Result<()> {
    let (graph, input_size) = job.workload.describe_network();
    let is_training = matches!(job.workload, Workload::Training { .. });
    let Job { batch_size, resident_bytes, .. } = job;
    gpu.check_memory(MemoryRequest { graph: &graph, input_size, batch_size, is_training, resident_bytes })
}

/// The adapter at the preferred precision, or at f32 if f16 is missing, wrong or slower.
fn verify_adapter(adapter: &Adapter, job: Job, monitor: &dyn Monitor) -> Result<Engine> {
    let gpu = Gpu::open(adapter)?.with_tile_batch_size(job.batch_size);
    let preferred = get_preferred_precision(&gpu, job);
    let cache_entry = CacheEntry::new(adapter, job, preferred);
    let cached = cache_entry.read();
    check_memory(&gpu.with_precision(cached.unwrap_or(preferred)), job)?;
    if let Some(precision) = cached {
        return Ok(create_engine(&gpu, precision));
    }

    monitor.log_status(&format!("Compiling shaders for {}, and checking them against the CPU.", adapter.name));
    monitor.begin_task("compiling shaders", ProgressUnit::Indeterminate, 0, 0);
    let expected = Probe::run_on_cpu(job.workload)?;
    let run_self_test = |precision| {
        check_memory(&gpu.with_precision(precision), job)?;
        let engine = create_engine(&gpu, precision);
        let actual = contain_gpu_panics(|| Probe::run(&engine, job.workload))?;
        match actual.find_mismatch(&expected, SelfTestTolerances::for_precision(precision)) {
            Some(mismatch) => {
                bail!(
                    "{} gives wrong results with {} ({mismatch}); try a newer driver",
                    adapter.name,
                    engine.describe_kernels()
                )
            }
            None => Ok(()),
        }
    };
    let batch_flops = job.workload.count_flops_per_view() * job.batch_size as f64;
    // A software adapter's speed is of no interest, and tests need its f16.
    let time_batch = |precision| match adapter.kind {
        AdapterKind::Software => Ok(0.0),
        _ => time_job(&create_engine(&gpu, precision), job, 2),
    };
    let precision =
        choose_precision(preferred, run_self_test, time_batch, batch_flops / MAX_F32_FLOPS_PER_SECOND, monitor);
    monitor.end_task();
    let precision = precision?;
    cache_entry.write(precision);
    Ok(create_engine(&gpu, precision))
}

/// f16 must pass its self-test, and beat f32 in `time_batch`: some drivers advertise tensor cores that are
/// slower. f32 is not tried if f16 takes less than `min_f32_seconds`.
pub(super) fn choose_precision(
    preferred: Precision,
    run_self_test: impl Fn(Precision) -> Result<()>,
    time_batch: impl Fn(Precision) -> Result<f64>,
    min_f32_seconds: f64,
    monitor: &dyn Monitor,
) -> Result<Precision> {
    if preferred == Precision::F16 {
        match run_self_test(Precision::F16).and_then(|()| time_batch(Precision::F16)) {
            Ok(f16_seconds) => {
                let is_f32_faster = || {
                    run_self_test(Precision::F32)
                        .and_then(|()| time_batch(Precision::F32))
                        .is_ok_and(|seconds| seconds < f16_seconds)
                };
                return Ok(if f16_seconds > min_f32_seconds && is_f32_faster() {
                    Precision::F32
                } else {
                    Precision::F16
                });
            }
            Err(error) => monitor.log_warning(&format!("{error:#}. Falling back to f32.")),
        }
    }
    run_self_test(Precision::F32).map(|()| Precision::F32)
}
