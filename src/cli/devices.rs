//! `cifar devices`.

use super::Outcome;
use super::text::format_table;
use crate::backend::Cpu;
use crate::device::{AutoPolicy, find_auto_policy};
use anyhow::Result;
use serde_json::{Value, json};
use std::io::{Write, stdout};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[cfg(feature = "gpu")]
fn serialize_adapters() -> serde_json::Result<Vec<Value>> {
    crate::backend::gpu::list_adapters().iter().map(serde_json::to_value).collect()
}

#[cfg(not(feature = "gpu"))]
fn serialize_adapters() -> serde_json::Result<Vec<Value>> {
    Ok(Vec::new())
}

impl Arguments {
    pub fn run(self) -> Result<Outcome> {
        let (cpu, mut adapters, policy) = (Cpu::new()?, serialize_adapters()?, find_auto_policy());
        let (auto_index, advice) = match &policy {
            AutoPolicy::Cpu { advice } => (None, Some(advice)),
            AutoPolicy::Gpu { index, .. } => (Some(*index), None),
        };
        for (index, adapter) in adapters.iter_mut().enumerate() {
            adapter["device"] = index.into();
            adapter["auto"] = (auto_index == Some(index)).into();
        }
        let text = if self.json {
            let cpu = json!({ "name": cpu.describe_hardware(), "kernels": cpu.isa.name(), "threads": rayon::current_num_threads(), "auto": advice.is_some() });
            json!({ "adapters": adapters, "cpu": cpu, "advice": advice }).to_string()
        } else {
            format_devices(&cpu, &adapters, &policy)
        };
        writeln!(stdout(), "{text}")?;
        Ok(Outcome::Done)
    }
}

fn format_devices(cpu: &Cpu, adapters: &[Value], policy: &AutoPolicy) -> String {
    let format_cell = |value: &Value| match value {
        Value::Bool(is_true) => if *is_true { "yes" } else { "no" }.into(),
        Value::String(text) => text.clone(),
        number => number.to_string(),
    };
    let format_row = |adapter: &Value| {
        ["auto", "device", "name", "kind", "api", "driver", "f16", "matrix_units"]
            .map(|key| format_cell(&adapter[key]))
            .into()
    };
    let header = ["auto", "device", "name", "kind", "API", "driver", "f16", "matrix units"];
    let gpus = if adapters.is_empty() {
        String::new()
    } else {
        format_table(&header, adapters.iter().map(format_row), header.len(), 2) + "\n\n"
    };
    let choice = match policy {
        AutoPolicy::Cpu { advice } => format!("`auto` picks the CPU. {advice}"),
        AutoPolicy::Gpu { index, requires_cpu_trial: true } => {
            format!("`auto` picks device {index} if it measures faster than the CPU, and the CPU for small jobs.")
        }
        AutoPolicy::Gpu { index, .. } => format!("`auto` picks device {index}, and the CPU for small jobs."),
    };
    format!("{gpus}CPU: {}, {} kernels\n\n{choice}", cpu.describe_hardware(), cpu.isa.name())
}
