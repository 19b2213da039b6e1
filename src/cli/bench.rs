//! `cifar bench`.

use super::Outcome;
use super::console::Console;
use super::options::{ComputeOptions, SettingsOptions};
use super::text::format_table;
use crate::backend::Engine;
use crate::backend::profile::{self, Stage};
use crate::config::{Architecture, DataProfile};
use crate::device::benchmark::{Benchmark, generate_noise, measure_median};
use crate::device::{Job, select_device};
use crate::infer::count_batch_views;
use crate::models::AIRBENCH;
use crate::monitor::{format_count, format_percent};
use anyhow::Result;
use serde::Serialize;
use std::io::{Write, stdout};
use std::time::Instant;

/// Larger batches repeat these images.
const MAX_DISTINCT_IMAGES: usize = 1000;
const CLASS_COUNT: usize = 10;
/// Batches in one timing of inference, for each step that the engine queues.
const INFERENCE_BATCH_COUNT: usize = 2;
/// On a slow device, a timing of inference takes only the images that training would take in this time.
const MAX_INFERENCE_SECONDS: f64 = 10.0;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: SettingsOptions,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    compute: ComputeOptions,
}

#[derive(Serialize)]
struct Report {
    backend: &'static str,
    kernels: String,
    hardware: String,
    architecture: String,
    /// `None` unless the architecture is airbench.
    widths: Option<Vec<usize>>,
    /// With ten classes.
    parameter_count: usize,
    size: usize,
    batch_size: usize,
    train_images_per_second: f64,
    infer_images_per_second: f64,
    /// The CPU kernels in a step.
    stages: Vec<StageProfile>,
    /// A GPU's shader launches in a step.
    launches: Option<usize>,
    shaders: Vec<ShaderTime>,
}

/// In one step.
#[derive(Serialize)]
struct ShaderTime {
    shader: &'static str,
    launches: usize,
    seconds: f64,
    /// The total size of the buffers that the launches bind.
    bound_bytes: u64,
}

#[derive(Serialize)]
struct StageProfile {
    stage: Stage,
    share_of_step: f64,
    /// Of the rate that the microkernel reaches alone.
    share_of_peak: Option<f64>,
}

impl Arguments {
    pub fn run(self, console: &Console) -> Result<Outcome> {
        let settings = self.settings.load_settings(None)?;
        let config = settings.to_config()?.reset_unused(&settings)?;
        config.report_ineffective(&settings, console);
        let plan = config.resolve(DataProfile::TUNED);
        let architecture = plan.architecture();
        let (size, batch_size) = (plan.data.size, plan.train.batch_size);
        let job = Job { view_count: f64::INFINITY, ..Job::for_training(&plan, CLASS_COUNT, batch_size, 0) };
        let engine = select_device(self.compute.start()?, job, console)?.announce("Timing", console);
        engine.check_memory(&architecture, size, batch_size, 0)?;
        let images = generate_noise(size, batch_size.min(MAX_DISTINCT_IMAGES));
        let mut bench = Benchmark::new(&engine, &plan, batch_size, &images, CLASS_COUNT);

        bench.time_step(size)?;
        profile::take();
        let start = Instant::now();
        let step_seconds = measure_median(8usize.div_ceil(engine.steps_in_flight()), 2.0, || bench.time_step(size))?;
        let stages = profile_stages(&engine, start.elapsed().as_secs_f64());
        let shaders = profile_shaders(&engine, &mut bench, size)?;
        let full_image_count =
            INFERENCE_BATCH_COUNT * engine.steps_in_flight() * count_batch_views(engine.as_cpu().is_none(), size);
        let inference_image_count =
            full_image_count.min((MAX_INFERENCE_SECONDS * batch_size as f64 / step_seconds).ceil() as usize);
        let infer_seconds = measure_median(1, 1.0, || bench.time_inference(inference_image_count))?;
        let report = Report {
            backend: engine.backend_name(),
            kernels: engine.describe_kernels(),
            hardware: engine.describe_hardware(),
            architecture: architecture.name.clone(),
            widths: (architecture.name == AIRBENCH).then(|| architecture.widths.clone()),
            parameter_count: architecture.build_graph(CLASS_COUNT).param_len(),
            size,
            batch_size,
            train_images_per_second: batch_size as f64 / step_seconds,
            infer_images_per_second: inference_image_count as f64 / infer_seconds,
            stages,
            launches: (!shaders.is_empty()).then(|| shaders.iter().map(|shader| shader.launches).sum()),
            shaders,
        };
        writeln!(
            stdout(),
            "{}",
            if self.json { serde_json::to_string(&report)? } else { report.to_text(&architecture) }
        )?;
        Ok(Outcome::Done)
    }
}

fn profile_stages(engine: &Engine, seconds: f64) -> Vec<StageProfile> {
    let Some(cpu) = engine.as_cpu() else { return Vec::new() };
    let (totals, peak) = (profile::take(), cpu.isa.peak_flops());
    let create_profile = |total: profile::Total| StageProfile {
        stage: total.stage,
        share_of_step: total.seconds / (seconds * rayon::current_num_threads() as f64),
        share_of_peak: (total.flops > 0.0).then(|| total.flops / total.seconds / peak),
    };
    totals.into_iter().map(create_profile).collect()
}

#[cfg(not(feature = "gpu"))]
fn profile_shaders(_: &Engine, _: &mut Benchmark, _: usize) -> Result<Vec<ShaderTime>> {
    Ok(Vec::new())
}

/// Slowest first.
#[cfg(feature = "gpu")]
fn profile_shaders(engine: &Engine, bench: &mut Benchmark, size: usize) -> Result<Vec<ShaderTime>> {
    if engine.as_gpu().is_none() {
        return Ok(Vec::new());
    }
    let (mut launches, steps) =
        (crate::backend::gpu::record_launches(|| bench.time_step(size))?, engine.steps_in_flight());
    launches.sort_by_key(|launch| launch.shader);
    let total = |same: &[crate::backend::gpu::LaunchRecord]| ShaderTime {
        shader: same[0].shader,
        launches: same.len() / steps,
        seconds: same.iter().map(|launch| launch.time.as_secs_f64()).sum::<f64>() / steps as f64,
        bound_bytes: same.iter().map(|launch| launch.bound_bytes).sum::<u64>() / steps as u64,
    };
    let mut shaders: Vec<_> = launches.chunk_by(|a, b| a.shader == b.shader).map(total).collect();
    shaders.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    Ok(shaders)
}

impl Report {
    fn to_text(&self, architecture: &Architecture) -> String {
        let Self { hardware, kernels, size, .. } = self;
        let [batch, training, inference] =
            [self.batch_size, self.train_images_per_second as usize, self.infer_images_per_second as usize]
                .map(format_count);
        let mut text = format!(
            "{hardware}; {kernels} kernels; {architecture}, {size}x{size}, batch {batch}\nTraining:  {training} images/s\nInference: {inference} images/s"
        );
        if let Some(launches) = self.launches {
            let row = |time: &ShaderTime| {
                vec![time.shader.into(), time.launches.to_string(), format_count((time.seconds * 1e6) as usize)]
            };
            let shaders = format_table(&["shader", "launches", "microseconds"], self.shaders.iter().map(row), 1, 2);
            text = format!("{text}\nA step launches {launches} shaders.\n\n{shaders}");
        }
        if !self.stages.is_empty() {
            let row = |profile: &StageProfile| {
                vec![
                    format!("{:?}", profile.stage),
                    format_percent(profile.share_of_step),
                    profile.share_of_peak.map(format_percent).unwrap_or_default(),
                ]
            };
            text = format!(
                "{text}\n\n{}",
                format_table(&["kernel", "of the step", "of the peak"], self.stages.iter().map(row), 1, 2)
            );
        }
        text
    }
}
